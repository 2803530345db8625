"""Turns a panel of codes into weights, in registers. A tile of codes is [BLOCK_N, words].

No supported GPU multiplies 4-bit numbers with 16-bit ones, and conversions are slow. So codes are moved into the bits
of floats, two at a time, which for 4 bits takes about two instructions a weight, the scaling included.
"""

import triton
import triton.language as tl

from relight.ops import weights
from relight.ops.kernels.gemm.segments import PANEL

FP4_FIELDS = tl.constexpr(weights.FP4_FIELDS)


@triton.jit
def unpack_int(words: tl.tensor, COMPUTE_DTYPE: tl.constexpr) -> tl.tensor:
    """Return the INT4 or INT8 codes of int16 words in the order of their columns, with `_magic_bias` added."""
    if words.shape[1] == PANEL // 4:
        evens = tl.join(_unpack_biased(words, 0, 4, COMPUTE_DTYPE), _unpack_biased(words, 8, 4, COMPUTE_DTYPE))
        odds = tl.join(_unpack_biased(words, 4, 4, COMPUTE_DTYPE), _unpack_biased(words, 12, 4, COMPUTE_DTYPE))
        biased = tl.join(evens, odds).permute(0, 2, 3, 1)
    else:
        biased = tl.join(_unpack_biased(words, 0, 8, COMPUTE_DTYPE), _unpack_biased(words, 8, 8, COMPUTE_DTYPE))
        biased = biased.permute(0, 2, 1)
    return biased


@triton.jit
def scale_int(biased: tl.tensor, pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Turn the result of `unpack_int` into weights. `pairs` has a scale and a zero point for equal parts of a panel."""
    COMPUTE_DTYPE: tl.constexpr = biased.dtype
    pairs = pairs[:, :, None]
    HALF_PAIR: tl.constexpr = tl.int32 if tl.float32 == DTYPE else tl.int16
    scales = pairs.to(HALF_PAIR).to(DTYPE, bitcast=True).to(COMPUTE_DTYPE)
    zeros = (pairs >> HALF_PAIR.primitive_bitwidth).to(HALF_PAIR).to(DTYPE, bitcast=True).to(COMPUTE_DTYPE)
    biased = biased.reshape(pairs.shape[0], pairs.shape[1], PANEL // pairs.shape[1])
    return (biased - (zeros + _magic_bias(COMPUTE_DTYPE))) * scales


@triton.jit
def _unpack_biased(words: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Extract one code from each word, and return it as a float with `_magic_bias(DTYPE)` added.

    The code goes into the low bits of a float whose last place is worth 1, which is far quicker than a conversion.
    """
    if tl.float32 == DTYPE:
        biased = (words.to(tl.int32) >> SHIFT & (1 << BITS) - 1 | 0x4B000000).to(DTYPE, bitcast=True)
    else:  # two words at a time
        MASKS: tl.constexpr = ((1 << BITS) - 1) * 0x10001
        BIASES: tl.constexpr = 0x64006400 if tl.float16 == DTYPE else 0x43004300
        ASM: tl.constexpr = f"shr.u32 $0, $1, {SHIFT}; lop3.b32 $0, $0, {MASKS}, {BIASES}, 0xEA;"
        biased = tl.inline_asm_elementwise(ASM, "=r,r", [words], tl.int16, True, 2).to(DTYPE, bitcast=True)
    return biased


@triton.constexpr_function
def _magic_bias(dtype: tl.dtype) -> float:
    """Return the power of two at which the last place of `dtype` is worth 1."""
    return float(2**dtype.fp_mantissa_width)


@triton.jit
def unpack_fp4(words: tl.tensor, COMPUTE_DTYPE: tl.constexpr) -> tl.tensor:
    """Return the FP4 values of int16 words in the order of their columns, times a tiny power of two.

    That is what a code stands for in the lowest bits of a float's exponent and the highest of its mantissa. It holds
    for 0.5 too, which is subnormal in both.
    """
    evens = tl.join(_fp4_field(words, 0, COMPUTE_DTYPE), _fp4_field(words, 2, COMPUTE_DTYPE))
    odds = tl.join(_fp4_field(words, 1, COMPUTE_DTYPE), _fp4_field(words, 3, COMPUTE_DTYPE))
    return tl.join(evens, odds).permute(0, 2, 3, 1)


@triton.jit
def scale_fp4(tiny: tl.tensor, words: tl.tensor) -> tl.tensor:
    """Multiply the result of `unpack_fp4` by the scales of its groups, of which `words` have four each.

    The scales' exponents make up for the tiny power of two, and the products are exact.
    """
    NUM_GROUPS: tl.constexpr = 4 * words.shape[1]
    evens = tl.join(fp4_scale(words, 0, tiny.dtype), fp4_scale(words, 2, tiny.dtype))
    odds = tl.join(fp4_scale(words, 1, tiny.dtype), fp4_scale(words, 3, tiny.dtype))
    scales = tl.join(evens, odds).reshape(words.shape[0], NUM_GROUPS, 1)
    return tiny.reshape(words.shape[0], NUM_GROUPS, PANEL // NUM_GROUPS) * scales


@triton.jit
def _fp4_field(words: tl.tensor, FIELD: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Move one code of each word into the bits of a float."""
    if tl.float32 == DTYPE:
        wide = words.to(tl.int32)
        bits = wide >> FP4_FIELDS[FIELD][0] << 31 | (wide >> FP4_FIELDS[FIELD][1] & 7) << 22
    else:  # two words at a time
        ASM: tl.constexpr = fp4_field_ptx(FIELD, DTYPE)
        bits = tl.inline_asm_elementwise(ASM, "=r,r", [words], tl.int16, True, 2)
    return bits.to(DTYPE, bitcast=True)


@triton.constexpr_function
def fp4_field_ptx(field: int, dtype: tl.dtype) -> str:
    """Return the PTX of `_fp4_field` for a 16-bit `dtype`. It reads two words from $1, and writes two floats to $0."""
    sign_bit, low_bit = weights.FP4_FIELDS[field]
    target = dtype.fp_mantissa_width - 1
    left, mask = target - low_bit, (7 << target) * 0x10001
    shift = f"shl.b32 m, $1, {left};" if left >= 0 else f"shr.u32 m, $1, {-left};"
    if sign_bit + left == 15:
        return f"{{.reg .b32 m; {shift} and.b32 $0, m, {mask | 0x80008000};}}"
    signs = f"shl.b32 s, $1, {15 - sign_bit}; and.b32 s, s, 0x80008000;"
    return f"{{.reg .b32 m, s; {shift} {signs} lop3.b32 $0, m, {mask}, s, 0xEA;}}"


@triton.jit
def fp4_scale(words: tl.tensor, BYTE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Move one byte of each word into the bits of a float. Any bits of its exponent beyond five are set."""
    TARGET: tl.constexpr = DTYPE.fp_mantissa_width - 3
    LEFT: tl.constexpr = TARGET - 8 * BYTE
    HIGH_EXPONENT: tl.constexpr = (1 << DTYPE.primitive_bitwidth - 1) - (0x100 << TARGET)
    moved = words << LEFT if LEFT >= 0 else words >> -LEFT
    bits = moved & 0xFF << TARGET | HIGH_EXPONENT
    return bits.to(tl.int32 if tl.float32 == DTYPE else tl.int16).to(DTYPE, bitcast=True)
