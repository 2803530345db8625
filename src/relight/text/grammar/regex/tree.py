"""A regex as a tree, and its text in the syntax of llguidance, which is Rust's."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

Ranges = tuple[tuple[int, int], ...]  # of code points, with both ends; sorted, and apart from each other

LAST_CODE_POINT = 0x10FFFF
SURROGATES = 0xD800, 0xDFFF


class PatternError(ValueError):
    """A pattern cannot be read, or cannot be enforced."""


@dataclass(frozen=True, eq=False)
class Characters:
    """One character of a set."""

    ranges: Ranges
    properties: tuple[str, ...] = ()  # such as \p{L}, whose members only llguidance knows
    negated: bool = False


@dataclass(frozen=True, eq=False)
class Sequence:
    items: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Choice:
    options: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    item: "Node"
    min_count: int
    max_count: int | None


@dataclass(frozen=True, eq=False)
class Lookaround:
    body: "Node"
    behind: bool = False
    negated: bool = False


Node = Characters | Sequence | Choice | Repeat | Lookaround

EMPTY = Sequence(())
ANY_CHARACTER = Characters(((0, LAST_CODE_POINT),))
ANY_TEXT = Repeat(ANY_CHARACTER, 0, None)
START = Lookaround(ANY_CHARACTER, behind=True, negated=True)
END = Lookaround(ANY_CHARACTER, negated=True)


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(merged[-1][1], high)
        else:
            merged.append((low, high))
    return tuple(merged)


def complement(ranges: Ranges) -> Ranges:
    lows = [0, *(high + 1 for _, high in ranges)]
    highs = [*(low - 1 for low, _ in ranges), LAST_CODE_POINT]
    return tuple((low, high) for low, high in zip(lows, highs, strict=True) if low <= high)


def walk(root: Node) -> Iterator[Node]:
    """Yield a node and all that lie below it."""
    stack = [root]
    while stack:
        node = stack.pop()
        yield node
        match node:
            case Sequence(children) | Choice(children):
                stack += children
            case Repeat(child) | Lookaround(child):
                stack.append(child)


def render(node: Node) -> str:
    """Write a tree that has no lookaround. The text can be joined with others as it is."""
    match node:
        case Characters():
            return _render_characters(node)
        case Sequence(items):
            return "".join([render(item) for item in items])
        case Choice(options):
            return f"(?:{'|'.join([render(option) for option in options])})"
        case Repeat(item, min_count, max_count):
            return f"(?:{render(item)}){{{min_count},{'' if max_count is None else max_count}}}"
    raise PatternError("llguidance has no lookaround")


def _render_characters(node: Characters) -> str:
    match node:
        case Characters([(low, high)], (), False) if low == high < SURROGATES[0]:
            return _escape(low)
    allowed = complement(node.ranges) if node.negated else node.ranges
    # In a set that has all control characters, llguidance allows an escaped quote and backslash whatever the set says.
    has_escapes = all(_holds(allowed, character) for character in '"\\') and not (node.negated and node.properties)
    if _holds(allowed, "\x01") and not has_escapes:
        allowed = _without(allowed, (0, 0))
    ranges = _without(complement(allowed) if node.negated else allowed, SURROGATES)  # which Rust has no character for
    if not ranges and not node.properties:
        return r"[\s\S]" if node.negated else r"[^\s\S]"
    members = [_escape(low) if low == high else f"{_escape(low)}-{_escape(high)}" for low, high in ranges]
    return f"[{'^' * node.negated}{''.join(members)}{''.join(node.properties)}]"


def _without(ranges: Ranges, removed: tuple[int, int]) -> Ranges:
    return complement(union([*complement(ranges), removed]))


def _holds(ranges: Ranges, character: str) -> bool:
    return any(low <= ord(character) <= high for low, high in ranges)


def _escape(code_point: int) -> str:
    character = chr(code_point)
    return character if character.isascii() and character.isalnum() else rf"\x{{{code_point:X}}}"
