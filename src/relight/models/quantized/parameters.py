"""The parameters that hold a quantized layer's matrix, in the forms of `ops.weights`."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from relight.core.quantization import Scheme
from relight.ops.weights import FP8, PANEL, Fp4Weight, Fp8Weight, IntWeight, pack_codes, pack_fp4, quantize_rows

Indices = slice | Tensor  # some of a matrix's output features
WEIGHTS_AT_A_TIME = 2**25  # bounds the temporary float32 copies


class IntParameters(nn.Module):
    """A matrix of 4- or 8-bit integers, with `num_orders` act-orders: one for each stored matrix, or none."""

    def __init__(
        self, scheme: Scheme, out_features: int, kept_inputs: range, num_orders: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.scheme = scheme
        self.group = _group_size(scheme, kept_inputs)
        in_features = len(kept_inputs)
        self.codes = _blank(torch.int16, -(-in_features // PANEL), out_features, PANEL * scheme.bits // 16)
        self.scale_zeros = _blank(dtype, -(-in_features // self.group), out_features, 2)
        self.orders = _blank(torch.int32, num_orders, in_features) if num_orders else None

    @property
    def matrix(self) -> IntWeight:
        """The matrix as the kernels take it, but without an act-order, which the layer chooses."""
        return IntWeight(self.codes, self.scale_zeros, self.group)

    def put(self, places: Indices, codes: Tensor, scales: Tensor, zeros: Tensor) -> None:
        """Store the output features at `places`.

        `codes` is [out_features, in_features], uint8, with each group's inputs together. `scales` and `zeros` are
        [groups, out_features].
        """
        self.codes[:, places] = pack_codes(codes, self.scheme.bits)
        self.scale_zeros[:, places] = torch.stack(
            [scales.to(self.scale_zeros.dtype), zeros.to(self.scale_zeros.dtype)], 2
        )


class Fp8Parameters(nn.Module):
    """A matrix of 8-bit floats, with a scale for each group of each output feature."""

    def __init__(self, scheme: Scheme, out_features: int, kept_inputs: range) -> None:
        super().__init__()
        self.scheme = scheme
        self.group = _group_size(scheme, kept_inputs)
        in_features = len(kept_inputs)
        self.values = _blank(FP8, out_features, in_features)
        self.scales = _blank(torch.float32, -(-in_features // self.group), out_features)

    @property
    def matrix(self) -> Fp8Weight:
        return Fp8Weight(self.values, self.scales, self.group, self.scheme.activations)

    def put(self, places: Indices, values: Tensor, scales: Tensor) -> None:
        """Store the output features at `places`.

        `values` is [out_features, in_features], and `scales` is [groups, out_features].
        """
        self.values.view(torch.uint8)[places] = values.view(torch.uint8)  # not every device indexes 8-bit floats
        self.scales[:, places] = scales


class Fp4Parameters(nn.Module):
    """A matrix of 4-bit floats. Input features that start inside a stored group get smaller groups."""

    def __init__(self, scheme: Scheme, out_features: int, kept_inputs: range) -> None:
        super().__init__()
        assert scheme.group
        self.scheme = scheme
        self.group = math.gcd(scheme.group, kept_inputs.start)
        in_features = len(kept_inputs)
        self.codes = _blank(torch.int16, -(-in_features // PANEL), out_features, PANEL // 4)
        self.scales = _blank(torch.uint8, -(-in_features // (4 * self.group)), out_features, 4)
        self.channel_scales = _blank(torch.float32, out_features)

    @property
    def matrix(self) -> Fp4Weight:
        return Fp4Weight(self.codes, self.scales, self.channel_scales, self.group)

    def put(self, places: Indices, codes: Tensor, scales: Tensor, global_scale: Tensor | float) -> None:
        """Store the output features at `places`, from the arguments of `pack_fp4`."""
        packed = pack_fp4(codes, scales, self.group, global_scale)
        self.codes[:, places], self.scales[:, places] = packed.codes, packed.scales
        self.channel_scales[places] = packed.channel_scales


Quantized = IntParameters | Fp8Parameters | Fp4Parameters


def quantize_per_channel(dense: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Quantize a matrix to FP8 on `device`. Return its values, and its scales as [1, out_features]."""
    values = torch.empty(dense.shape, dtype=FP8, device=device)
    scales = torch.empty(1, len(dense), device=device)
    for chunk in output_chunks(*dense.shape):
        values[chunk], scales[0, chunk] = quantize_rows(dense[chunk].to(device))
    return values, scales


def _group_size(scheme: Scheme, kept_inputs: range) -> int:
    """Return how many of the kept input features share a scale.

    Features that start inside a stored group get smaller groups, which repeat its scale.
    """
    if not scheme.group or kept_inputs[0] // scheme.group == kept_inputs[-1] // scheme.group:
        return len(kept_inputs)
    return math.gcd(scheme.group, kept_inputs.start)


def _blank(dtype: torch.dtype, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


def count_indices(indices: Indices) -> int:
    return len(indices) if isinstance(indices, Tensor) else int(indices.stop - indices.start)


def slice_indices(indices: Indices, chunk: slice) -> Indices:
    """Return a chunk of `indices`, which stays a slice if they are one."""
    if isinstance(indices, Tensor):
        return indices[chunk]
    return slice(indices.start + chunk.start, indices.start + chunk.stop)


def output_chunks(out_features: int, in_features: int) -> Iterator[slice]:
    """Cut a matrix's output features into chunks of about `WEIGHTS_AT_A_TIME` weights."""
    step = max(WEIGHTS_AT_A_TIME // in_features, 1)
    return (slice(start, min(start + step, out_features)) for start in range(0, out_features, step))
