"""Reads a reply while it arrives. A read is a generator that yields whenever it needs more text.

A read decides nothing before it has seen enough, so how the reply is cut up makes no difference.
"""

import functools
import re
from collections.abc import Generator, Mapping
from typing import Literal, NamedTuple, TypeVar

from relight.text.formats.reasoning import ReasoningSpan
from relight.text.formats.tool import Call, Tool

T = TypeVar("T")
Reading = Generator[None, None, T]
Kind = Literal["reasoning", "text", "call", "arguments"]

MAX_NAME_CHARS = 256
# The text of a failed attempt is read again. Past this many long ones, the rest of a reply is text.
MAX_LONG_FAILURES, LONG_CHARS = 32, 512
NOT_SPACE = re.compile(r"\S")


class Piece(NamedTuple):
    kind: Kind
    text: str  # of a call, its name; the piece after it has all of its arguments


class MalformedError(Exception):
    """What began like a call is none."""


class Reader:
    """A position in a reply, and the pieces that have been made of the text before it."""

    def __init__(self, tools: Mapping[str, Tool], reasoning: ReasoningSpan | None = None, prompt: str = "") -> None:
        self.tools = tools
        self.reasoning = reasoning
        self.prompt = prompt
        self.text = ""
        self.at = 0
        self.has_ended = False
        self.pieces: list[Piece] = []
        self._num_long_failures = 0

    def attempt(self, read: Reading[T]) -> Reading[T | None]:
        """Return what `read` returns. If it finds the text malformed, take nothing and return None."""
        start = self.at
        if self._num_long_failures < MAX_LONG_FAILURES:
            try:
                return (yield from read)
            except MalformedError:
                self._num_long_failures += self.at - start > LONG_CHARS
        self.at = start
        return None

    def peek(self, offset: int = 0) -> Reading[str]:
        """Return a character ahead, or nothing if the reply ends before it."""
        while self.at + offset >= len(self.text) and not self.has_ended:
            yield
        return self.text[self.at + offset : self.at + offset + 1]

    def skip(self, *markers: str, or_cut: bool = False) -> Reading[bool]:
        """Take whitespace and then one of the markers, or nothing. With `or_cut`, the reply may end within it."""
        start = self.at
        yield from self.skip_space()
        for marker in markers:
            length = 0
            while length < len(marker) and (yield from self.peek(length)) == marker[length]:
                length += 1
            if length == len(marker) or (or_cut and self.at + length == len(self.text)):
                self.at += length
                return True
        self.at = start
        return False

    def skip_space(self) -> Reading[None]:
        yield from self.search(NOT_SPACE)

    def expect(self, *markers: str) -> Reading[None]:
        if not (yield from self.skip(*markers)):
            raise MalformedError

    def sees(self, *markers: str, or_cut: bool = False) -> Reading[bool]:
        """Say whether `skip` would take anything."""
        start = self.at
        found = yield from self.skip(*markers, or_cut=or_cut)
        self.at = start
        return found

    def sees_end(self) -> Reading[bool]:
        """Say whether nothing but whitespace is left."""
        start = self.at
        found = yield from self.search(NOT_SPACE)
        self.at = start
        return not found

    def search(self, pattern: re.Pattern[str], max_chars: int = 1) -> Reading[str]:
        """Move to the start of the next match, and return it. If there is none, move to the end and return nothing."""
        while not (match := pattern.search(self.text, self.at)):
            if self.has_ended:
                self.at = len(self.text)
                return ""
            self.at = max(self.at, len(self.text) - max_chars + 1)
            yield
        self.at = match.start()
        return match[0]

    def find(self, *markers: str) -> Reading[str]:
        """Move to the start of the next marker, as `search` does. No marker may lie within another."""
        return (yield from self.search(_any_of(markers), max(map(len, markers))))

    def read_name(self, ends: str) -> Reading[str]:
        """Read the name of a tool or of a parameter, up to one of the characters in `ends`."""
        yield from self.skip_space()
        start = self.at
        while (char := (yield from self.peek())) and char not in ends:
            if char in "\n<" or self.at - start == MAX_NAME_CHARS:
                raise MalformedError
            self.at += 1
        if not char or start == self.at:
            raise MalformedError
        return self.text[start : self.at].rstrip()

    def pass_until(self, kind: Kind, *markers: str) -> Reading[str]:
        """Pass text on, up to the whitespace before the next marker. Return that marker, or nothing at the end."""
        while not (match := markers and _any_of(markers).search(self.text, self.at)):
            if self.has_ended:
                self.pass_to(len(self.text), kind)
                return ""
            self.pass_to(self._before_space(self._possible_start(markers)) if markers else len(self.text), kind)
            self.text, self.at = self.text[self.at :], 0
            yield
        self.pass_to(self._before_space(match.start()), kind)
        return match[0]

    def pass_marker(self, marker: str, kind: Kind) -> None:
        """Pass on the marker at which `pass_until` has stopped, since it has turned out to mean nothing."""
        self.pass_to(self.text.index(marker, self.at) + len(marker), kind)

    def pass_to(self, end: int, kind: Kind) -> None:
        self.emit(kind, self.text[self.at : end])
        self.at = end

    def emit(self, kind: Kind, text: str) -> None:
        if text:
            self.pieces.append(Piece(kind, text))

    def emit_call(self, call: Call) -> None:
        self.pieces += [Piece("call", call.name), Piece("arguments", call.arguments)]

    def _possible_start(self, markers: tuple[str, ...]) -> int:
        """Return the first position from which the text so far could grow into a marker."""
        starts = range(max(len(self.text) - max(map(len, markers)), self.at), len(self.text) + 1)
        return next(start for start in starts if any(each.startswith(self.text[start:]) for each in markers))

    def _before_space(self, end: int) -> int:
        return self.at + len(self.text[self.at : end].rstrip())


@functools.cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))
