"""The forms that a weight matrix takes on the device. Every checkpoint format is loaded into one of them.

A weight is [out_features, in_features]. Within an output feature, each `group` consecutive input features share a
scale, and the last group may be short. A slice of the output features is a valid weight too.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
PANEL = 128  # input features that are packed together, so that a kernel's tile of codes is contiguous in memory


class IntWeight(NamedTuple):
    """A weight quantized to INT4 or INT8. An element is (code - zero point) * scale, rounded to the inputs' dtype."""

    codes: Tensor  # [panels, out_features, 8 * bits], int16, from `pack_codes`
    scale_zeros: Tensor  # [groups, out_features, 2]: the scale and the zero point
    group: int  # the group size
    # For act-order, the input feature that each column multiplies: [in_features] or [experts, in_features], int32.
    order: Tensor | None = None

    @property
    def bits(self) -> int:
        return self.codes.shape[2] * 16 // PANEL


class Fp8Weight(NamedTuple):
    """A weight quantized to FP8. An element is its FP8 value times the scale of its group."""

    values: Tensor  # [out_features, in_features]
    scales: Tensor  # [groups, out_features], float32
    group: int  # the group size, which is a multiple of 32 if there are several groups
    activations: bool = False  # whether the inputs are quantized to FP8 too (W8A8), with a scale for each token


Weight = Tensor | IntWeight | Fp8Weight


def num_out_features(weight: Weight) -> int:
    if isinstance(weight, Tensor):
        return len(weight)
    scales = weight.scale_zeros if isinstance(weight, IntWeight) else weight.scales
    return scales.shape[1]


def slice_out_features(weight: Weight, start: int, stop: int) -> Weight:
    """Return a view of the output features from `start` up to `stop`."""
    if isinstance(weight, IntWeight):
        return weight._replace(codes=weight.codes[:, start:stop], scale_zeros=weight.scale_zeros[:, start:stop])
    if isinstance(weight, Fp8Weight):
        return weight._replace(values=weight.values[start:stop], scales=weight.scales[:, start:stop])
    return weight[start:stop]


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Pack uint8 codes of shape [out_features, in_features] into the int16 words of `IntWeight.codes`.

    A panel's first columns take the lowest bits of its words, and later columns take higher bits.
    """
    codes_per_word = 16 // bits
    padded = F.pad(codes, (0, -codes.shape[1] % PANEL))
    fields = padded.view(len(codes), -1, codes_per_word, PANEL // codes_per_word)
    words = fields[:, :, 0].short()
    for field in range(1, codes_per_word):
        words |= fields[:, :, field].short() << (field * bits)
    return words.transpose(0, 1).contiguous()


def dequantize(weight: Weight, in_features: int, dtype: torch.dtype) -> Tensor:
    """Return the weight as a dense [out_features, in_features], with its columns in the order of the inputs."""
    if isinstance(weight, Tensor):
        return weight.to(dtype)
    group_ids = torch.arange(in_features, device=weight[0].device) // weight.group
    if isinstance(weight, Fp8Weight):
        return (weight.values.float() * weight.scales[group_ids].T).to(dtype)
    code_mask = 2**weight.bits - 1
    fields = [(weight.codes >> shift) & code_mask for shift in range(0, 16, weight.bits)]
    codes = torch.cat(fields, 2).transpose(0, 1).flatten(1)[:, :in_features]
    scales, zeros = weight.scale_zeros.float()[group_ids].permute(2, 1, 0)
    dense: Tensor = ((codes - zeros) * scales).to(dtype)
    if weight.order is None:
        return dense
    inverse_order = weight.order.view(-1, 1, in_features).argsort(-1)
    return dense.view(len(inverse_order), -1, in_features).take_along_dim(inverse_order, 2).flatten(0, 1)


def to_fp8(x: Tensor) -> Tensor:
    """Cast `x` to FP8 with saturation. torch's own cast turns a value that is too large into NaN."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize each row of `x` to FP8, and return the values with a float32 scale for each row."""
    x = x.float()
    scales = x.abs().amax(-1).clamp(min=1e-30) / FP8_MAX
    return to_fp8(x / scales[:, None]), scales
