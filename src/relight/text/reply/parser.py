"""Splits a reply into reasoning, text and tool calls as it comes. How the text is cut up makes no difference."""

import json
import re
from collections.abc import Collection, Generator
from typing import Literal, NamedTuple, TypeVar

from relight.text.reply.formats import ARGS, CALL_ID, END_THINK, THINK, CallFormat

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields whenever it needs more text
Kind = Literal["reasoning", "text", "call", "arguments"]
Thinking = Literal["never", "maybe", "begun"]  # whether the reply starts with reasoning

HEAD = re.compile(r'\{\s*"name"\s*:\s*("[^"\\]*")\s*,\s*"(?:arguments|parameters)"\s*:\s*')


class Piece(NamedTuple):
    kind: Kind
    text: str  # of a call, its name; the arguments that follow are that call's


class Nesting:
    """How deep a place in a JSON text is."""

    def __init__(self) -> None:
        self.depth = 0
        self.quoted = self._escaped = False

    def take(self, char: str) -> None:
        if self.quoted:
            self.quoted, self._escaped = self._escaped or char != '"', char == "\\" and not self._escaped
        else:
            self.quoted = char == '"'
            self.depth += (char in "{[") - (char in "}]")


class ReplyParser:
    """What looks like a call and turns out not to be one stays text, so nothing that the model wrote is lost."""

    def __init__(
        self, thinking: Thinking, calls: CallFormat | None = None, names: Collection[str] = (), parallel: bool = True
    ) -> None:
        self.num_calls = 0
        self._names = names
        self._parallel = parallel
        self._text, self._at, self._ended = "", 0, False
        self._pieces: list[Piece] = []
        self._reading = self._reply(thinking, calls)

    def push(self, text: str, *, last: bool = False) -> list[Piece]:
        self._text, self._ended = self._text + text, last
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _reply(self, thinking: Thinking, calls: CallFormat | None) -> Reading[None]:
        if (thinking != "never" and (yield from self._skip(THINK))) or thinking == "begun":
            yield from self._skip("")
            yield from self._pass_until(END_THINK, "reasoning")
            yield from self._skip(END_THINK)
            yield from self._skip("")
        if calls:
            if calls.bare:
                yield from self._calls(calls, marked=False)
            while (yield from self._pass_until(calls.opener, "text")):
                if not (yield from self._calls(calls, marked=True)):
                    self._pass("text", self._text.index(calls.opener, self._at) + len(calls.opener))
        while (yield from self._peek()):
            self._pass("text", len(self._text))

    def _calls(self, form: CallFormat, *, marked: bool) -> Reading[bool]:
        """The calls of one run. If there is none, nothing is taken."""
        before = start = self._at
        yield from self._skip(form.opener if marked else "")
        listed = yield from self._skip("[")
        while (yield from self._call(form, marked)):
            start = self._at
            if not (yield from self._skip(",")) and not (yield from self._skip(";")) and not form.bare:
                break
        self._at = start
        if start == before:
            return False
        for ending in "]" * listed, form.closer, "":
            yield from self._skip(ending)
        return True

    def _call(self, form: CallFormat, marked: bool) -> Reading[bool]:
        yield from self._skip("")
        if (yield from self._peek()) == "{":
            return (yield from self._call_object(marked))
        if not form.name_first or not (name := (yield from self._word())):
            return False
        if (yield from self._skip(CALL_ID)):
            yield from self._word()
        yield from self._skip(ARGS)
        yield from self._skip("")
        if (yield from self._peek()) != "{":
            return False
        self._emit("call", name)
        yield from self._arguments()
        return True

    def _call_object(self, marked: bool) -> Reading[bool]:
        """With its name first, a call's arguments are passed on as they come. Otherwise it is read whole."""
        start, nesting, begun = self._at, Nesting(), False
        while (char := (yield from self._peek())) and (nesting.quoted or char != "<"):
            head = HEAD.fullmatch(self._text, start, self._at) if char == "{" and nesting.depth == 1 else None
            if head and (marked or head[1][1:-1] in self._names):
                self._emit("call", head[1][1:-1])
                yield from self._arguments()
                begun = True
                continue
            nesting.take(char)
            self._at += 1
            if not nesting.depth:
                break
        if not begun and (call := _whole_call(self._text[start : self._at])) and (marked or call[0] in self._names):
            self._emit("call", call[0])
            self._emit("arguments", call[1])
            return True
        return begun

    def _arguments(self) -> Reading[None]:
        nesting = Nesting()
        while (yield from self._peek()):
            for index in range(self._at, len(self._text)):
                nesting.take(self._text[index])
                if not nesting.depth:
                    return self._pass("arguments", index + 1)
            self._pass("arguments", len(self._text))
        return None

    # The reading of plain text.

    def _peek(self, offset: int = 0) -> Reading[str]:
        """A character ahead, or nothing if the reply ends before it."""
        while self._at + offset >= len(self._text) and not self._ended:
            yield
        return self._text[self._at + offset : self._at + offset + 1]

    def _skip(self, marker: str) -> Reading[bool]:
        """Take whitespace and then `marker`, or nothing."""
        offset = 0
        while (yield from self._peek(offset)).isspace():
            offset += 1
        for index, char in enumerate(marker):
            if (yield from self._peek(offset + index)) != char:
                return False
        self._at += offset + len(marker)
        return True

    def _word(self) -> Reading[str]:
        start = self._at
        while (yield from self._peek()) not in ("", "[", "{", "\n"):
            self._at += 1
        return self._text[start : self._at].strip()

    def _pass_until(self, marker: str, kind: Kind) -> Reading[bool]:
        """Pass text on, up to the whitespace before `marker`. False if the reply ends first."""
        while True:
            self._text, self._at = self._text[self._at :], 0
            found = self._text.find(marker)
            if found < 0 and self._ended:
                self._pass(kind, len(self._text))
                return False
            tail = range(max(len(self._text) - len(marker) + 1, 0), len(self._text) + 1)
            end = found if found >= 0 else next(start for start in tail if marker.startswith(self._text[start:]))
            self._pass(kind, len(self._text[:end].rstrip()))
            if found >= 0:
                return True
            yield

    def _pass(self, kind: Kind, end: int) -> None:
        self._emit(kind, self._text[self._at : end])
        self._at = end

    def _emit(self, kind: Kind, text: str) -> None:
        self.num_calls += kind == "call"
        surplus = kind in ("call", "arguments") and self.num_calls > 1 and not self._parallel
        if not surplus and (text or kind == "call"):
            self._pieces.append(Piece(kind, text))


def _whole_call(text: str) -> tuple[str, str] | None:
    try:
        call = json.loads(text)
        arguments = call.get("arguments", call.get("parameters")) or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(call.get("name"), str) and isinstance(arguments, dict):
            return call["name"].encode().decode(), json.dumps(arguments, allow_nan=False)
    except (ValueError, RecursionError):
        pass
    return None
