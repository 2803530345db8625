"""The layer that multiplies by a matrix."""

import functools
import itertools

import torch
from torch import Tensor, nn

from relight.core.quantization import Scheme
from relight.models.layers.packing import Product, pack
from relight.models.quantized.parameters import Fp8Parameters, IntParameters, Quantized
from relight.ops import Ops
from relight.ops.settings import Activation
from relight.ops.weights import IntWeight, Weight, dequantize, num_out_features, slice_out_features


class Linear(nn.Module):
    """A matrix product. Given `parts`, it stacks the checkpoint's matrices of those names, which are its siblings.

    A `gated` one returns the activation of its first half times its second. A `transposed` one is stored as [inputs,
    outputs]. `lines` has the checkpoint's index of each output, where that orders them differently. A rank may
    keep only some of the outputs or inputs.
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
        self.inputs = inputs
        self.heights = [outputs] if isinstance(outputs, int) else list(outputs.values())  # of the stored matrices
        self.depth = inputs  # of those too
        self.kept = [range(sum(self.heights))]  # the outputs that are here
        self.columns = range(inputs)  # the columns that are here; with act-order, counted in the order of their groups
        self.weight = nn.Parameter(torch.empty(sum(self.heights), inputs))
        self.bias = nn.Parameter(torch.empty(sum(self.heights))) if bias else None
        self.quantized: Quantized | None = None  # instead of `weight`
        self.divisors: Tensor | None = None  # a parameter, where the scheme divides the activation's result
        self.picks: Tensor | None = None  # a parameter, where inputs are gathered: the one for each column
        self._packed: Product | None = None

    def stored_modules(self, path: str) -> list[str]:
        """The names of its matrices in a checkpoint, given its own."""
        return [f"{path.rpartition('.')[0]}.{part}" for part in self.parts] or [path]

    def keep_outputs(self, kept: list[range]) -> None:
        """Before the layer has memory, like the next."""
        self.kept, lines = kept, sum(map(len, kept))
        self.weight = nn.Parameter(self.weight.new_empty(lines, self.inputs))
        self.bias = None if self.bias is None else nn.Parameter(self.bias.new_empty(lines))

    def keep_inputs(self, columns: range) -> None:
        self.columns, self.inputs = columns, len(columns)
        self.weight = nn.Parameter(self.weight.new_empty(len(self.weight), len(columns)))

    @property
    def has_all_columns(self) -> bool:
        return len(self.columns) == self.depth

    def outputs(self) -> Tensor:
        """Each output's index in the undivided layer."""
        return torch.cat([torch.arange(run.start, run.stop) for run in self.kept])

    def stored_lines(self) -> Tensor:
        """Each output's line in the stored matrices, when those are stacked."""
        return self.outputs() if self.lines is None else torch.tensor(self.lines)[self.outputs()]

    def quantize(self, scheme: Scheme) -> None:
        """Before the layer has memory. With only some columns, it is given its inputs in their order."""
        lines, dtype = len(self.weight), self.weight.dtype
        del self.weight
        if scheme.floats:
            self.quantized = Fp8Parameters(scheme, lines, self.columns)
        else:
            orders = len(self.heights) if scheme.reordered and self.has_all_columns else 0
            self.quantized = IntParameters(scheme, lines, self.columns, orders, dtype)
        if scheme.divided:
            self.divisors = nn.Parameter(torch.empty(lines, dtype=dtype, device="meta"), requires_grad=False)

    def put_order(self, part: int | slice, order: Tensor) -> None:
        """`order` has the input that each column of a stored matrix multiplies."""
        if self.picks is not None:
            self.picks.copy_(order[self.columns.start : self.columns.stop])
        elif isinstance(self.quantized, IntParameters) and self.quantized.orders is not None:
            self.quantized.orders[part] = order

    @property
    def pieces(self) -> list[Weight]:
        """The matrix: in one piece, unless its parts take the inputs in different orders."""
        return [self.weight] if self.quantized is None else self._quantized_pieces

    @functools.cached_property
    def _quantized_pieces(self) -> list[Weight]:
        """This reads the weights, so its first use comes after they are filled, and before any graph is captured."""
        assert self.quantized is not None
        if isinstance(self.quantized, Fp8Parameters) or self.quantized.orders is None:
            return [self.quantized.matrix]
        whole, orders = self.quantized.matrix, self.quantized.orders
        if (orders == torch.arange(self.inputs, device=orders.device)).all():
            return [whole]
        return self._ordered(whole, orders)

    def _ordered(self, whole: IntWeight, orders: Tensor) -> list[Weight]:
        if (orders == orders[0]).all():
            return [whole._replace(order=orders[0])]
        owners = [part for part, height in enumerate(self.heights) for _ in range(height)]
        pieces, stop = [], 0
        for part, run in itertools.groupby(owners[line] for line in self.stored_lines().tolist()):
            start, stop = stop, stop + len(list(run))
            pieces.append(slice_out_features(whole._replace(order=orders[part]), start, stop))
        return pieces

    def dequantize(self, dtype: torch.dtype) -> None:
        if self.quantized is not None:
            dense = torch.cat([dequantize(piece, len(self.columns), dtype) for piece in self.pieces])
            self.weight, self.quantized = nn.Parameter(dense, requires_grad=False), None
            del self._quantized_pieces

    def pack_for_cpu(self) -> None:
        self._packed = pack(self.weight.data, self.bias)
        if self._packed:
            del self.weight

    def forward(self, x: Tensor) -> Tensor:
        if self._packed:
            product = self._packed(x)
        elif len(pieces := self.pieces) > 1:
            biases = [None] * len(pieces) if self.bias is None else self.bias.tensor_split(_cuts(pieces))
            product = torch.cat([self.ops.linear(x, *pair, False) for pair in zip(pieces, biases, strict=True)], 1)
        elif self.gated and self.activation == "silu":
            return self.ops.linear(x, pieces[0], self.bias, True)
        else:
            product = self.ops.linear(x, pieces[0], self.bias, False)
        if self.activation:
            product = self.ops.activate(product, self.activation, self.gated)
        return product if self.divisors is None else product.div_(self.divisors)


def _cuts(pieces: list[Weight]) -> list[int]:
    return list(itertools.accumulate(map(num_out_features, pieces[:-1])))
