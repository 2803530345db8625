"""The keywords of JSON Schema that limit a value, and what each must hold. All others only annotate."""

from collections.abc import Callable
from typing import Any

from relight.text.grammar.json_schema.base import UnenforceableError
from relight.text.grammar.json_schema.numbers import BOUND_KEYWORDS
from relight.text.grammar.json_schema.strings import PATTERN_KEYWORDS

TYPES = "null", "boolean", "integer", "number", "string", "array", "object"
COUNTS = "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"
UNSUPPORTED = (
    "if", "contains", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems",
    "unevaluatedProperties", "$dynamicRef", "$recursiveRef",
)  # fmt: skip


def _is_type(value: Any) -> bool:
    return all(name in TYPES for name in (value if isinstance(value, list) else [value]))


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_schema_list(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_schema, value))


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**32


def _is_name_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "type": (_is_type, f"one of {', '.join(TYPES)}, or a list of those"),
    "enum": (lambda value: isinstance(value, list), "a list"),
    "required": (_is_name_list, "a list of names"),
    "uniqueItems": (lambda value: isinstance(value, bool), "true or false"),
    "multipleOf": (lambda value: type(value) in (int, float) and value > 0, "a number above 0"),
    "items": (lambda value: _is_schema(value) or _is_schema_list(value), "a schema, or a list of schemas"),
    **dict.fromkeys(COUNTS, (_is_count, f"an integer from 0 to {2**32 - 1}")),
    **dict.fromkeys(["additionalItems", "additionalProperties", "propertyNames", "not"], (_is_schema, "a schema")),
    **dict.fromkeys(["prefixItems", "allOf", "anyOf", "oneOf"], (_is_schema_list, "a list of schemas")),
    **dict.fromkeys(["properties", "patternProperties"], (lambda value: isinstance(value, dict), "an object")),
}
CONSTRAINTS = {*_RULES, *BOUND_KEYWORDS, *PATTERN_KEYWORDS, *UNSUPPORTED, "const", "$ref"}


def constraints_of(schema: dict[str, Any]) -> set[str]:
    return schema.keys() & CONSTRAINTS


def check_keyword(keyword: str, value: Any) -> None:
    """Raise an `UnenforceableError` for a keyword that is not supported, or whose value is malformed."""
    if keyword in UNSUPPORTED:
        raise UnenforceableError("it is not supported")
    if keyword in _RULES:
        is_valid, description = _RULES[keyword]
        if not is_valid(value):
            raise UnenforceableError(f"it must be {description}")
