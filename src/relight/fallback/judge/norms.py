"""Finds the modules that give the same numbers as one of Relight's norms, which takes one kernel for their many."""

import copy
from typing import Any, get_args

import torch
from torch import Tensor, nn

from relight.core.fallback import FusedNorm
from relight.fallback.judge.probing import agree, random_like, run_smooth
from relight.fallback.judge.trace import ModuleCall, Trace
from relight.ops import reference
from relight.ops.settings import NormKind

SCALES = 1e-4, 1e-2, 1.0, 1e4  # of the probes: small ones show epsilon, and large ones a cap
MAX_WIDTH = 2**15  # the kernel holds a row in registers


def find_norms(trace: Trace, dtype: torch.dtype) -> dict[str, FusedNorm]:
    found = {}
    for path, module in trace.model.named_modules():
        calls = trace.calls.get(path, [])
        shape = _input_shape(module, calls, dtype)
        if shape and (norm := _probe(module, shape, dtype)):
            found[path] = norm
    return found


def _input_shape(module: nn.Module, calls: list[ModuleCall], dtype: torch.dtype) -> torch.Size | None:
    """Return the shape of what the module takes and gives, if its parameters and its calls are those of a norm."""
    parameters = dict(module.named_parameters(recurse=False))
    if not calls or next(module.children(), None) is not None or parameters.keys() - {"bias"} != {"weight"}:
        return None
    row = parameters["weight"].shape
    if (
        len(row) != 1
        or row[0] > MAX_WIDTH
        or any((each.shape, each.dtype) != (row, dtype) for each in parameters.values())
    ):
        return None
    shapes = set()
    for call in calls:
        for value in *call.arguments, call.result:
            if len(call.arguments) != 1 or not value or value.tensor.dtype != dtype:
                return None
            shapes.add(value.tensor.shape)
    shape = shapes.pop()
    return shape if not shapes and shape[-1:] == row else None


def _probe(module: nn.Module, shape: torch.Size, dtype: torch.dtype) -> FusedNorm | None:
    """Of the norms that agree with the module in float32, return the one that rounds most like it in `dtype`."""
    generator = torch.Generator().manual_seed(0)
    weights = {name: random_like(shape[-1:], generator) for name, _ in module.named_parameters()}
    inputs = [(random_like(shape, generator) + 1) * scale for scale in SCALES]

    def theirs(x: Tensor) -> Any:
        probe: Any = copy.copy(module)
        probe._parameters = module._parameters | {name: each.to(x.dtype) for name, each in weights.items()}
        return run_smooth(probe.forward, x.clone())

    def ours(x: Tensor, kind: NormKind, eps: float) -> Tensor:
        bias = weights["bias"].to(x.dtype) if "bias" in weights else None
        return reference.norm(x, None, weights["weight"].to(x.dtype), bias, eps, kind)[0]

    narrow = inputs[-1].to(dtype)
    outputs, rounded = list(map(theirs, inputs)), theirs(narrow)
    if rounded is None:
        return None
    mismatches = {
        FusedNorm(kind, eps): int((ours(narrow, kind, eps) != rounded).sum())
        for eps in vars(module).values()
        for kind in get_args(NormKind)
        if isinstance(eps, float) and (kind == "layer" or "bias" not in weights)
        if all(agree(output, ours(x, kind, eps)) for x, output in zip(inputs, outputs, strict=True))
    }
    return min(mismatches, key=mismatches.__getitem__, default=None)
