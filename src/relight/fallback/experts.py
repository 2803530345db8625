"""A mixture of experts whose router and gate are transformers', and whose GEMMs are Relight's grouped ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from relight.ops import Ops


class RoutedExperts(nn.Module):
    """Replaces a module of transformers' experts interface, and keeps the names of its parameters.

    Each matrix is held as [experts, out_features, in_features], however `original` holds it.
    """

    def __init__(self, original: Any, ops: Ops, top_k: int) -> None:
        super().__init__()
        self.ops, self.top_k = ops, top_k
        self.num_experts: int = original.num_experts
        self.hidden_size: int = original.down_proj.shape[2 if original.is_transposed else 1]
        self._is_transposed: bool = original.is_transposed
        self._first = "gate_up_proj" if original.has_gate else "up_proj"
        self._has_bias: bool = original.has_bias
        activate = original._apply_gate if original.has_gate else original.act_fn.forward
        self._activate: Callable[[Tensor], Tensor] = activate
        for name, parameter in original.named_parameters(recurse=False):
            shape = self.as_stored(parameter).shape
            self.register_parameter(name, nn.Parameter(parameter.new_empty(shape), requires_grad=False))

    def as_stored(self, parameter: Tensor) -> Tensor:
        """Return a view of one of the parameters, with its axes in transformers' order."""
        return parameter.mT if self._is_transposed and parameter.dim() == 3 else parameter

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        expert_ids = top_k_index.to(torch.int32).flatten()
        intermediate = self._activate(self._project(self._first, hidden_states, expert_ids))
        outputs = self._project("down_proj", intermediate, expert_ids).view(*top_k_index.shape, -1)
        return (outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _project(self, name: str, x: Tensor, expert_ids: Tensor) -> Tensor:
        weight = getattr(self, name)
        out = self.ops.expert_linear(x.to(weight.dtype).contiguous(), expert_ids, weight)
        return out + getattr(self, f"{name}_bias").index_select(0, expert_ids) if self._has_bias else out
