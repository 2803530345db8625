"""Linear layers. A family uses a subclass of `Linear`, which declares how tensor parallelism divides the layer."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, TypedDict, Unpack

import torch
from torch import Tensor, nn

from relight.core.quantization import Scheme
from relight.models.layers.axes import Axis, Heads, Intermediate
from relight.models.layers.packing import PackedGemm, pack
from relight.models.quantized.parameters import Fp4Parameters, Fp8Parameters, IntParameters, Quantized, output_chunks
from relight.ops import Ops
from relight.ops.settings import Activation
from relight.ops.weights import IntWeight, LoRAWeights, Weight, dequantize, num_out_features, slice_out_features

StoredAxes = Mapping[str, Axis | Sequence[Axis]]  # by the name of each stored matrix, the axes of its outputs


class AppliedLoRA(NamedTuple):
    """A layer's adapters, during a pass that has any."""

    weights: LoRAWeights
    plans: Mapping[int, Tensor]  # by the number of rows, which is lower once the unwanted ones are dropped


class Linear(nn.Module):
    """A GEMM with its bias and activation, over dense or quantized weights.

    If `out_features` is a mapping, the layer fuses the checkpoint's matrices of those names, which lie beside the
    layer's own path. A `gated` layer returns the activation of its first half times its second. A `transposed` one is
    stored as [in_features, out_features]. `stored_order` has the checkpoint's index of each output feature, where the
    checkpoint orders them differently. A `usually_dense` layer, such as a router, is quantized only if the checkpoint
    stores it so, whatever the config says.
    """

    PACKS_FOR_CPU: ClassVar[bool] = True
    IS_COPY: ClassVar[bool] = False  # whether other layers take its stored matrices too
    lora: AppliedLoRA | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int | Mapping[str, int],
        ops: Ops,
        *,
        bias: bool = False,
        activation: Activation | None = None,
        gated: bool = False,
        transposed: bool = False,
        stored_order: list[int] | None = None,
        usually_dense: bool = False,
    ) -> None:
        super().__init__()
        self.ops = ops
        self.activation = activation
        self.gated = gated
        self.transposed = transposed
        self.stored_order = stored_order
        self.usually_dense = usually_dense
        self.stored_names = [] if isinstance(out_features, int) else list(out_features)
        self.stored_out_features = [out_features] if isinstance(out_features, int) else list(out_features.values())
        self.stored_in_features = in_features
        total = sum(self.stored_out_features)
        self.in_features = in_features  # the width of what this rank passes in
        # The features that this rank keeps. With act-order, inputs are counted in the order of their groups.
        self.kept_outputs = [range(total)]
        self.kept_inputs = range(in_features)
        self.weight = nn.Parameter(torch.empty(total, in_features))
        self.bias = nn.Parameter(torch.empty(total)) if bias else None
        self.quantized: Quantized | None = None  # instead of `weight`
        self.act_scales: Tensor | None = None  # a parameter, where the scheme divides the activation's result
        self.input_indices: Tensor | None = None  # a parameter, with act-order: which stored input each kept one is
        self._packed: PackedGemm | None = None

    def stored_modules(self, path: str) -> list[str]:
        """Return the checkpoint's names for this layer's matrices, given the layer's own `path`."""
        return [f"{path.rpartition('.')[0]}.{name}" for name in self.stored_names] or [path]

    def keep_outputs(self, kept: list[range]) -> None:
        """Keep only these output features. Call it before the weights are allocated."""
        self.kept_outputs, out_features = kept, sum(map(len, kept))
        self.weight = nn.Parameter(self.weight.new_empty(out_features, self.in_features))
        self.bias = None if self.bias is None else nn.Parameter(self.bias.new_empty(out_features))

    def keep_inputs(self, kept: range, in_features: int | None = None) -> None:
        """Keep only these input features. Call it before the weights are allocated.

        `in_features` is the width that callers pass, if a hook turns that into the kept features.
        """
        self.kept_inputs, self.in_features = kept, in_features or len(kept)
        self.weight = nn.Parameter(self.weight.new_empty(len(self.weight), len(kept)))

    @property
    def has_all_inputs(self) -> bool:
        return len(self.kept_inputs) == self.stored_in_features

    def output_indices(self) -> Tensor:
        """Return each kept output feature's index in the undivided layer."""
        return torch.cat([torch.arange(kept.start, kept.stop) for kept in self.kept_outputs])

    def stored_indices(self, permutation: Tensor | None = None) -> Tensor:
        """Return each kept output feature's index in the stored matrices, counted as if those were stacked.

        A `permutation` reorders the undivided layer's outputs before this rank takes its part.
        """
        indices = self.output_indices() if permutation is None else permutation[self.output_indices()]
        return indices if self.stored_order is None else torch.tensor(self.stored_order)[indices]

    def quantize(self, scheme: Scheme) -> None:
        """Replace the dense weight by the parameters of `scheme`. Call it before the weights are allocated.

        A layer that keeps only some of its inputs gets them in the order of their groups, so it stores no order.
        """
        out_features, dtype = len(self.weight), self.weight.dtype
        del self.weight
        if scheme.is_fp4:
            self.quantized = Fp4Parameters(scheme, out_features, self.kept_inputs)
        elif scheme.is_fp8:
            self.quantized = Fp8Parameters(scheme, out_features, self.kept_inputs)
        else:
            num_orders = len(self.stored_out_features) if scheme.reordered and self.has_all_inputs else 0
            self.quantized = IntParameters(scheme, out_features, self.kept_inputs, num_orders, dtype)
        if scheme.divided:
            self.act_scales = nn.Parameter(torch.empty(out_features, dtype=dtype, device="meta"), requires_grad=False)

    def put_order(self, matrix: int | slice, order: Tensor) -> None:
        """Store the act-order of the stored `matrix`: for each of its columns, the input feature that it multiplies."""
        if self.input_indices is not None:
            self.input_indices.copy_(order[self.kept_inputs.start : self.kept_inputs.stop])
        elif isinstance(self.quantized, IntParameters) and self.quantized.orders is not None:
            self.quantized.orders[matrix] = order

    @functools.cached_property
    def pieces(self) -> list[Weight]:
        """The weight as the kernels take it: in one piece, unless its stored matrices have different act-orders.

        The first use must come after loading, and before a graph is captured.
        """
        if self.quantized is None:
            return [self.weight]
        if not isinstance(self.quantized, IntParameters) or self.quantized.orders is None:
            return [self.quantized.matrix]
        whole, orders = self.quantized.matrix, self.quantized.orders
        if (orders == torch.arange(self.in_features, device=orders.device)).all():
            return [whole]
        return self._ordered(whole, orders)

    def _ordered(self, whole: IntWeight, orders: Tensor) -> list[Weight]:
        """Cut the weight into pieces that have one act-order each. `orders` has a row for each stored matrix."""
        if (orders == orders[0]).all():
            return [whole._replace(order=orders[0])]
        owners = [matrix for matrix, size in enumerate(self.stored_out_features) for _ in range(size)]
        pieces, stop = [], 0
        for matrix, run in itertools.groupby(owners[index] for index in self.stored_indices().tolist()):
            start, stop = stop, stop + len(list(run))
            pieces.append(slice_out_features(whole._replace(order=orders[matrix]), start, stop))
        return pieces

    def dequantize(self, dtype: torch.dtype) -> None:
        """Replace a quantized weight by a dense one of `dtype`."""
        if self.quantized is None:
            return
        width, sizes = len(self.kept_inputs), [num_out_features(piece) for piece in self.pieces]
        dense = next(self.quantized.parameters()).new_empty(sum(sizes), width, dtype=dtype)
        for piece, part in zip(self.pieces, dense.split(sizes), strict=True):
            # Unpacking takes several times its result's memory. A stack whose experts have act-orders cannot be cut.
            is_ordered = isinstance(piece, IntWeight) and piece.order is not None
            for run in [slice(0, len(part))] if is_ordered else output_chunks(len(part), width):
                part[run] = dequantize(slice_out_features(piece, run.start, run.stop), width, dtype)
        self.weight, self.quantized = nn.Parameter(dense, requires_grad=False), None
        del self.pieces

    def pack_for_cpu(self) -> None:
        """Replace the dense weight by the CPU's faster layout, if there is one."""
        self._packed = pack(self.weight.data, self.bias)
        if self._packed:
            del self.weight

    def forward(self, x: Tensor) -> Tensor:
        lora, activation = self.lora, self.activation
        if self._packed:
            out = self._packed(x)
        else:
            pieces = self.pieces
            if len(pieces) > 1:
                out = self._multiply_pieces(x, pieces)
            elif self.gated and activation == "silu" and not lora:  # the GEMM applies this gate itself
                return self.ops.linear(x, pieces[0], self.bias, True)
            else:
                out = self.ops.linear(x, pieces[0], self.bias, False)
        if lora:
            out = self.ops.add_lora(x, out, lora.weights, lora.plans[x.shape[0]], activation if self.gated else None)
        if activation and not (lora and self.gated):
            out = self.ops.activate(out, activation, self.gated)
        return out if self.act_scales is None else out.div_(self.act_scales)

    def _multiply_pieces(self, x: Tensor, pieces: list[Weight]) -> Tensor:
        sizes = [num_out_features(piece) for piece in pieces]
        biases = [None] * len(pieces) if self.bias is None else self.bias.split_with_sizes(sizes)
        outs = [self.ops.linear(x, piece, bias, False) for piece, bias in zip(pieces, biases, strict=True)]
        return torch.cat(outs, 1)


class ReplicatedLinear(Linear):
    """A linear layer of which every rank holds all, and computes all."""


class ParallelLMHead(Linear):
    """The head. Each rank scores a part of the vocabulary, and the parts are all-gathered."""


class _Options(TypedDict, total=False):
    """The keyword arguments of `Linear`."""

    bias: bool
    activation: Activation | None
    gated: bool
    transposed: bool
    stored_order: list[int] | None
    usually_dense: bool


class ColumnParallelLinear(Linear):
    """A linear layer whose output features are divided among the ranks.

    The outputs are the axes of `out_features` end to end: a sequence for one stored matrix, or a mapping from the name
    of each stored matrix to its axis or axes.
    """

    def __init__(
        self, in_features: int, out_features: Sequence[Axis] | StoredAxes, ops: Ops, **options: Unpack[_Options]
    ) -> None:
        if isinstance(out_features, Mapping):
            matrices = {name: [axes] if isinstance(axes, Axis) else axes for name, axes in out_features.items()}
            sizes = {name: sum(axis.size for axis in axes) for name, axes in matrices.items()}
            super().__init__(in_features, sizes, ops, **options)
            self.out_axes = [axis for axes in matrices.values() for axis in axes]
        else:
            super().__init__(in_features, sum(axis.size for axis in out_features), ops, **options)
            self.out_axes = list(out_features)
        self._part_sizes = [axis.size for axis in self.out_axes]

    def keep_outputs(self, kept: list[range]) -> None:
        """Keep one range of output features for each axis. Call it before the weights are allocated."""
        super().keep_outputs(kept)
        self._part_sizes = [len(part) for part in kept]

    def parts(self, x: Tensor) -> Sequence[Tensor]:
        """Apply the layer, and return this rank's outputs as one view for each axis, such as q, k and v."""
        out: Tensor = self(x)
        return out.split_with_sizes(self._part_sizes, 1)


class RowParallelLinear(Linear):
    """A linear layer whose input features are divided among the ranks. Their partial results are all-reduced."""

    def __init__(
        self,
        in_features: Heads | Intermediate,
        out_features: int | Mapping[str, int],
        ops: Ops,
        *,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        super().__init__(in_features.size, out_features, ops, bias=bias, transposed=transposed)
        self.in_axis = in_features
