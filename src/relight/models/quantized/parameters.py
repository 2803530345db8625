"""The parameters that hold a quantized layer's matrix, in the forms of `ops.matrices`."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from relight.core.quantization import Scheme
from relight.ops.weights import FP8, PANEL, Fp8Weight, IntWeight, pack_codes, quantize_rows

Places = slice | Tensor  # some of a matrix's lines
WEIGHTS_AT_A_TIME = 2**25  # bounds the temporary float32 copies


class IntParameters(nn.Module):
    def __init__(self, scheme: Scheme, lines: int, columns: range, orders: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.scheme, self.group, depth = scheme, _group(scheme, columns), len(columns)
        self.codes = _blank(torch.int16, -(-depth // PANEL), lines, PANEL * scheme.bits // 16)
        self.steps = _blank(dtype, -(-depth // self.group), lines, 2)
        self.orders = _blank(torch.int32, orders, depth) if orders else None

    @property
    def matrix(self) -> IntWeight:
        """Without an order: that is the layer's to choose."""
        return IntWeight(self.codes, self.steps, self.group)

    def put(self, places: Places, codes: Tensor, scales: Tensor, zeros: Tensor) -> None:
        """`codes` is [lines, depth], uint8, with each group's columns together. The others are [groups, lines]."""
        self.codes[:, places] = pack_codes(codes, self.scheme.bits)
        self.steps[:, places] = torch.stack([scales.to(self.steps.dtype), zeros.to(self.steps.dtype)], 2)


class Fp8Parameters(nn.Module):
    def __init__(self, scheme: Scheme, lines: int, columns: range) -> None:
        super().__init__()
        self.scheme, self.group, depth = scheme, _group(scheme, columns), len(columns)
        self.values = _blank(FP8, lines, depth)
        self.scales = _blank(torch.float32, -(-depth // self.group), lines)

    @property
    def matrix(self) -> Fp8Weight:
        return Fp8Weight(self.values, self.scales, self.group, self.scheme.activations)

    def put(self, places: Places, values: Tensor, scales: Tensor) -> None:
        """[lines, depth] and [groups, lines]."""
        self.values.view(torch.uint8)[places] = values.view(torch.uint8)  # not every device indexes 8-bit floats
        self.scales[:, places] = scales


Quantized = IntParameters | Fp8Parameters


def quantize_lines(dense: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """A matrix as 8-bit floats on `device`, with a scale for each line: [lines, depth] and [1, lines]."""
    values = torch.empty(dense.shape, dtype=FP8, device=device)
    scales = torch.empty(1, len(dense), device=device)
    for lines in runs(*dense.shape):
        values[lines], scales[0, lines] = quantize_rows(dense[lines].to(device))
    return values, scales


def _group(scheme: Scheme, columns: range) -> int:
    """Columns that start inside a stored group get smaller groups, which repeat its scale."""
    if not scheme.group or columns[0] // scheme.group == columns[-1] // scheme.group:
        return len(columns)
    return math.gcd(scheme.group, columns.start)


def _blank(dtype: torch.dtype, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


def runs(lines: int, depth: int) -> Iterator[slice]:
    step = max(WEIGHTS_AT_A_TIME // depth, 1)
    return (slice(start, min(start + step, lines)) for start in range(0, lines, step))
