"""Limits an object's keys in llguidance's terms: named properties, and patterns that no two keys share."""

from typing import Any

from relight.text.grammar.json_schema.base import UnenforceableError, allowed_types, check_compiles
from relight.text.grammar.json_schema.keywords import check_keyword, constraints_of
from relight.text.grammar.json_schema.references import References
from relight.text.grammar.json_schema.strings import PATTERN_KEYWORDS, keyword_pattern, regexes_of
from relight.text.grammar.json_schema.values import list_values
from relight.text.grammar.regex.automaton import Automaton
from relight.text.grammar.regex.parser import parse
from relight.text.grammar.regex.patterns import anchored
from relight.text.grammar.regex.tree import PatternError

KEY_KEYWORDS = {"type", "minLength", "maxLength", "allOf", "$ref", *PATTERN_KEYWORDS}


def limit_keys(names: Any, schema: dict[str, Any], references: References, *, strict: bool) -> dict[str, Any]:
    """Return the keywords that make a rewritten `schema` allow only the keys that satisfy the schema `names`."""
    listed = list_values(names, references)
    patterns = _key_patterns(names, references, strict=strict) if listed is None else []
    if listed is None and not patterns:
        return {}
    if "patternProperties" in schema:
        raise UnenforceableError("it cannot be combined with `patternProperties`")
    others = schema.get("additionalProperties", True)
    named = dict.fromkeys(schema.get("required", ()), others) | schema.get("properties", {})
    limits: dict[str, Any] = {"additionalProperties": False}
    if listed is not None:
        return limits | {"properties": {name: named.get(name, others) for name in listed if isinstance(name, str)}}
    if schema.get("properties") and others not in (True, False, {}):
        raise UnenforceableError("it cannot be combined with both `properties` and `additionalProperties`")
    if named:
        automaton = _automaton_of(patterns)
        limits["properties"] = {name: each for name, each in named.items() if automaton.accepts(name)}
    if others is not False:
        limits["patternProperties"] = {key_regex(patterns): others}
    return limits


def key_regex(patterns: list[str]) -> str:
    """Return one regex for the keys that match all of these patterns, since llguidance intersects none for a key."""
    regexes = [regex for pattern in patterns for regex in regexes_of(pattern)]
    try:
        regex = regexes[0] if len(regexes) == 1 else anchored(_automaton_of(patterns).to_regex())
    except PatternError as error:
        raise UnenforceableError(str(error)) from None
    check_compiles({"type": "string", "pattern": regex})
    return regex


def check_apart(regexes: list[str]) -> None:
    """Raise an `UnenforceableError` unless llguidance can tell that no key matches two of these."""
    overlap = UnenforceableError("two of its patterns may match the same key")
    if len(set(regexes)) < len(regexes):
        raise overlap
    try:
        check_compiles({"type": "object", "patternProperties": dict.fromkeys(regexes, True)})
    except UnenforceableError:
        raise overlap from None


def check_key_counts(schema: dict[str, Any]) -> None:
    """Raise an `UnenforceableError` if llguidance cannot keep to a rewritten schema's bounds on its number of keys."""
    is_open = schema.get("additionalProperties") is not False or "patternProperties" in schema
    if is_open and schema.get("minProperties", 0) > len(set(schema.get("required", ()))) + 1:
        raise UnenforceableError("keys that are not named may repeat, so they count as one; list more under `required`")
    counts = {name: schema[name] for name in ("required", "minProperties", "maxProperties") if name in schema}
    properties = {name: each is not False for name, each in schema.get("properties", {}).items()}
    check_compiles({"type": "object", "properties": properties, "additionalProperties": is_open} | counts)


def _key_patterns(names: Any, references: References, *, strict: bool) -> list[str]:
    """Return the patterns that a key must match to satisfy a schema."""
    if names is True:
        return []
    if not isinstance(names, dict) or "string" not in allowed_types(names):
        raise UnenforceableError("a key is a string")
    if unsupported := constraints_of(names) - KEY_KEYWORDS:
        raise UnenforceableError(f"`{min(unsupported)}` is not supported for keys")
    for keyword, value in names.items():
        check_keyword(keyword, value)
    patterns = [keyword_pattern(each, names[each], strict=strict) for each in PATTERN_KEYWORDS if each in names]
    if "minLength" in names or "maxLength" in names:
        patterns.append(rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$")
    for part in names.get("allOf", ()):
        patterns += _key_patterns(part, references, strict=strict)
    if "$ref" in names:
        patterns += _key_patterns(references.resolve(names)[0], references, strict=strict)
    return [pattern for pattern in patterns if pattern]


def _automaton_of(patterns: list[str]) -> Automaton:
    try:
        return Automaton(list(map(parse, patterns)))
    except PatternError as error:
        raise UnenforceableError(str(error)) from None
