"""GEMMs on the CPU, with each weight laid out once. Otherwise every GEMM of a few rows lays it out anew."""

import math
import platform
from collections.abc import Callable

import torch
from torch import Tensor

PackedGemm = Callable[[Tensor], Tensor]

HALF_RANGE = 15  # a weight is scaled to just under 2 to this power, near the top of float16's range
HALF_UNDERFLOW = 2.0**-25  # the most that float16 then takes from a tiny entry: 2^-39 of the largest
MAX_ENTRIES = 2**30  # FBGEMM takes its sizes as 32-bit integers
CHECKED_ROWS = 1024  # rows are checked this many at a time, so that the weight needs no second copy


def can_pack(dtype: torch.dtype) -> bool:
    """Say whether packing pays, which it does for float32 on x86."""
    return dtype == torch.float32 and platform.machine() in ("x86_64", "AMD64")


def pack(weight: Tensor, bias: Tensor | None) -> PackedGemm | None:
    """Return a faster `F.linear` that needs `weight` no more, if there is one."""
    return (_in_16_bits(weight, bias) or _in_32_bits(weight, bias)) if can_pack(weight.dtype) else None


def _in_16_bits(weight: Tensor, bias: Tensor | None) -> PackedGemm | None:
    """Pack a weight that 16 bits hold exactly, as most checkpoints' do, or return None.

    A step then reads half the bytes, and still computes in float32.
    """
    if "fbgemm" not in torch.backends.quantized.supported_engines or weight.numel() > MAX_ENTRIES:
        return None
    # Scaling by a power of two is exact, and brings bfloat16's wider range into float16's.
    _, exponent = math.frexp(max(abs(float(extreme)) for extreme in weight.aminmax()))
    scale = torch.tensor(2.0 ** (exponent - HALF_RANGE))
    scaled_parts = (part / scale for part in weight.split(CHECKED_ROWS))
    if not all(part.sub_(part.half()).abs_().max() <= HALF_UNDERFLOW for part in scaled_parts):
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(weight / scale, None if bias is None else bias / scale)
    return lambda x: torch.ops.quantized.linear_dynamic_fp16(x, packed).mul_(scale)


def _in_32_bits(weight: Tensor, bias: Tensor | None) -> PackedGemm | None:
    if not torch.backends.mkldnn.is_available():
        return None
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
