"""Compares what two passes of a model computed, whatever their numbers of tokens."""

import torch
from torch.utils._pytree import tree_leaves

from relight.fallback.judge.dataflow import Value
from relight.fallback.judge.mixing import FILLS, LAYOUTS

SAME_OP = {"bmm": "mm"}

Fingerprints = dict[Value, int]


def fingerprints(values: list[Value], num_tokens: int, *, by_content: bool = False) -> Fingerprints:
    """Hash each value with all that it is computed from. With `by_content`, its numbers stand for that, if known."""
    found: Fingerprints = {}
    for value in values:
        inputs = [] if value.op in FILLS else [found[each] for each in value.inputs]
        if value.content is not None and (by_content or value.op == "constant"):
            numbers = torch.view_as_real(value.content) if value.content.is_complex() else value.content
            found[value] = hash(numbers.double().numpy().tobytes())
        elif value.op == "parameter":
            found[value] = id(value.tensor)
        elif value.op in LAYOUTS or _slices_nothing(value):
            found[value] = inputs[0] if len(inputs) == 1 else hash(tuple(inputs))
        else:
            arguments = tree_leaves({name: each for name, each in value.arguments.items() if name != "size"})
            settings = repr([each for each in arguments if not isinstance(each, Value)])
            size = value.tensor.numel() // (num_tokens if num_tokens in value.tensor.shape else 1)
            found[value] = hash((SAME_OP.get(value.op, value.op), settings, size, *inputs))
    return found


def first_difference(result: Value, own: Fingerprints, other: Fingerprints) -> Value | None:
    """Return the earliest value on the way to `result` that the other pass did not compute."""
    shared, found, candidates = set(other.values()), None, [result]
    while differing := [each for each in candidates if own[each] not in shared]:
        found, candidates = differing[0], differing[0].inputs
    return found


def _slices_nothing(value: Value) -> bool:
    return value.op == "slice" and value.tensor.shape == value.inputs[0].tensor.shape
