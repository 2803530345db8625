"""Helpers for running a small part of a model on random numbers, beside what would replace it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from relight.fallback.judge.mixing import LAYOUTS

TOLERANCE = 1e-4  # of the largest number; float32's rounding stays far below
SMOOTH = {
    *LAYOUTS,
    *("slice", "select", "split", "split_with_sizes", "unbind", "cat", "stack", "_to_copy", "empty", "empty_like"),
    *("add", "sub", "rsub", "mul", "div", "neg", "pow", "sqrt", "rsqrt", "reciprocal", "exp", "tanh", "sigmoid"),
    *("sum", "mean", "var", "std", "var_mean", "linalg_vector_norm", "native_layer_norm", "_fused_rms_norm"),
    *("mm", "bmm", "baddbmm", "_softmax", "logsumexp"),
    *("max", "amax"),  # a row's largest score, which is subtracted before a softmax
}


class _SmoothOnly(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__.rstrip("_") not in SMOOTH:
            raise NotImplementedError(func)
        return func(*args, **kwargs or {})


def run_smooth(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a part of the model on a probe. Return None if it fails, or takes an operation that is not `SMOOTH`.

    Smooth functions that agree on random numbers agree on all. A clamp, a window or a top-k may begin beyond any probe.
    """
    try:
        with _SmoothOnly():  # type: ignore[no-untyped-call]
            return function(*args, **kwargs)
    except Exception:  # it is the model's own code
        return None


def random_like(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.randn(tuple(shape), generator=generator, dtype=torch.float32)


def agree(theirs: object, ours: Tensor) -> bool:
    if not isinstance(theirs, Tensor) or theirs.is_meta or theirs.shape != ours.shape:
        return False
    return bool((theirs - ours).abs().max() <= TOLERANCE * ours.abs().max())
