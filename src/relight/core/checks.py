"""Checks on single values from a user. Each returns the value as a plain Python type, or refuses it by name."""

import functools
import json
import math
import numbers
import reprlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NoReturn

import msgspec

from relight.core.errors import InvalidRequestError


def refuse(name: str, rule: str, value: object) -> NoReturn:
    """Raise an `InvalidRequestError` that says "`name` must be `rule`", and shows the value."""
    # Python will not print an integer of thousands of digits.
    shown = "a huge integer" if isinstance(value, int) and value.bit_length() > 256 else reprlib.repr(value)
    raise InvalidRequestError(f"{name} must be {rule}, got {shown}", name)


def integer(name: str, value: object, low: int, high: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        refuse(name, f"an integer from {low} to {high}", value)
    return int(value)


def number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not _fits_a_float(value):
        refuse(name, "a finite number", value)
    if not low <= float(value) <= high:
        refuse(name, f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}", value)
    return float(value)


def _fits_a_float(value: numbers.Real) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:
        return False


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        refuse(name, "true or false", value)
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        refuse(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        refuse(name, f"valid Unicode (character {error.start} is a lone surrogate)", value[error.start])
    return value


def json_object(name: str, value: object) -> dict[str, Any]:
    """Return a mapping, or its JSON text, as a new dict. Refuse it if it holds anything that JSON cannot."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
        if isinstance(parsed, Mapping):
            copied: dict[str, Any] = json.loads(json.dumps(dict(parsed), ensure_ascii=False, allow_nan=False).encode())
            return copied
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is not valid JSON: {error}", name) from None
    refuse(name, "a JSON object", value)


def items(name: str, value: object, max_count: int | None = None) -> list[object]:
    """Return an iterable as a new list. Refuse strings and mappings, which are iterable by accident."""
    if hasattr(value, "tolist"):  # a NumPy array or a tensor
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        refuse(name, "a list", value)
    found = list(value)
    if max_count is not None and len(found) > max_count:
        raise InvalidRequestError(f"{name} may have at most {max_count} entries, got {len(found)}", name)
    return found


def token_ids(name: str, value: object, vocab_size: int = 2**31, max_count: int | None = None) -> list[int]:
    def checked(token: object) -> int:
        if isinstance(token, bool) or not isinstance(token, numbers.Integral) or not 0 <= int(token) < vocab_size:
            refuse(name, f"made of token ids from 0 to {vocab_size - 1}", token)
        return int(token)

    tokens = items(name, value, max_count)
    try:
        ids: list[int] = msgspec.convert(tokens, _ids_below(vocab_size))
    except msgspec.ValidationError:  # This is far slower, but it takes NumPy's integers, and names a wrong entry.
        return list(map(checked, tokens))
    return ids


@functools.cache
def _ids_below(vocab_size: int) -> object:
    return list[Annotated[int, msgspec.Meta(ge=0, lt=vocab_size)]]
