"""Enforces `uniqueItems`. A grammar cannot remember the items so far, so the arrays without repeats are listed."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from relight.text.grammar.json_schema.base import UnenforceableError

MAX_FORMS, MAX_LISTED_VALUES = 400, 4000  # in the alternatives for one array


def distinct_arrays(values: list[Any], min_items: int, max_items: int | None, *, strict: bool) -> list[dict[str, Any]]:
    """Return schemas of the arrays in which none of these values comes twice.

    If there are too many, a `strict` schema gets those that keep the values' order, as long as they can be listed.
    """
    longest = len(values) if max_items is None else min(max_items, len(values))
    lengths = range(min_items, longest + 1)
    forms, is_complete = _list_forms(values, lengths, in_order=False)
    if not is_complete and strict:
        forms, _ = _list_forms(values, lengths, in_order=True)
    if not is_complete and not (strict and forms):
        raise UnenforceableError(f"there are too many ways to choose {min_items} or more of {len(values)} values")
    return forms


def _list_forms(values: list[Any], lengths: range, *, in_order: bool) -> tuple[list[dict[str, Any]], bool]:
    """List the forms of one length after another while there is room, and say whether that was all of them."""
    forms: list[dict[str, Any]] = []
    num_listed = 0
    for length in lengths:
        num_listed += (math.comb if in_order else math.perm)(len(values), length)
        if num_listed > MAX_LISTED_VALUES:
            return forms, False
        more = list(_forms(values, length, in_order=in_order))
        if len(forms) + len(more) > MAX_FORMS:
            return forms, False
        forms += more
    return forms, True


def _forms(values: list[Any], length: int, *, in_order: bool) -> Iterator[dict[str, Any]]:
    """Yield a schema for each choice of all items but the last, which may be any value that is left."""
    if not length:
        yield {"type": "array", "maxItems": 0}
        return
    indices = range(len(values))
    chosen = (
        itertools.combinations(indices[:-1], length - 1) if in_order else itertools.permutations(indices, length - 1)
    )
    for head in chosen:
        first = head[-1] if head and in_order else 0
        last = {"enum": [values[index] for index in indices[first:] if index not in head]}
        items = [*({"const": values[index]} for index in head), last]
        yield {"type": "array", "prefixItems": items, "minItems": length, "maxItems": length}
