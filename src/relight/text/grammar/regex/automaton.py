"""Removes the lookarounds from a regex, by way of a deterministic automaton.

The regex first becomes a graph of *nodes*, as in Thompson's construction. What the rest of a text must still satisfy is
then a *formula* over those nodes: a lookahead adds a condition to it, and each character rewrites it. The formulas that
can be reached are the automaton's states. Eliminating the states one by one gives a plain regex again.
"""

import bisect
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Union

from relight.text.grammar.regex.tree import (
    ANY_TEXT,
    LAST_CODE_POINT,
    Characters,
    Choice,
    Lookaround,
    Node,
    PatternError,
    Ranges,
    Repeat,
    Sequence,
    complement,
    render,
    union,
    walk,
)

MAX_STEPS = 200_000  # for one automaton, which is about 0.2 s
MAX_REGEX_CHARS = 50_000
TOO_COMPLEX = "it is too complex; use fewer lookarounds, or shorter repetitions beside them"


@dataclass(eq=False)
class _Read:
    """A node that takes one character of these classes."""

    classes: frozenset[int]
    then: "_Graph"


@dataclass(eq=False)
class _Fork:
    options: list["_Graph"] = field(default_factory=list)


@dataclass(eq=False)
class _Ahead:
    body: "_Graph"
    negated: bool
    then: "_Graph"


@dataclass(eq=False)
class _Behind:
    bodies: list["_Suffix"]
    negated: bool
    then: "_Graph"


_Graph = _Read | _Fork | _Ahead | _Behind | None  # None is a match, whatever follows
_Suffix = tuple[frozenset[int], ...]  # the classes that each of a text's last characters may have
_History = frozenset[_Suffix]  # the beginnings of lookbehinds with which the text so far ends
# Any of some clauses, each of which is all of some conditions: a node that matches, or a formula that does not hold.
_Formula = frozenset[frozenset[Union[_Read, "_Formula"]]]
_TRUE: _Formula = frozenset([frozenset()])
_FALSE: _Formula = frozenset()


