"""Relight's layers, in the shapes that transformers' modules call them with."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from relight.core.fallback import AttentionCall
from relight.core.model import LayerSpec, Paged
from relight.models.base import AttentionInput
from relight.models.layers.linear import Linear
from relight.ops import Ops
from relight.ops.settings import Activation, Angles, NormKind, Scoring

SINKS = "s_aux"  # the attention interface's name for them
VECTOR_BYTES = 16  # the kernels load this many aligned bytes at a time


def is_as_its_class(module: nn.Module) -> bool:
    """Say whether calling a module runs its class's `forward` and nothing else, so that it can be replaced."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def linear_shape(module: nn.Module) -> tuple[int, int] | None:
    """Return the output and input features of a module that is a plain linear layer, and None for any other."""
    if not is_as_its_class(module):
        return None
    if isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward:
        return module.out_features, module.in_features
    if isinstance(module, Conv1D) and type(module).forward is Conv1D.forward:
        return module.nf, module.nx
    return None


def as_rows(x: Tensor) -> Tensor:
    """Return `x` as a contiguous, aligned matrix, with its last axis as the columns."""
    rows = x.reshape(-1, x.shape[-1])
    is_usable = rows.is_contiguous() and rows.storage_offset() * rows.itemsize % VECTOR_BYTES == 0
    return rows.view(-1).view(rows.shape) if is_usable else rows.clone(memory_format=torch.contiguous_format)


class HostedLinear(Linear):
    """Stands in the model for the first of `originals`, which are siblings by name, and multiplies for all of them.

    The model calls the others afterwards and with the same input, so `take` has their outputs ready.
    """

    def __init__(self, originals: dict[str, Any], ops: Ops, activation: Activation | None = None) -> None:
        """With an `activation`, the two `originals` are a gate and what it multiplies, and give one output."""
        first = next(iter(originals.values()))
        shapes = {name: shape for name, each in originals.items() if (shape := linear_shape(each))}
        super().__init__(
            next(iter(shapes.values()))[1],
            {name: out_features for name, (out_features, _) in shapes.items()},
            ops,
            bias=first.bias is not None,
            activation=activation,
            gated=activation is not None,
            transposed=isinstance(first, Conv1D),
        )
        self.to(first.weight.dtype)
        vars(self)["_original"] = first  # not a child
        self._waiting: dict[int, Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        """Answer the model's questions about its own layer, such as the type of a weight that is packed by now."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "_original" not in vars(self):
                raise
            return getattr(self._original, name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._parameters.setdefault(name, None)  # or torch would take the original's attribute for a clash
        super().register_parameter(name, param)

    def stored_modules(self, path: str) -> list[str]:
        parent, dot, _ = path.rpartition(".")
        return [f"{parent}{dot}{name}" for name in self.stored_names]

    def forward(self, x: Tensor) -> Tensor:
        out = super().forward(as_rows(x)).view(*x.shape[:-1], -1)
        if self.gated or len(self.stored_names) == 1:
            return out
        self._waiting = dict(enumerate(out.split_with_sizes(self.stored_out_features, -1)))
        return self.take(0)

    def take(self, index: int, *_: Tensor) -> Tensor:
        """Return the output of the original at `index`."""
        return self._waiting.pop(index)


def gated_mlp(gate_up: nn.Module, down: nn.Module, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
    [x] = *args, *kwargs.values()
    out: Tensor = down(gate_up(x))
    return out


def norm(module: Any, ops: Ops, kind: NormKind, eps: float, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Normalize the last axis with the weights of `module`. The result's axes lie in memory as the input's do."""
    [x] = *args, *kwargs.values()
    order = [*sorted(range(x.dim() - 1), key=x.stride, reverse=True), x.dim() - 1]
    dense = x.permute(order)
    out, _ = ops.norm(as_rows(dense), None, module.weight, module._parameters.get("bias"), eps, kind)
    return out.view(dense.shape).permute([order.index(axis) for axis in range(x.dim())])


class CachedAttention(nn.Module):
    """Answers one call of the attention interface from its layer of the paged cache."""

    def __init__(self, layer: LayerSpec, call: AttentionCall, ops: Ops, dtype: torch.dtype) -> None:
        super().__init__()
        assert isinstance(layer.cache, Paged)
        self.fuses_rope = call.fuses_rope
        self._ops, self._dtype = ops, dtype
        self._scoring = Scoring(call.scale, layer.cache.window, call.cap)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, step: AttentionInput, angles: Angles | None, sinks: Tensor | None
    ) -> Tensor:
        """Take [1, heads, tokens, head size] three times, and return [1, tokens, heads, the values' head size]."""
        if sinks is not None and self._scoring.sinks is None:  # they are a parameter, so once is enough
            self._scoring = self._scoring._replace(sinks=sinks.detach().float())
        head_dim, value_dim = q.shape[3], v.shape[3]
        if value_dim < head_dim:  # the cache has one head size for keys and values
            v = F.pad(v, (0, head_dim - value_dim))
        q_rows, k_rows, v_rows = map(self._by_token, (q, k, v))
        queries = self._ops.rope_and_store(q_rows, k_rows, v_rows, angles, step.cache, step.slots)
        out = self._ops.attention(queries, step.cache, step.metadata, self._scoring)
        return out[None, ..., :value_dim].to(q.dtype).contiguous()

    def _by_token(self, x: Tensor) -> Tensor:
        """Return [tokens, heads * head size], with each token's features contiguous."""
        rows = x[0].transpose(0, 1).flatten(1).to(self._dtype)
        return rows if rows.stride(1) == 1 else rows.contiguous()
