"""Proves that no value satisfies two schemas. Then `oneOf` is the same as `anyOf`, and a `not` excludes nothing."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from relight.text.grammar.json_schema.base import allowed_types, type_of, value_key

MAX_OUTLINES = 1024  # of one schema
MAX_DEPTH = 3  # of the properties that are compared


class Outline(NamedTuple):
    """Some of what a schema asks of a value. Whatever satisfies the schema fits one of its outlines."""

    types: frozenset[str] = frozenset(allowed_types({}))
    values: frozenset[str] | None = None  # by `value_key`, if they are listed
    required: frozenset[str] = frozenset()
    properties: dict[str, Any] = {}  # noqa: RUF012
    closed: bool = False  # whether an object has no other properties

    def intersect(self, other: "Outline") -> "Outline":
        values = self.values if other.values is None else other.values
        if self.values is not None and other.values is not None:
            values = self.values & other.values
        # Where both have a property, either schema is a true outline of it. One with listed values tells more.
        properties = self.properties | other.properties
        properties |= {name: each for name, each in self.properties.items() if _lists_values(each)}
        required = self.required | other.required
        return Outline(self.types & other.types, values, required, properties, self.closed or other.closed)


class OverlapFinder:
    """Finds schemas that may share a value. Two may, unless their types, listed values or properties rule it out."""

    def __init__(self, resolve: Callable[[dict[str, Any]], Any]) -> None:
        self._resolve = resolve
        self._outlines: dict[int, list[Outline]] = {}  # by the schema's id

    def find_overlap(self, firsts: list[list[Outline]], seconds: list[list[Outline]]) -> tuple[int, int] | None:
        """Return two different indices, one into each list, whose schemas may overlap.

        A union may have thousands of branches. So where they list their values, or those of a tag, only branches
        that share one are compared.
        """
        sample = next((outline for outlines in firsts for outline in outlines), Outline())
        tag = next((name for name in sorted(sample.required) if _lists_values(sample.properties.get(name))), None)
        by_value: dict[str | None, list[int]] = defaultdict(list)
        for index, outlines in enumerate(seconds):
            for value in self._listed_values(outlines, tag) or [None]:
                by_value[value].append(index)
        for index, outlines in enumerate(firsts):
            has_tag = tag is None or all(each.types == {"object"} and tag in each.required for each in outlines)
            values = self._listed_values(outlines, tag) if has_tag else None
            others = (
                {other for value in [*values, None] for other in by_value[value]} if values else range(len(seconds))
            )
            for other in sorted(others):
                if other != index and self._may_overlap(outlines, seconds[other], depth=0):
                    return index, other
        return None

    def outlines(self, schema: Any, within: dict[str, Any] | None = None) -> list[Outline]:
        """Outline a schema, for the values that also satisfy the plain keywords of the schema that it lies `within`."""
        if within is not None:
            own = _own_outline(within)
            return [own.intersect(each) for each in self.outlines(schema)]
        if not isinstance(schema, dict):
            return [] if schema is False else [Outline()]
        if id(schema) not in self._outlines:
            self._outlines[id(schema)] = [Outline()]  # for a reference that leads back here
            self._outlines[id(schema)] = self._find_outlines(schema)
        return self._outlines[id(schema)]

    def _find_outlines(self, schema: dict[str, Any]) -> list[Outline]:
        if "$ref" in schema:  # older drafts ignore the keywords beside it
            return self.outlines(self._resolve(schema))
        factors = [self.outlines(part) for part in _listed(schema, "allOf")]
        for keyword in "anyOf", "oneOf":
            if options := _listed(schema, keyword):
                factors.append([each for option in options for each in self.outlines(option)])
        found = [_own_outline(schema)]
        for factor in factors:
            if len(found) * len(factor) <= MAX_OUTLINES:
                found = [one.intersect(other) for one in found for other in factor]
        return found

    def _listed_values(self, outlines: list[Outline], tag: str | None) -> set[str] | None:
        """Return the values that a schema, or its property `tag`, may have, if they are all listed."""
        if tag is not None:
            outlines = [inner for each in outlines for inner in self.outlines(each.properties.get(tag, True))]
        if any(each.values is None for each in outlines):
            return None
        return {value for each in outlines for value in each.values or ()}

    def _may_overlap(self, first: list[Outline], second: list[Outline], depth: int) -> bool:
        return any(self._may_share_a_value(one, other, depth) for one in first for other in second)

    def _may_share_a_value(self, one: Outline, other: Outline, depth: int) -> bool:
        if one.values is not None and other.values is not None:
            return not one.values.isdisjoint(other.values)
        types = one.types & other.types
        if types != {"object"} or depth == MAX_DEPTH:
            return bool(types)
        for name in one.required | other.required:
            first, second = (self.outlines(each.properties.get(name, not each.closed)) for each in (one, other))
            if not self._may_overlap(first, second, depth + 1):
                return False
        return True


def _own_outline(schema: dict[str, Any]) -> Outline:
    types, values = allowed_types(schema), None
    if _lists_values(schema):
        listed = [schema["const"]] if "const" in schema else schema["enum"]
        types, values = types & set(map(type_of, listed)), frozenset(map(value_key, listed))
    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    closed = schema.get("additionalProperties") is False and not schema.get("patternProperties")
    return Outline(frozenset(types), values, frozenset(map(str, _listed(schema, "required"))), properties, closed)


def _lists_values(schema: Any) -> bool:
    return isinstance(schema, dict) and ("const" in schema or isinstance(schema.get("enum"), list))


def _listed(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []
