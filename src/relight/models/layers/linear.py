"""The layer that multiplies by a matrix."""

import functools
import itertools

import torch
from torch import Tensor, nn

from relight.core.quantization import Scheme
from relight.models.layers.packing import PackedGemm, pack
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
        in_features: int,
        out_features: int | dict[str, int],
        ops: Ops,
        bias: bool = False,
        *,
        activation: Activation | None = None,
        gated: bool = False,
        transposed: bool = False,
        stored_order: list[int] | None = None,
    ) -> None:
        super().__init__()
        self.ops = ops
        self.activation = activation
        self.gated = gated
        self.transposed = transposed
        self.stored_order = stored_order
        self.parts = out_features if isinstance(out_features, dict) else {}
        self.in_features = in_features
        self.stored_out_features = (
            [out_features] if isinstance(out_features, int) else list(out_features.values())
        )  # of the stored matrices
        self.stored_in_features = in_features  # of those too
        self.kept_outputs = [range(sum(self.stored_out_features))]  # the outputs that are here
        self.kept_inputs = range(
            in_features
        )  # the columns that are here; with act-order, counted in the order of their groups
        self.weight = nn.Parameter(torch.empty(sum(self.stored_out_features), in_features))
        self.bias = nn.Parameter(torch.empty(sum(self.stored_out_features))) if bias else None
        self.quantized: Quantized | None = None  # instead of `weight`
        self.act_scales: Tensor | None = None  # a parameter, where the scheme divides the activation's result
        self.gather_indices: Tensor | None = None  # a parameter, where inputs are gathered: the one for each column
        self._packed: PackedGemm | None = None

    def stored_modules(self, path: str) -> list[str]:
        """The names of its matrices in a checkpoint, given its own."""
        return [f"{path.rpartition('.')[0]}.{part}" for part in self.parts] or [path]

    def keep_outputs(self, kept: list[range]) -> None:
        """Before the layer has memory, like the next."""
        self.kept_outputs, out_features = kept, sum(map(len, kept))
        self.weight = nn.Parameter(self.weight.new_empty(out_features, self.in_features))
        self.bias = None if self.bias is None else nn.Parameter(self.bias.new_empty(out_features))

    def keep_inputs(self, kept: range) -> None:
        self.kept_inputs, self.in_features = kept, len(kept)
        self.weight = nn.Parameter(self.weight.new_empty(len(self.weight), len(kept)))

    @property
    def has_all_inputs(self) -> bool:
        return len(self.kept_inputs) == self.stored_in_features

    def output_indices(self) -> Tensor:
        """Each output's index in the undivided layer."""
        return torch.cat([torch.arange(run.start, run.stop) for run in self.kept_outputs])

    def stored_indices(self) -> Tensor:
        """Each output's line in the stored matrices, when those are stacked."""
        return (
            self.output_indices()
            if self.stored_order is None
            else torch.tensor(self.stored_order)[self.output_indices()]
        )

    def quantize(self, scheme: Scheme) -> None:
        """Before the layer has memory. With only some columns, it is given its inputs in their order."""
        out_features, dtype = len(self.weight), self.weight.dtype
        del self.weight
        if scheme.floats:
            self.quantized = Fp8Parameters(scheme, out_features, self.kept_inputs)
        else:
            orders = len(self.stored_out_features) if scheme.reordered and self.has_all_inputs else 0
            self.quantized = IntParameters(scheme, out_features, self.kept_inputs, orders, dtype)
        if scheme.divided:
            self.act_scales = nn.Parameter(torch.empty(out_features, dtype=dtype, device="meta"), requires_grad=False)

    def put_order(self, part: int | slice, order: Tensor) -> None:
        """`order` has the input that each column of a stored matrix multiplies."""
        if self.gather_indices is not None:
            self.gather_indices.copy_(order[self.kept_inputs.start : self.kept_inputs.stop])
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
        if (orders == torch.arange(self.in_features, device=orders.device)).all():
            return [whole]
        return self._ordered(whole, orders)

    def _ordered(self, whole: IntWeight, orders: Tensor) -> list[Weight]:
        if (orders == orders[0]).all():
            return [whole._replace(order=orders[0])]
        owners = [part for part, size in enumerate(self.stored_out_features) for _ in range(size)]
        pieces, stop = [], 0
        for part, run in itertools.groupby(owners[index] for index in self.stored_indices().tolist()):
            start, stop = stop, stop + len(list(run))
            pieces.append(slice_out_features(whole._replace(order=orders[part]), start, stop))
        return pieces

    def dequantize(self, dtype: torch.dtype) -> None:
        if self.quantized is not None:
            dense = torch.cat([dequantize(piece, len(self.kept_inputs), dtype) for piece in self.pieces])
            self.weight, self.quantized = nn.Parameter(dense, requires_grad=False), None
            del self._quantized_pieces

    def pack_for_cpu(self) -> None:
        self._packed = pack(self.weight.data, self.bias)
        if self._packed:
            del self.weight

    def forward(self, x: Tensor) -> Tensor:
        if self._packed:
            out = self._packed(x)
        elif len(pieces := self.pieces) > 1:
            biases = [None] * len(pieces) if self.bias is None else self.bias.tensor_split(_cuts(pieces))
            out = torch.cat([self.ops.linear(x, *pair, False) for pair in zip(pieces, biases, strict=True)], 1)
        elif self.gated and self.activation == "silu":
            return self.ops.linear(x, pieces[0], self.bias, True)
        else:
            out = self.ops.linear(x, pieces[0], self.bias, False)
        if self.activation:
            out = self.ops.activate(out, self.activation, self.gated)
        return out if self.act_scales is None else out.div_(self.act_scales)


def _cuts(pieces: list[Weight]) -> list[int]:
    return list(itertools.accumulate(map(num_out_features, pieces[:-1])))
