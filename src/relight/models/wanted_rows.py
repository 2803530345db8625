"""Spares the last layer its work on tokens whose hidden states nobody wants."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from torch import Tensor, nn

T = TypeVar("T")


class RowFilter:
    """Drops the unwanted rows inside one call of a layer, whose own code knows nothing of it.

    The layer's attention calls `start` once it has stored every token's key and value. From then on, each of the
    layer's `modules` gets only the wanted rows of any argument that still has a row for every token. So a tensor that
    bypasses attention, such as the residual or a gate, must pass through a module (a norm, a linear layer,
    `nn.Sigmoid`) after attention has run, before it meets attention's output.
    """

    def __init__(self, modules: Sequence[nn.Module], rows: Tensor, num_tokens: int) -> None:
        self._modules = modules
        self._rows = rows
        self._num_tokens = num_tokens

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for module in self._modules:
            vars(module).pop("forward", None)

    def start(self) -> None:
        """Filter the arguments of the layer's modules, until the `with` block ends.

        An attribute of each module shadows its class's `forward`. Hooks would cost each prefill 0.1 ms of host time.
        """
        for module in self._modules:
            vars(module)["forward"] = functools.partial(self._call_filtered, module.forward)

    def select(self, x: T) -> T | Tensor:
        """Return the wanted rows of a tensor that has a row for every token, and anything else as it is."""
        if isinstance(x, nn.Parameter):  # it may be as long as the step by chance
            return x
        if isinstance(x, Tensor) and x.dim() and x.shape[0] == self._num_tokens:
            return x.index_select(0, self._rows)
        return x

    def _call_filtered(self, forward: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return forward(*map(self.select, args), **{name: self.select(value) for name, value in kwargs.items()})
