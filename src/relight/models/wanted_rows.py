"""Spares the last layer its work on tokens whose hidden states nobody wants."""

from typing import Any, Self, TypeVar

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

T = TypeVar("T")


class RowFilter:
    """Drops the unwanted rows inside one call of `layer`, whose own code knows nothing of it.

    The layer's attention calls `start` once it has stored every token's key and value. From then on, each module of
    the layer gets only the wanted rows of any argument that still has a row for every token. So a tensor that bypasses
    attention, such as the residual or a gate, must pass through a module (a norm, a linear layer, `nn.Sigmoid`) after
    attention has run, before it meets attention's output.
    """

    def __init__(self, layer: nn.Module, rows: Tensor, num_tokens: int) -> None:
        self._layer = layer
        self._rows = rows
        self._num_tokens = num_tokens
        self._hooks: list[RemovableHandle] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def start(self) -> None:
        """Filter the arguments of the layer's modules, until the `with` block ends."""
        for module in self._layer.modules():
            self._hooks.append(module.register_forward_pre_hook(self._filter, prepend=True, with_kwargs=True))

    def select(self, x: T) -> T | Tensor:
        """Return the wanted rows of a tensor that has a row for every token, and anything else as it is."""
        if isinstance(x, Tensor) and x.shape[:1] == (self._num_tokens,):
            return x.index_select(0, self._rows)
        return x

    def _filter(
        self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return tuple(map(self.select, args)), {name: self.select(value) for name, value in kwargs.items()}
