"""Finds the pairs of matrices between which each rank can work alone."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from relight.models.layers.attention import PagedAttention
from relight.models.layers.experts import Experts
from relight.models.layers.linear import Linear


class Branch(NamedTuple):
    """An attention, an MLP or a layer's experts."""

    column_parallel: Linear  # from the stream to heads or units
    row_parallel: Linear  # and back
    attention: PagedAttention | None
    result: nn.Module  # whose output is the branch's


def branches(model: nn.Module) -> Iterator[Branch]:
    """A branch's two matrices are siblings, in order: beside a `PagedAttention`, or the first with an activation."""
    for module in list(model.modules()):
        linears = [child for child in module.children() if isinstance(child, Linear)]
        attention = next((child for child in module.children() if isinstance(child, PagedAttention)), None)
        if isinstance(module, Experts):
            yield Branch(module.gate_up, module.down, None, module)
        elif attention or any(linear.activation for linear in linears):
            column_parallel, row_parallel = linears
            yield Branch(column_parallel, row_parallel, attention, row_parallel)
