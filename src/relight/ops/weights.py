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
FP4_VALUES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0  # E2M1, by a code's three low bits; the fourth bit is the sign
# Where each of the four FP4 codes in 16 bits has its sign, and the lowest of its three other bits. The first two codes
# are spaced as a bfloat16 is, so that one shift and one mask unpack them.
FP4_FIELDS = (15, 6), (9, 0), (10, 3), (14, 11)
FP4_SCALE_UNIT = 2.0**-14  # a byte of `Fp4Weight.scales` is a float16's bits 14 to 7, and counts in this unit
# Up to this many rows, a GEMM with 16-bit inputs unpacks a quantized weight in registers, and makes no dense copy.
MAX_PACKED_M = 512
RANK_STEP = 16  # an adapter's rank is padded with zeros to a multiple of this
MIN_FP4_SCALE = 2.0**-23  # from here up, float16 holds every product of a code and a scale exactly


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


class LoRAWeights(NamedTuple):
    """The adapters of a layer that fuses some stored matrices. What lies past a matrix's rank may hold anything."""

    a: Tensor  # [slots, max rank, matrices, in_features]
    b: Tensor  # [slots, max rank, out_features], with the adapter's scale applied
    ranks: Tensor  # [slots, matrices], int32: 0 where an adapter leaves a matrix alone
    owners: Tensor  # [out_features], int32: the matrix of each output feature


class Fp8Weight(NamedTuple):
    """A weight quantized to FP8. An element is its FP8 value times the scale of its group."""

    values: Tensor  # [out_features, in_features]
    scales: Tensor  # [groups, out_features], float32
    group: int  # the group size, which is a multiple of 32 if there are several groups
    activations: bool = False  # whether the inputs are quantized to FP8 too (W8A8), with a scale for each token


class Fp4Weight(NamedTuple):
    """A weight in NVFP4 or MXFP4. An element is its FP4 value times the scales of its group and of its output feature.

    The first product is exact in 16 bits. The kernels apply the second scale to the sums.
    """

    codes: Tensor  # [panels, out_features, 32], int16, from `pack_fp4`
    scales: Tensor  # [groups / 4, out_features, 4], uint8: unsigned floats, with 5 bits of exponent and 3 of mantissa
    channel_scales: Tensor  # [out_features], float32
    group: int  # the group size, a power of two up to 32

    @property
    def bits(self) -> int:
        return 4


PackedWeight = IntWeight | Fp4Weight  # those whose codes are packed in panels
Weight = Tensor | PackedWeight | Fp8Weight


def num_out_features(weight: Weight) -> int:
    if isinstance(weight, Tensor):
        return weight.shape[0]  # `len` of a tensor is several times slower
    scales = weight.scale_zeros if isinstance(weight, IntWeight) else weight.scales
    return scales.shape[1]


def slice_out_features(weight: Weight, start: int, stop: int) -> Weight:
    """Return a view of the output features from `start` up to `stop`."""
    if isinstance(weight, IntWeight):
        return weight._replace(codes=weight.codes[:, start:stop], scale_zeros=weight.scale_zeros[:, start:stop])
    if isinstance(weight, Fp4Weight):
        kept = slice(start, stop)
        return Fp4Weight(weight.codes[:, kept], weight.scales[:, kept], weight.channel_scales[kept], weight.group)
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


def pack_fp4(codes: Tensor, scales: Tensor, group: int, global_scale: Tensor | float = 1.0) -> Fp4Weight:
    """Make a weight of uint8 `codes`, [out_features, in_features], and float32 `scales`, [out_features, groups].

    A scale may have 3 bits of mantissa, as those of NVFP4 and MXFP4 have. Each output feature's are divided by a power
    of two that brings the largest between 2 and 4. A group that then falls below `MIN_FP4_SCALE` becomes zeros.
    """
    out_features, in_features = codes.shape
    groups = F.pad(codes, (0, -in_features % PANEL)).view(out_features, -1, group)
    scales = F.pad(scales, (0, groups.shape[1] - scales.shape[1]))
    scales = torch.where((groups & 7).amax(2) > 0, scales, 0)  # a writer may give a group of zeros any scale
    largest = scales.amax(1).clamp(min=2.0**-125)
    powers = (largest.view(torch.int32) & 0x7F800000).view(torch.float32) / 2
    scales = scales / powers[:, None]
    groups = groups * (scales >= MIN_FP4_SCALE)[:, :, None]
    scale_bytes = ((scales.clamp(min=MIN_FP4_SCALE) / FP4_SCALE_UNIT).half().view(torch.int16) >> 7).byte()
    scale_words = scale_bytes.view(out_features, -1, 4)[:, : -(-in_features // (4 * group))]
    words = _pack_fp4_codes(groups.view(out_features, -1))
    return Fp4Weight(words, scale_words.transpose(0, 1).contiguous(), powers * global_scale, group)


def _pack_fp4_codes(codes: Tensor) -> Tensor:
    """Pack whole panels of codes into `Fp4Weight.codes`. Each quarter of a panel takes one of `FP4_FIELDS`."""
    fields = codes.view(len(codes), -1, 4, PANEL // 4)
    words = torch.zeros_like(fields[:, :, 0], dtype=torch.int16)
    for field, (sign_bit, low_bit) in zip(fields.unbind(2), FP4_FIELDS, strict=True):
        words |= (field >> 3).short() << sign_bit | (field & 7).short() << low_bit
    return words.transpose(0, 1).contiguous()


def _dequantize_fp4(weight: Fp4Weight, in_features: int) -> Tensor:
    fields = [(weight.codes >> sign_bit & 1) << 3 | weight.codes >> low_bit & 7 for sign_bit, low_bit in FP4_FIELDS]
    codes = torch.cat(fields, 2).transpose(0, 1).flatten(1)[:, :in_features]
    magnitudes = weight.channel_scales.new_tensor(FP4_VALUES)
    values = torch.cat([magnitudes, -magnitudes])[codes.int()]
    scales = (weight.scales.short() << 7).view(torch.float16).float().transpose(0, 1).flatten(1) * FP4_SCALE_UNIT
    return values.mul_(scales.repeat_interleave(weight.group, 1)[:, :in_features]).mul_(weight.channel_scales[:, None])


def dequantize(weight: Weight, in_features: int, dtype: torch.dtype) -> Tensor:
    """Return the weight as a dense [out_features, in_features], with its columns in the order of the inputs."""
    if isinstance(weight, Tensor):
        return weight.to(dtype)
    if isinstance(weight, Fp4Weight):
        return _dequantize_fp4(weight, in_features).to(dtype)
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
