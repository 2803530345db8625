"""The layer that multiplies by a matrix."""

import torch
from torch import Tensor, nn

from relight.models.packing import Product, pack
from relight.ops import Ops
from relight.ops.matrices import Matrix
from relight.ops.settings import Activation


class Linear(nn.Module):
    """A matrix product. Given `parts`, it stacks the checkpoint's matrices of those names, which are its siblings.

    A `gated` one returns the activation of its first half times its second. A `transposed` one is stored as [inputs,
    outputs]. `lines` has the checkpoint's index of each output, where that orders them differently.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int | dict[str, int],
        ops: Ops,
        bias: bool = False,
        *,
        activation: Activation | None = None,
        gated: bool = False,
        transposed: bool = False,
        lines: list[int] | None = None,
    ) -> None:
        super().__init__()
        self.ops = ops
        self.activation = activation
        self.gated = gated
        self.transposed = transposed
        self.lines = lines
        self.parts = outputs if isinstance(outputs, dict) else {}
        width = outputs if isinstance(outputs, int) else sum(outputs.values())
        self.weight = nn.Parameter(torch.empty(width, inputs))
        self.bias = nn.Parameter(torch.empty(width)) if bias else None
        self._packed: Product | None = None

    @property
    def matrix(self) -> Matrix:
        return self.weight

    def pack_for_cpu(self) -> None:
        self._packed = pack(self.weight.data, self.bias)
        if self._packed:
            del self.weight

    def forward(self, x: Tensor) -> Tensor:
        if self._packed is None and self.gated and self.activation == "silu":
            return self.ops.linear(x, self.matrix, self.bias, True)
        product = self._packed(x) if self._packed else self.ops.linear(x, self.matrix, self.bias, False)
        return self.ops.activate(product, self.activation, self.gated) if self.activation else product
