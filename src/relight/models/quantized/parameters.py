"""The parameters that hold a quantized layer's matrix, in the forms of `ops.matrices`."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from relight.core.quantization import Scheme
from relight.ops.matrices import FP8, FP8_MAX, PANEL, Floats, Integers, pack_codes, quantize_rows, to_fp8

Places = slice | Tensor  # where a stored matrix's lines go among the layer's
WEIGHTS_AT_A_TIME = 2**25  # bounds the temporary float32 copies


class IntegerWeights(nn.Module):
    def __init__(self, scheme: Scheme, lines: int, depth: int, parts: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.scheme, self.depth, self.group = scheme, depth, min(scheme.group or depth, depth)
        self.codes = _blank(torch.int16, -(-depth // PANEL), lines, PANEL * scheme.bits // 16)
        self.steps = _blank(dtype, -(-depth // self.group), lines, 2)
        self.orders = _blank(torch.int32, parts, depth) if scheme.reordered else None

    @property
    def matrix(self) -> Integers:
        """Without an order: that is the layer's to choose."""
        return Integers(self.codes, self.steps, self.group)

    def put(self, places: Places, codes: Tensor, scales: Tensor, zeros: Tensor) -> None:
        """`codes` is [lines, depth], uint8, with each group's columns together. The others are [groups, lines]."""
        self.codes[:, places] = pack_codes(codes, self.scheme.bits)
        self.steps[:, places] = torch.stack([scales.to(self.steps.dtype), zeros.to(self.steps.dtype)], 2)

    def randomize(self, std: float, generator: torch.Generator) -> None:
        middle = 2 ** (self.scheme.bits - 1)
        spread = middle / 3
        for lines in _runs(self.codes.shape[1], self.depth):
            codes = self.codes.new_empty(lines.stop - lines.start, self.depth, dtype=torch.float32)
            codes.normal_(middle + 0.5, spread, generator=generator).clamp_(1, 2 * middle - 1)  # truncated below
            self.codes[:, lines] = pack_codes(codes.byte(), self.scheme.bits)
        self.steps[..., 0], self.steps[..., 1] = std / spread, middle
        if self.orders is not None:
            self.orders[:] = torch.randperm(self.depth, generator=generator, device=self.orders.device)


class FloatWeights(nn.Module):
    def __init__(self, scheme: Scheme, lines: int, depth: int) -> None:
        super().__init__()
        self.scheme, self.depth, self.group = scheme, depth, min(scheme.group or depth, depth)
        self.values = _blank(FP8, lines, depth)
        self.scales = _blank(torch.float32, -(-depth // self.group), lines)

    @property
    def matrix(self) -> Floats:
        return Floats(self.values, self.scales, self.group, self.scheme.activations)

    def put(self, places: Places, values: Tensor, scales: Tensor) -> None:
        """[lines, depth] and [groups, lines]."""
        self.values.view(torch.uint8)[places] = values.view(torch.uint8)  # not every device indexes 8-bit floats
        self.scales[:, places] = scales

    def randomize(self, std: float, generator: torch.Generator) -> None:
        spread = FP8_MAX / 4
        for lines in _runs(*self.values.shape):
            wide = torch.empty_like(self.values[lines], dtype=torch.float32)
            self.values[lines] = to_fp8(wide.normal_(std=spread, generator=generator))
        self.scales.fill_(std / spread)


Quantized = IntegerWeights | FloatWeights


def quantize_lines(dense: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """A matrix as 8-bit floats on `device`, with a scale for each line: [lines, depth] and [1, lines]."""
    values = torch.empty(dense.shape, dtype=FP8, device=device)
    scales = torch.empty(1, len(dense), device=device)
    for lines in _runs(*dense.shape):
        values[lines], scales[0, lines] = quantize_rows(dense[lines].to(device))
    return values, scales


def _blank(dtype: torch.dtype, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


def _runs(lines: int, depth: int) -> Iterator[slice]:
    step = max(WEIGHTS_AT_A_TIME // depth, 1)
    return (slice(start, min(start + step, lines)) for start in range(0, lines, step))
