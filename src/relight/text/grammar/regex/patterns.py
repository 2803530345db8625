"""Translates a pattern into regexes without lookarounds, all of which a text must match."""

import functools

from relight.text.grammar.regex.automaton import Automaton
from relight.text.grammar.regex.parser import parse
from relight.text.grammar.regex.tree import (
    ANY_TEXT,
    EMPTY,
    END,
    START,
    Choice,
    Lookaround,
    Node,
    Sequence,
    render,
    walk,
)


@functools.lru_cache(maxsize=256)
def translate_pattern(pattern: str) -> tuple[str, ...]:
    """Return anchored regexes, which a text matches all of exactly if `pattern` finds a match in it.

    Raise a `PatternError` if there are none.
    """
    return tuple(anchored(_without_lookarounds(part)) for part in _split(parse(pattern)))


def anchored(regex: str) -> str:
    return f"^(?:{regex})$"


def _split(tree: Node) -> list[Node]:
    """Make a regex of its own of each lookaround at the text's start or end.

    llguidance intersects them lazily, which costs far less than an automaton of the whole.
    """
    if not isinstance(tree, Sequence):
        return [tree]
    items, parts = list(tree.items), list[Node]()
    while len(items) > 2 and items[0] is START and isinstance(items[1], Lookaround):
        look = items[1]
        del items[1]
        is_plain = not look.negated and not look.behind
        parts.append(Sequence((START, look.body if is_plain else look)))
    while len(items) > 2 and items[-1] is END and isinstance(items[-2], Lookaround):
        parts.append(Sequence((items.pop(-2), END)))
    return [Sequence(tuple(items)), *parts]


def _without_lookarounds(tree: Node) -> str:
    whole = _up_to_the_end(_from_the_start(tree))
    if any(isinstance(node, Lookaround) for node in walk(whole)):
        return Automaton([tree]).to_regex()
    return render(whole)


def _from_the_start(node: Node) -> Node:
    """Return a tree that matches at the start of the texts in which `node` matches anywhere."""
    if node is START:
        return EMPTY
    if isinstance(node, Choice):
        return Choice(tuple([_from_the_start(option) for option in node.options]))
    if isinstance(node, Sequence) and node.items:
        return Sequence((_from_the_start(node.items[0]), *node.items[1:]))
    return Sequence((ANY_TEXT, node))


def _up_to_the_end(node: Node) -> Node:
    """Return a tree that also takes whatever follows a match of `node`."""
    if node is END:
        return EMPTY
    if isinstance(node, Choice):
        return Choice(tuple([_up_to_the_end(option) for option in node.options]))
    if isinstance(node, Sequence) and node.items:
        return Sequence((*node.items[:-1], _up_to_the_end(node.items[-1])))
    return Sequence((node, ANY_TEXT))
