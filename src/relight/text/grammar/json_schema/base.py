"""What the parts of the rewriting share."""

import functools
import json
from typing import Any

from llguidance import LLMatcher

from relight.core.grammar import LIMITS, explain

Schema = dict[str, Any] | bool


class UnenforceableError(ValueError):
    """A keyword cannot be enforced. The message says why, and the catcher knows which keyword it is, and where."""


def check_compiles(schema: dict[str, Any]) -> None:
    """Raise an `UnenforceableError` if llguidance refuses a part of a schema that refers to no other."""
    if why := _compile_error(json.dumps({"grammars": [{"json_schema": schema}]})):
        raise UnenforceableError(why)


@functools.lru_cache(maxsize=256)
def _compile_error(grammar: str) -> str | None:
    error = LLMatcher.validate_grammar(grammar, limits=LIMITS)
    if error.startswith("Unsatisfiable"):
        return "no value satisfies it"
    if error.startswith("Unable to determine if regex is empty"):
        return "it is too complex together with the string's other keywords"
    return explain(error) if error else None


def value_key(value: Any) -> str:
    """Return a text that two values share exactly if JSON Schema takes them to be equal, as it does 1 and 1.0."""
    return json.dumps(json.loads(json.dumps(value), parse_float=_plain_number), sort_keys=True)


def _plain_number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def type_of(value: Any) -> str:
    """Return a value's name under the keyword `type`."""
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names[type(value)]


def allowed_types(schema: dict[str, Any]) -> set[str]:
    """Return the names of the types that a schema's own `type` allows. "number" brings "integer" with it."""
    match schema.get("type"):
        case str(name):
            names = {name}
        case list(listed):
            names = set(map(str, listed))
        case _:
            names = {"null", "boolean", "number", "string", "array", "object"}
    return names | {"integer"} if "number" in names else names