class Automaton:
    """Accepts the texts in which each of some regexes finds a match. Raises `PatternError` if that is too much work."""

    def __init__(self, trees: list[Node]) -> None:
        self._num_steps = 0
        self._suffixes: set[_Suffix] = set()
        self._expanded: dict[tuple[_Graph, _History], _Formula] = {}
        self._transitions: list[list[int]] = []  # by state and class; the first state is the start
        self._accepting: list[bool] = []
        whole = Sequence(tuple(Lookaround(Sequence((ANY_TEXT, tree))) for tree in trees))
        self._classes, self._classes_of = self._divide_alphabet(whole)
        try:
            self._explore(self._build(whole, None))
        except RecursionError:
            raise PatternError(TOO_COMPLEX) from None
        self._minimize()

    def accepts(self, text: str) -> bool:
        state = 0
        for code_point in map(ord, text):
            state = next(
                target
                for target, ranges in zip(self._transitions[state], self._classes, strict=True)
                if any(low <= code_point <= high for low, high in ranges)
            )
        return self._accepting[state]

    def to_regex(self) -> str:
        """Return a regex without lookarounds whose whole matches are the accepted texts."""
        first, last = -1, -2
        edges: dict[int, dict[int, str]] = {first: {0: ""}}  # by source and target
        sources: dict[int, set[int]] = defaultdict(set, {0: {first}})
        for state, row in enumerate(self._transitions):
            ranges: dict[int, list[tuple[int, int]]] = defaultdict(list)
            for target, members in zip(row, self._classes, strict=True):
                ranges[target] += members
            edges[state] = {target: render(Characters(union(members))) for target, members in ranges.items()}
            if self._accepting[state]:
                edges[state][last] = ""
            for target in edges[state]:
                sources[target].add(state)
        while len(edges) > 1:
            self._spend(len(edges) // 4)
            # The state with the fewest paths through it goes first, which keeps the regex short.
            state = min(edges.keys() - {first}, key=lambda each: (len(sources[each]) * len(edges[each]), -each))
            self._eliminate(state, edges, sources)
        return edges[first].get(last, render(Characters(())))

    def _eliminate(self, state: int, edges: dict[int, dict[int, str]], sources: dict[int, set[int]]) -> None:
        """Replace each path through a state by an edge."""
        onward = edges.pop(state)
        loop = f"(?:{onward.pop(state)})*" if state in onward else ""
        for target in onward:
            sources[target].remove(state)
        for source in sources.pop(state) - {state}:
            inward = edges[source].pop(state)
            for target, outward in onward.items():
                path = inward + loop + outward
                if target in edges[source]:
                    path = f"(?:{edges[source][target]}|{path})"
                if len(path) > MAX_REGEX_CHARS:
                    raise PatternError(TOO_COMPLEX)
                self._spend(1 + len(path) // 1000)
                edges[source][target] = path
                sources[target].add(source)

    def _spend(self, num_steps: int) -> None:
        self._num_steps += num_steps
        if self._num_steps > MAX_STEPS:
            raise PatternError(TOO_COMPLEX)

    def _divide_alphabet(self, tree: Node) -> tuple[list[Ranges], dict[Ranges, frozenset[int]]]:
        """Group the characters into classes that the regex cannot tell apart. Return those, and each set's classes."""
        sets = list(dict.fromkeys(_members(node) for node in walk(tree) if isinstance(node, Characters)))
        cuts = {cut for ranges in sets for low, high in ranges for cut in (low, high + 1)}
        bounds = sorted(cuts | {0, LAST_CODE_POINT + 1})
        self._spend(len(bounds) * len(sets) // 4)
        owners: list[list[int]] = [[] for _ in bounds]
        for index, ranges in enumerate(sets):
            for low, high in ranges:
                for piece in range(bisect.bisect_left(bounds, low), bisect.bisect_right(bounds, high)):
                    owners[piece].append(index)
        classes: dict[frozenset[int], list[tuple[int, int]]] = defaultdict(list)
        for (low, end), indices in zip(itertools.pairwise(bounds), owners, strict=False):
            classes[frozenset(indices)].append((low, end - 1))
        classes_of = {
            ranges: frozenset(number for number, indices in enumerate(classes) if index in indices)
            for index, ranges in enumerate(sets)
        }
        return [tuple(ranges) for ranges in classes.values()], classes_of

    def _build(self, node: Node, then: _Graph) -> _Graph:
        """Return the graph that matches `node` and goes on at `then`."""
        self._spend(4)
        match node:
            case Characters():
                return _Read(self._classes_of[_members(node)], then)
            case Sequence(items):
                for item in reversed(items):
                    then = self._build(item, then)
                return then
            case Choice(options):
                return _Fork([self._build(option, then) for option in options])
            case Repeat():
                return self._build_repeat(node, then)
            case Lookaround() if node.behind:
                options = node.body.options if isinstance(node.body, Choice) else (node.body,)
                return _Behind([self._note_suffix(option) for option in options], node.negated, then)
        return _Ahead(self._build(node.body, None), node.negated, then)

    def _build_repeat(self, node: Repeat, then: _Graph) -> _Graph:
        graph = then
        if node.max_count is None:
            graph = loop = _Fork()
            loop.options += [self._build(node.item, loop), then]
        else:
            for _ in range(node.max_count - node.min_count):
                graph = _Fork([self._build(node.item, graph), then])
        for _ in range(node.min_count):
            graph = self._build(node.item, graph)
        return graph

    def _note_suffix(self, body: Node) -> _Suffix:
        """Have the history keep track of a lookbehind's body."""
        suffix: _Suffix = ()
        for item in body.items if isinstance(body, Sequence) else (body,):
            if not isinstance(item, Characters):
                raise PatternError("a lookbehind may hold only characters and classes, with no quantifier")
            self._spend(len(suffix))
            suffix += (self._classes_of[_members(item)],)
            self._suffixes.add(suffix)
        return suffix

    def _explore(self, graph: _Graph) -> None:
        no_history: _History = frozenset([()])
        states = [(self._expand(graph, no_history), no_history)]
        numbers = {states[0]: 0}
        for formula, history in states:  # which grows meanwhile
            row = []
            for read in range(len(self._classes)):
                self._spend(1 + len(self._suffixes))
                longer = no_history | {each for each in self._suffixes if read in each[-1] and each[:-1] in history}
                state = self._step(formula, read, longer), longer
                if state not in numbers:
                    numbers[state] = len(states)
                    states.append(state)
                row.append(numbers[state])
            self._transitions.append(row)
            self._accepting.append(_holds_at_the_end(formula))

    def _expand(self, graph: _Graph, history: _History) -> _Formula:
        """Return the formula that says that the rest of the text matches from this node on."""
        if (graph, history) not in self._expanded:
            self._expanded[graph, history] = self._follow(graph, history, frozenset())
        return self._expanded[graph, history]

    def _follow(self, graph: _Graph, history: _History, passed: frozenset[_Fork]) -> _Formula:
        """Follow the edges that take no character. A loop that comes back to a fork that was `passed` adds nothing."""
        self._spend(1 + len(passed) // 16)
        match graph:
            case _Read():
                return frozenset([frozenset([graph])])
            case _Fork(options):
                if graph in passed:
                    return _FALSE
                return _any_of([self._follow(option, history, passed | {graph}) for option in options])
            case _Ahead(body, negated, then):
                ahead = self._expand(body, history)
                return self._both(_negation(ahead) if negated else ahead, self._follow(then, history, passed))
            case _Behind(bodies, negated, then):
                return self._follow(then, history, passed) if history.isdisjoint(bodies) == negated else _FALSE
        return _TRUE

    def _step(self, formula: _Formula, read: int, history: _History) -> _Formula:
        """Return what is left of a formula after a character of the class `read`."""
        clauses = []
        for clause in formula:
            self._spend(len(clause))
            rest = _TRUE
            for condition in clause:
                if not isinstance(condition, _Read):
                    left = _negation(self._step(condition, read, history))
                else:
                    left = self._expand(condition.then, history) if read in condition.classes else _FALSE
                rest = self._both(rest, left)
            clauses.append(rest)
        return _any_of(clauses)

    def _both(self, first: _Formula, second: _Formula) -> _Formula:
        if first is _TRUE or not second:
            return second
        self._spend(len(first) * len(second))
        return frozenset([one | other for one in first for other in second])

    def _minimize(self) -> None:
        """Merge the states that accept the same texts, by Moore's algorithm."""
        groups, num_groups = [int(each) for each in self._accepting], 0
        while True:
            self._spend(len(groups))
            numbers: dict[tuple[int, ...], int] = {}
            keys = [(groups[state], *map(groups.__getitem__, row)) for state, row in enumerate(self._transitions)]
            groups = [numbers.setdefault(key, len(numbers)) for key in keys]
            if len(numbers) == num_groups:
                break
            num_groups = len(numbers)
        members = {group: state for state, group in enumerate(groups)}.values()  # one of each group, in their order
        self._transitions = [[groups[target] for target in self._transitions[state]] for state in members]
        self._accepting = [self._accepting[state] for state in members]


def _members(node: Characters) -> Ranges:
    if node.properties:
        raise PatternError(f"{node.properties[0]} cannot be combined with this lookaround, or with a key's other rules")
    return complement(node.ranges) if node.negated else node.ranges


def _any_of(formulas: list[_Formula]) -> _Formula:
    joined = _FALSE.union(*formulas)
    return _TRUE if joined >= _TRUE else joined


def _negation(formula: _Formula) -> _Formula:
    if formula >= _TRUE:
        return _FALSE
    return frozenset([frozenset([formula])]) if formula else _TRUE


def _holds_at_the_end(formula: _Formula) -> bool:
    for clause in formula:
        if not any(isinstance(condition, _Read) or _holds_at_the_end(condition) for condition in clause):
            return True
    return False
