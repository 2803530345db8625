"""Fits a number's bounds to llguidance, which reads each as a double and counts in 64-bit integers."""

import math
from typing import Any

from relight.text.grammar.json_schema.base import UnenforceableError, allowed_types

BOUND_KEYWORDS = "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"
EXACT = 2**53  # up to which a double holds every integer
LARGEST = 9 * 10**18
LARGEST_ALONE = 10**18 - 1  # for the bound that is nearer to zero, if there is no other
MARGIN = 1e-12


def fit_bounds(schema: dict[str, Any], *, strict: bool) -> dict[str, float]:
    """Return the keywords for the same range, or for a part of it.

    A range is cut off at `LARGEST`. If the schema is not `strict`, a bound past that is left out instead.
    """
    types = allowed_types(schema)
    if "integer" not in types:
        return {}
    low, is_low_open = _bound(schema, "minimum", "exclusiveMinimum", sign=-1, strict=strict)
    high, is_high_open = _bound(schema, "maximum", "exclusiveMaximum", sign=1, strict=strict)
    if high is None and low is not None and low > LARGEST_ALONE:
        high = LARGEST
    if low is None and high is not None and high < -LARGEST_ALONE:
        low = -LARGEST
    if "number" in types and low is not None and high is not None and low < high:
        # Where both bounds have the same whole part, llguidance allows that whole number even if it is excluded.
        if is_low_open and low == math.trunc(high):
            low, is_low_open = max(low + MARGIN, math.nextafter(low, high)), False
        if is_high_open and high == math.trunc(low):
            high, is_high_open = min(high - MARGIN, math.nextafter(high, low)), False
    bounds = {
        "exclusiveMinimum" if is_low_open else "minimum": low,
        "exclusiveMaximum" if is_high_open else "maximum": high,
    }
    return {keyword: bound for keyword, bound in bounds.items() if bound is not None}


def _bound(schema: dict[str, Any], closed: str, opened: str, *, sign: int, strict: bool) -> tuple[float | None, bool]:
    """Return the tighter of two bounds on the side that `sign` points to, and whether it is excluded."""
    given = [(schema[closed], schema.get(opened) is True)] if closed in schema else []  # draft 4 has a flag there
    if opened in schema and not isinstance(schema[opened], bool):
        given.append((schema[opened], True))
    if not given:
        return None, False
    if any(type(bound) not in (int, float) for bound, _ in given):
        raise UnenforceableError("a bound must be a number")
    bound, is_open = min(given, key=lambda each: (sign * each[0], not each[1]))
    if sign * bound > LARGEST:
        return (sign * LARGEST if strict else None), False
    if sign * bound <= -LARGEST:
        raise UnenforceableError(f"a number can be bounded only between {-LARGEST:.0e} and {LARGEST:.0e}")
    if abs(bound) >= EXACT:
        return int(math.nextafter(bound, -sign * math.inf)), False
    return bound, is_open


def check_exact(values: list[Any]) -> None:
    """Refuse listed values that llguidance would round."""
    for value in values:
        if type(value) is int and abs(value) > EXACT:
            raise UnenforceableError(f"{value} is over 2^53, and would be rounded; write it as a string")
