"""Walks a schema, and writes it anew in the keywords that llguidance enforces.

A strict schema may be narrowed, but never widened: what cannot be enforced is refused with its keyword and its path. A
lenient one does without such keywords.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from relight.text.grammar.json_schema import keys, strings
from relight.text.grammar.json_schema.base import (
    Schema,
    UnenforceableError,
    allowed_types,
    check_compiles,
)
from relight.text.grammar.json_schema.keywords import CONSTRAINTS, COUNTS, check_keyword, constraints_of
from relight.text.grammar.json_schema.numbers import BOUND_KEYWORDS, check_exact, fit_bounds
from relight.text.grammar.json_schema.overlap import OverlapFinder
from relight.text.grammar.json_schema.references import References, child_path
from relight.text.grammar.json_schema.sets import distinct_arrays
from relight.text.grammar.json_schema.values import list_values

MAX_DEPTH = 60  # of schemas in schemas, references aside; llguidance reads no JSON that is over 128 deep
OWNER = "x-relight-owner"  # the keyword that says whose schema it is, for a refusal
COPIED = "type", "enum", "const", "required", *COUNTS


class SchemaError(ValueError):
    """A schema is refused. The message names the place."""


class _Place(NamedTuple):
    path: str
    depth: int = 0
    tags: frozenset[str] = frozenset()  # the properties by which the unions around it tell their branches apart

    def branch(self, keyword: str, index: int) -> "_Place":
        """Return the place of a schema that applies to the same value."""
        return _Place(f"{self.path}/{keyword}/{index}", self.depth + 1, self.tags)

    def child(self, *names: str | int) -> "_Place":
        """Return the place of a schema that applies to an item or a property."""
        return _Place(functools.reduce(child_path, names, self.path), self.depth + 1)


class _Exclusion(NamedTuple):
    """The claim that each rewritten schema shares no value with the others of the originals."""

    keyword: str
    place: _Place
    within: dict[str, Any]
    rewritten: list[Schema]
    originals: list[Any]


def rewrite_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a schema for llguidance with the same `x-guidance`, or raise a `SchemaError`."""
    settings = schema.get("x-guidance", {})
    owner = f"in {schema[OWNER]}, " if OWNER in schema else ""
    rewriter = _Rewriter(schema, strict=not settings.get("lenient"), proves_one_of=not settings.get("coerce_one_of"))
    try:
        return rewriter.run() | {"x-guidance": settings}
    except RecursionError:
        raise SchemaError(f"{owner}the schema is nested too deeply") from None
    except SchemaError as error:
        raise SchemaError(f"{owner}{error}") from None


