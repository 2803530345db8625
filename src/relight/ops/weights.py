"""The forms that a matrix of weights takes on the device. Every checkpoint format is loaded into one of them.

A matrix has `lines`, one for each output, of `depth` weights each. Each run of `group` weights along a line shares a
scale; the last run may be short. A slice of the lines is a matrix too.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
PANEL = 128  # weights of each line that lie together, so that a kernel's tile of codes is one run of memory


class IntWeight(NamedTuple):
    """Codes of 4 or 8 bits. A weight is (code - zero) * scale, rounded to the type of the inputs."""

    codes: Tensor  # [panels, lines, 8 * bits], int16, from `pack_codes`
    steps: Tensor  # [groups, lines, 2]: the scale and the zero
    group: int
    order: Tensor | None = None  # [depth], or [experts, depth], int32: the input that each column multiplies

    @property
    def bits(self) -> int:
        return self.codes.shape[2] * 16 // PANEL


class Fp8Weight(NamedTuple):
    """A weight is an 8-bit float times its scale."""

    values: Tensor  # [lines, depth]
    scales: Tensor  # [groups, lines], float32; where there are several groups, `group` is a multiple of 32
    group: int
    activations: bool = False  # whether the inputs are rounded to 8 bits too, with a scale for each token


Weight = Tensor | IntWeight | Fp8Weight


def num_out_features(matrix: Weight) -> int:
    return len(matrix) if isinstance(matrix, Tensor) else matrix[1].shape[1]


def slice_out_features(matrix: Weight, start: int, stop: int) -> Weight:
    if isinstance(matrix, IntWeight):
        return matrix._replace(codes=matrix.codes[:, start:stop], steps=matrix.steps[:, start:stop])
    if isinstance(matrix, Fp8Weight):
        return matrix._replace(values=matrix.values[start:stop], scales=matrix.scales[:, start:stop])
    return matrix[start:stop]


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """From [lines, depth], uint8. A panel's first columns take the lowest bits of its words, and so on upwards."""
    fields = F.pad(codes, (0, -codes.shape[1] % PANEL)).view(len(codes), -1, 16 // bits, PANEL * bits // 16)
    words = fields[:, :, 0].short()
    for field in range(1, 16 // bits):
        words |= fields[:, :, field].short() << field * bits
    return words.transpose(0, 1).contiguous()


def dequantize(matrix: Weight, depth: int, dtype: torch.dtype) -> Tensor:
    """[lines, depth], with the columns in the order of the inputs."""
    if isinstance(matrix, Tensor):
        return matrix.to(dtype)
    groups = torch.arange(depth, device=matrix[0].device) // matrix.group
    if isinstance(matrix, Fp8Weight):
        return (matrix.values.float() * matrix.scales[groups].T).to(dtype)
    fields = [matrix.codes >> shift & 2**matrix.bits - 1 for shift in range(0, 16, matrix.bits)]
    codes = torch.cat(fields, 2).transpose(0, 1).flatten(1)[:, :depth]
    scales, zeros = matrix.steps.float()[groups].permute(2, 1, 0)
    weight: Tensor = ((codes - zeros) * scales).to(dtype)
    if matrix.order is None:
        return weight
    places = matrix.order.view(-1, 1, depth).argsort(-1)
    return weight.view(len(places), -1, depth).take_along_dim(places, 2).flatten(0, 1)


def to_fp8(x: Tensor) -> Tensor:
    """What is too large becomes the largest value. torch would make it NaN."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """8-bit floats, and for each row the float32 scale that brings them back."""
    wide = x.float()
    scales = wide.abs().amax(-1).clamp(min=1e-30) / FP8_MAX
    return to_fp8(wide / scales[:, None]), scales
