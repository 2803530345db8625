"""Reads a pattern in ECMAScript's syntax, and the spellings of Python and Rust that do not conflict with it."""

import functools
import re

from relight.text.grammar.regex.tree import (
    END,
    LAST_CODE_POINT,
    START,
    Characters,
    Choice,
    Lookaround,
    Node,
    PatternError,
    Ranges,
    Repeat,
    Sequence,
    complement,
    union,
)

MAX_DEPTH = 40  # of groups

DIGITS: Ranges = ((0x30, 0x39),)
WORD: Ranges = (*DIGITS, (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A))
LINE_ENDS: Ranges = ((0x0A, 0x0A), (0x0D, 0x0D), (0x2028, 0x2029))
_LONE_SPACES = 0x20, 0xA0, 0x1680, 0x202F, 0x205F, 0x3000, 0xFEFF
SPACES = union([(0x09, 0x0D), (0x2000, 0x200A), *LINE_ENDS, *((space, space) for space in _LONE_SPACES)])
CLASSES = {"d": DIGITS, "w": WORD, "s": SPACES, "D": complement(DIGITS), "W": complement(WORD), "S": complement(SPACES)}
CONTROLS = {"0": 0x00, "b": 0x08, "t": 0x09, "n": 0x0A, "v": 0x0B, "f": 0x0C, "r": 0x0D}
QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def _between(word_before: bool, word_after: bool) -> Node:
    word = Characters(WORD)
    return Sequence((Lookaround(word, behind=True, negated=not word_before), Lookaround(word, negated=not word_after)))


ASSERTIONS: dict[str, Node] = {
    "^": START,
    r"\A": START,
    "$": END,
    r"\z": END,
    r"\Z": END,
    r"\b": Choice((_between(True, False), _between(False, True))),
    r"\B": Choice((_between(True, True), _between(False, False))),
}


def parse(pattern: str) -> Node:
    """Parse a pattern. Raise a `PatternError` if it is malformed, or has flags, backreferences or POSIX classes."""
    return _Parser(pattern).parse()


@functools.cache
def _compiled(regex: str) -> re.Pattern[str]:
    return re.compile(regex, re.DOTALL | re.ASCII)


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._at = pattern, 0

    def parse(self) -> Node:
        tree = self._choice(depth=0)
        if self._at < len(self._pattern):
            raise self._unexpected()
        return tree

    def _take(self, regex: str) -> re.Match[str] | None:
        match = _compiled(regex).match(self._pattern, self._at)
        if match:
            self._at = match.end()
        return match

    def _unexpected(self) -> PatternError:
        if self._at == len(self._pattern):
            return PatternError("it ends too early")
        return PatternError(f"{self._pattern[self._at : self._at + 4]!r} at character {self._at} is not supported")

    def _choice(self, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise PatternError(f"its groups are nested more than {MAX_DEPTH} deep")
        options = [self._sequence(depth)]
        while self._take(r"\|"):
            options.append(self._sequence(depth))
        return options[0] if len(options) == 1 else Choice(tuple(options))

    def _sequence(self, depth: int) -> Node:
        items: list[Node] = []
        while not self._take(r"(?=[|)]|\Z)"):
            item = self._quantified(self._atom(depth))
            items += item.items if isinstance(item, Sequence) else [item]
        return Sequence(tuple(items))

    def _quantified(self, item: Node) -> Node:
        """Read a quantifier, if one follows. A lazy one matches the same texts."""
        if match := self._take(r"([*+?])\??"):
            return Repeat(item, *QUANTIFIERS[match[1]])
        if match := self._take(r"\{(\d{1,9})(?:,(\d{0,9}))?\}\??"):
            min_count, limit = int(match[1]), match[1] if match[2] is None else match[2]
            if limit and int(limit) < min_count:
                raise PatternError(f"the bounds of {match[0]} are out of order")
            return Repeat(item, min_count, int(limit) if limit else None)
        return item

    def _atom(self, depth: int) -> Node:
        if match := self._take(r"\w"):  # the usual case, which spares the tries below
            return Characters(((ord(match[0]), ord(match[0])),))
        if match := self._take(r"[$^]|\\[AzZbB]"):
            return ASSERTIONS[match[0]]
        if match := self._take(r"\(\?(<?)([=!])"):
            return Lookaround(self._group(depth), behind=bool(match[1]), negated=match[2] == "!")
        if self._take(r"\((?:\?:|\?P?<\w+>)?"):
            return self._group(depth)
        if match := self._take(r"\[(\^?)"):
            return self._class(negated=bool(match[1]))
        if self._take(r"\."):
            return Characters(complement(LINE_ENDS))
        if self._take(r"(?=[*+?]|\{[\d,]+\})"):
            raise self._unexpected()
        member = self._member()
        return member if isinstance(member, Characters) else Characters(((member, member),))

    def _group(self, depth: int) -> Node:
        body = self._choice(depth + 1)
        if not self._take(r"\)"):
            raise self._unexpected()
        return body

    def _class(self, *, negated: bool) -> Characters:
        ranges: list[tuple[int, int]] = []
        properties: list[str] = []
        # Python and Rust take a bracket that comes first as a member, where ECMAScript ends an empty class.
        if self._take(r"\](?=\[\]|[^\[]*\])"):
            ranges.append((ord("]"), ord("]")))
        while not self._take(r"\]"):
            if self._take(r"(?=\[:\^?\w+:\]|(?:&&|--)\[)"):  # Rust's, which mean something else in ECMAScript
                raise self._unexpected()
            members = [self._member()]
            if self._take(r"-(?!\])"):
                members += [ord("-"), self._member()]
            match members:
                case [int(low), _, int(high)] if low > high:
                    raise PatternError(f"the range {chr(low)}-{chr(high)} is out of order")
                case [int(low), _, int(high)]:
                    ranges.append((low, high))
                    continue
            for member in members:
                ranges += member.ranges if isinstance(member, Characters) else [(member, member)]
                properties += member.properties if isinstance(member, Characters) else []
        return Characters(union(ranges), tuple(properties), negated)

    def _member(self) -> int | Characters:
        """Read one character, as its code point, or an escape that stands for many."""
        if match := self._take(r"[^\\]"):
            return ord(match[0])
        if match := self._take(r"\\([dwsDWS])"):
            return Characters(CLASSES[match[1]])
        if match := self._take(r"\\[pP](?:\{[\w= ]+\}|[A-Z])"):
            return Characters((), (match[0],))
        if match := self._take(r"\\(0(?!\d)|[btnvfr])"):
            return CONTROLS[match[1]]
        if match := self._take(r"\\c([A-Za-z])"):
            return ord(match[1]) % 32
        if match := self._take(r"\\u([Dd][89ABab][\dA-Fa-f]{2})\\u([Dd][C-Fc-f][\dA-Fa-f]{2})"):
            return ord(bytes.fromhex(match[1] + match[2]).decode("utf-16-be"))
        if match := self._take(r"\\(?:x([\dA-Fa-f]{2})|u([\dA-Fa-f]{4})|[ux]\{([\dA-Fa-f]{1,6})\})"):
            code_point = int(match[1] or match[2] or match[3], 16)
            if code_point > LAST_CODE_POINT:
                raise PatternError(f"{match[0]} is no character")
            return code_point
        if match := self._take(r"\\([^A-Za-z\d])"):
            return ord(match[1])
        raise self._unexpected()