class _Rewriter:
    def __init__(self, root: dict[str, Any], *, strict: bool, proves_one_of: bool) -> None:
        self._root, self._strict, self._proves_one_of = root, strict, proves_one_of
        self._references = References(root)
        self._names: dict[_Place, str] = {}  # in the new `$defs`, where all that is referred to goes
        self._definitions: dict[str, Schema] = {}
        self._undefined: deque[tuple[Any, _Place]] = deque()
        self._exclusions: list[_Exclusion] = []

    def run(self) -> dict[str, Any]:
        root = self._rewrite(self._root, _Place("#"))
        if not isinstance(root, dict):
            raise SchemaError("no value satisfies the schema")
        while self._undefined:
            target, place = self._undefined.popleft()
            self._definitions[self._names[place]] = self._rewrite(target, place)
        if self._strict:
            self._prove_exclusions()
        return root | {"$defs": self._definitions} if self._definitions else root

    @contextlib.contextmanager
    def _enforcing(self, keyword: str, place: _Place) -> Iterator[None]:
        """Refuse a strict schema if the block cannot enforce the keyword. For a lenient one, just leave the block."""
        try:
            yield
        except UnenforceableError as error:
            if self._strict:
                raise SchemaError(f"`{keyword}` at {place.path!r}: {error}") from None

    def _rewrite(self, given: Any, place: _Place) -> Schema:
        if place.depth > MAX_DEPTH:
            raise SchemaError(f"the schema is nested more than {MAX_DEPTH} deep")
        if not isinstance(given, dict):
            if self._strict and not isinstance(given, bool):
                raise SchemaError(f"the schema at {place.path!r} must be an object, true or false")
            return given is not False
        if _is_never(given):
            return False
        schema = self._well_formed(given, place)
        new = {keyword: schema[keyword] for keyword in COPIED if keyword in schema}
        types = allowed_types(schema)
        if "integer" in types:
            self._rewrite_number(schema, new, place)
        if "string" in types:
            self._rewrite_string(schema, new, place)
        if "array" in types:
            self._rewrite_array(schema, new, place)
        if "object" in types:
            self._rewrite_object(schema, new, place)
        self._rewrite_combinations(schema, new, place)
        if "$ref" in schema:
            with self._enforcing("$ref", place):
                target, path = self._references.resolve(given)
                if _is_never(target):  # llguidance would refuse that even in an optional property
                    return False
                if list(new) == ["type"] and isinstance(target, dict) and target.get("type") == new["type"]:
                    del new["type"]  # llguidance allows no keyword beside a reference that is recursive
                new["$ref"] = self._refer_to(target, _Place(path, tags=place.tags))
        # A reply has the properties in the order in which llguidance meets them.
        return {keyword: new[keyword] for keyword in schema if keyword in new} | new

    def _well_formed(self, given: dict[str, Any], place: _Place) -> dict[str, Any]:
        """Return the keywords that limit a value, without those that are malformed or not supported."""
        schema = {}
        for keyword, value in given.items():
            if keyword == "discriminator":
                schema[keyword] = value
            elif keyword in CONSTRAINTS:
                with self._enforcing(keyword, place):
                    check_keyword(keyword, value)
                    if keyword in ("enum", "const"):
                        check_exact(value if keyword == "enum" else [value])
                    schema[keyword] = value
        return schema

    def _refer_to(self, target: Any, place: _Place) -> str:
        if place not in self._names:
            name = place.path.removeprefix("#/$defs/")
            if place.tags or not (name.isascii() and name.isidentifier()):
                name = str(len(self._names))
            self._names[place] = name
            self._undefined.append((target, place))
        return f"#/$defs/{self._names[place]}"

    def _rewrite_number(self, schema: dict[str, Any], new: dict[str, Any], place: _Place) -> None:
        if bounds := [keyword for keyword in BOUND_KEYWORDS if keyword in schema]:
            with self._enforcing("` and `".join(bounds), place):
                new |= fit_bounds(schema, strict=self._strict)
        if "multipleOf" in schema:
            with self._enforcing("multipleOf", place):
                check_compiles({"type": "number", "multipleOf": schema["multipleOf"]})
                new["multipleOf"] = schema["multipleOf"]

    def _rewrite_string(self, schema: dict[str, Any], new: dict[str, Any], place: _Place) -> None:
        lengths = {keyword: schema[keyword] for keyword in ("minLength", "maxLength") if keyword in schema}
        regexes: dict[str, None] = {}
        for keyword in strings.PATTERN_KEYWORDS:
            if keyword not in schema:
                continue
            with self._enforcing(keyword, place):
                if pattern := strings.keyword_pattern(keyword, schema[keyword], strict=self._strict):
                    more = regexes | dict.fromkeys(strings.regexes_of(pattern))
                    check_compiles({"type": "string", "allOf": [{"pattern": regex} for regex in more]} | lengths)
                    regexes = more
        if regexes:
            new["allOf"] = [{"pattern": regex} for regex in regexes]

    def _rewrite_array(self, schema: dict[str, Any], new: dict[str, Any], place: _Place) -> None:
        is_old_tuple = isinstance(schema.get("items"), list)
        first, rest = ("items", "additionalItems") if is_old_tuple else ("prefixItems", "items")
        if first in schema:
            items = enumerate(schema[first])
            new["prefixItems"] = [self._rewrite(item, place.child(first, index)) for index, item in items]
        if rest in schema:
            new["items"] = self._rewrite(schema[rest], place.child(rest))
        if schema.get("uniqueItems") and schema.get("maxItems", 2) > 1:
            with self._enforcing("uniqueItems", place):
                if first in schema or rest not in schema:
                    raise UnenforceableError("it needs one schema for all items, under `items`")
                self._keep_items_apart(schema, new)

    def _keep_items_apart(self, schema: dict[str, Any], new: dict[str, Any]) -> None:
        values, min_items = list_values(schema["items"], self._references), schema.get("minItems", 0)
        if values is None:
            raise UnenforceableError("a grammar cannot remember earlier items, so use a list in place of a set")
        forms = distinct_arrays(values, min_items, schema.get("maxItems"), strict=self._strict)
        others = sorted(allowed_types(schema) - {"array"})
        new.setdefault("allOf", []).append({"anyOf": [*forms, {"type": others}] if others else forms})
        del new["items"]

    def _rewrite_object(self, schema: dict[str, Any], new: dict[str, Any], place: _Place) -> None:
        if "properties" in schema:
            named = schema["properties"].items()
            new["properties"] = {name: self._rewrite(each, place.child("properties", name)) for name, each in named}
            if tags := sorted(place.tags.intersection(schema["properties"]).difference(schema.get("required", ()))):
                new["required"] = [*schema.get("required", ()), *tags]
        if "additionalProperties" in schema:
            others = schema["additionalProperties"]
            new["additionalProperties"] = self._rewrite(others, place.child("additionalProperties"))
        if schema.get("patternProperties"):
            self._rewrite_pattern_properties(schema, new, place)
        if "propertyNames" in schema:
            with self._enforcing("propertyNames", place):
                new |= keys.limit_keys(schema["propertyNames"], new, self._references, strict=self._strict)
        if self._strict and ("minProperties" in schema or "maxProperties" in schema):
            with self._enforcing("minProperties" if "minProperties" in schema else "maxProperties", place):
                keys.check_key_counts(new)

    def _rewrite_pattern_properties(self, schema: dict[str, Any], new: dict[str, Any], place: _Place) -> None:
        others = new.pop("additionalProperties", None)  # without the patterns, it would apply to their keys too
        with self._enforcing("patternProperties", place):
            by_pattern = schema["patternProperties"]
            regexes = [keys.key_regex([pattern]) for pattern in by_pattern]
            keys.check_apart(regexes)
            values = [self._rewrite(each, place.child("patternProperties", name)) for name, each in by_pattern.items()]
            new["patternProperties"] = dict(zip(regexes, values, strict=True))
            if others is not None:
                new["additionalProperties"] = others
            elif "properties" not in schema and "required" not in schema:  # as pydantic writes a dict with such keys
                new["additionalProperties"] = False

    def _rewrite_combinations(self, schema: dict[str, Any], new: dict[str, Any], place: _Place) -> None:
        match schema.get("discriminator"):
            case {"propertyName": str(tag)}:  # pydantic needs the tag, but does not require one that has a default
                place = place._replace(tags=place.tags | {tag})
        for keyword in "allOf", "anyOf", "oneOf":
            if keyword not in schema:
                continue
            parts = [self._rewrite(part, place.branch(keyword, index)) for index, part in enumerate(schema[keyword])]
            if keyword == "allOf":
                new.setdefault("allOf", []).extend(parts)
            elif "anyOf" in new:
                new.setdefault("allOf", []).append({"anyOf": parts})
            else:
                new["anyOf"] = parts
            if keyword == "oneOf" and self._proves_one_of:
                self._exclusions.append(_Exclusion(keyword, place, new, parts, schema[keyword]))
        if "not" in schema:
            self._exclusions.append(_Exclusion("not", place, {}, [new], [False, schema["not"]]))

    def _prove_exclusions(self) -> None:
        """Refuse a `oneOf` or a `not` unless the rewritten schema satisfies it without being told."""
        finder = OverlapFinder(self._resolve_either)
        for keyword, place, within, rewritten, originals in self._exclusions:
            with self._enforcing(keyword, place):
                branches = [finder.outlines(branch, within) for branch in rewritten]
                if pair := finder.find_overlap(branches, [finder.outlines(original) for original in originals]):
                    raise UnenforceableError(_overlap_message(keyword, *pair))

    def _resolve_either(self, part: dict[str, Any]) -> Any:
        """Return what a part of the original schema, or of the new one, refers to."""
        if part in self._references:
            return self._references.resolve(part)[0]
        return self._definitions.get(str(part["$ref"]).removeprefix("#/$defs/"), True)


def _is_never(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return schema is False
    excluded = schema.get("not")
    return excluded is True or (isinstance(excluded, dict) and not constraints_of(excluded))


def _overlap_message(keyword: str, index: int, other: int) -> str:
    if keyword == "not":
        return "it is not supported where it excludes a value that the other keywords allow"
    return f"a value may satisfy both branch {index} and branch {other}; use `anyOf`, or give each branch a `const`"
