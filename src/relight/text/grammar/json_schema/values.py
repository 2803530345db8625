"""Lists the values of a schema that has few."""

import math
from typing import Any

from relight.text.grammar.json_schema.base import allowed_types, type_of, value_key
from relight.text.grammar.json_schema.keywords import constraints_of
from relight.text.grammar.json_schema.numbers import BOUND_KEYWORDS, EXACT, check_exact, fit_bounds
from relight.text.grammar.json_schema.references import References

MAX_INTEGERS = 256  # of a range
MAX_DEPTH = 4  # of references and unions


def list_values(schema: Any, references: References, depth: int = 0) -> list[Any] | None:
    """Return all values of a schema, each once. Return None if it has many, or keywords that are not read here."""
    if not isinstance(schema, dict) or depth > MAX_DEPTH:
        return [] if schema is False else None
    keywords, types = constraints_of(schema) - {"type"}, allowed_types(schema)
    if keywords == {"$ref"}:
        values = list_values(references.resolve(schema)[0], references, depth + 1)
    elif keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
        options = [list_values(option, references, depth + 1) for option in schema["anyOf"]]
        values = None if None in options else [value for option in options for value in option or ()]
    elif keywords == {"enum"} and isinstance(schema["enum"], list):
        values = schema["enum"]
    elif keywords == {"const"}:
        values = [schema["const"]]
    elif not keywords and types <= {"boolean", "null"}:
        values = [False, True, None]
    elif keywords <= set(BOUND_KEYWORDS) and types == {"integer"}:
        values = _integers(fit_bounds(schema, strict=True))
    else:
        values = None
    if values is None:
        return None
    check_exact(values)
    return list({value_key(value): value for value in values if type_of(value) in types}.values())


def _integers(bounds: dict[str, float]) -> list[int] | None:
    low = max(math.ceil(bounds.get("minimum", -EXACT)), math.floor(bounds.get("exclusiveMinimum", -EXACT)) + 1)
    high = min(math.floor(bounds.get("maximum", EXACT)), math.ceil(bounds.get("exclusiveMaximum", EXACT)) - 1)
    return list(range(low, high + 1)) if high - low < MAX_INTEGERS and max(-low, high) < EXACT - 1 else None
