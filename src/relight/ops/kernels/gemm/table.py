"""The tables that choose a GEMM's kernel and tile from its shape.

`PLAIN`, `GATED` and `FP8_PER_CHANNEL` hold the best of many candidates on an H100, each timed within whole layers. The
two other tables for FP8 were timed with each GEMM alone, and the rest are tuned for one token at most. A tile of the
sizes that a table's comment allows never changes the order of a sum.
"""

import functools
import math
from typing import Literal, NamedTuple

from relight.ops.kernels.sizes import next_power_of_2
from relight.ops.weights import MAX_PACKED_M, PANEL


class Tile(NamedTuple):
    """A GEMM kernel with its block sizes and launch options."""

    # Each is a module's name, except "persistent", which is the kernel of `tma` with one program per SM.
    kernel: Literal["streamed", "tma", "persistent", "specialized", "narrow", "gemv"]
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    split_k: bool = False  # whether each segment of K gets a program of its own
    # Whether the next kernels may start with a streamed one, and not near its end. They then prefetch for longer, but
    # are crowded on the few SMs that have room. None leaves it to the kernel.
    launches_early: bool | None = None


# The weight is unquantized, INT4 or INT8, FP8 with 16-bit inputs, or FP8 with FP8 inputs and scales that are
# per-channel or block-wise.
Form = Literal["dense", "int", "w8a16", "fp8", "fp8_blockwise"]
ANY = math.inf
MAX_SCALED_K = 128  # in W8A8, the most input features that are summed before a block-wise scale is applied
# An entry is (max M, max N, tile), and a GEMM takes the first entry that covers it. A tile of None means cuBLAS.
Table = list[tuple[float, float, Tile | None]]
_SMALL_M: Table = [
    (16, 4096, Tile("streamed", 16, 32, 256, 4, 8)),
    (16, 32768, Tile("streamed", 16, 64, 128, 4, 5)),
    (16, ANY, Tile("streamed", 16, 32, 256, 4, 8)),
    (32, 2048, Tile("streamed", 16, 32, 256, 4, 8)),
    (32, 4096, Tile("streamed", 16, 64, 128, 4, 10)),
    (32, ANY, Tile("streamed", 32, 64, 128, 4, 4)),
    (64, 2048, Tile("streamed", 16, 64, 128, 4, 10)),
    (64, 4096, Tile("streamed", 32, 64, 128, 4, 8)),
    (64, 8192, Tile("streamed", 32, 64, 128, 4, 4)),
    (64, ANY, Tile("tma", 64, 64, 128, 4, 3)),
    (128, 4096, Tile("tma", 64, 64, 128, 4, 6)),
    (128, 8192, None),
    (128, ANY, Tile("tma", 128, 128, 64, 4, 3)),
    (192, 2048, Tile("tma", 64, 64, 128, 4, 6)),
]
_PERSISTENT = Tile("persistent", 128, 256, 64, 8, 3)
PLAIN: Table = [*_SMALL_M, (ANY, ANY, None)]
GATED: Table = [*_SMALL_M, (192, ANY, None), (256, ANY, _PERSISTENT), (1024, ANY, None), (ANY, ANY, _PERSISTENT)]
# For rows that are not a multiple of 16 bytes, which TMA refuses and cuBLAS accumulates in another order.
UNALIGNED: Table = [(16, ANY, Tile("streamed", 16, 64, 128, 4, 5)), (ANY, ANY, Tile("streamed", 64, 128, 64, 4, 4))]
# A narrow dense weight, such as a router's, gives so few programs that the time is that of one long chain of sums. So
# its K is cut into segments, which decide the bits of the result. These tiles' `block_k` must divide a panel.
MAX_NARROW_N, NARROW_SEGMENTS = 512, 8
MAX_UNSTREAMED_K = 6144  # the "narrow" kernel holds a tile's whole weight in shared memory
NARROW: Table = [
    (8, ANY, Tile("narrow", 8, 16, 128, NARROW_SEGMENTS, 1)),
    (16, ANY, Tile("streamed", 16, 32, 128, 4, 6, split_k=True)),
    (128, ANY, Tile("streamed", 32, 64, 128, 4, 4, split_k=True)),
    (1024, ANY, Tile("streamed", 64, 64, 128, 4, 4)),
    (ANY, ANY, Tile("streamed", 128, 128, 64, 8, 4)),
]
# W8A8: both operands are in FP8, and the weight has one scale per output feature. Here and in the other tables that
# serve W8A8, the left operand's tile must be at least 64 high, with 4 or 8 warps. A smaller one gets other tensor core
# instructions on an H100, which accumulate FP8 with more bits.
FP8_PER_CHANNEL: Table = [
    (16, 8192, Tile("streamed", 16, 64, 512, 4, 4)),
    (16, ANY, Tile("streamed", 16, 64, 256, 4, 5)),
    (32, 8192, Tile("streamed", 32, 64, 512, 4, 4)),
    (32, ANY, Tile("streamed", 32, 64, 256, 4, 4)),
    (64, 4096, Tile("streamed", 32, 64, 512, 4, 4)),
    (64, 8192, Tile("streamed", 32, 64, 256, 4, 4)),
    (64, ANY, Tile("tma", 64, 64, 256, 4, 3)),
    (128, 4096, Tile("tma", 64, 64, 256, 4, 6)),
    (128, 8192, Tile("tma", 64, 128, 128, 4, 8)),
    (256, 4096, Tile("tma", 128, 64, 128, 4, 6)),
    (512, 8192, Tile("tma", 128, 128, 128, 4, 6)),
    (256, ANY, Tile("tma", 128, 128, 128, 4, 3)),
    (ANY, ANY, Tile("persistent", 128, 256, 128, 8, 3)),
]
_SPECIALIZED = Tile("specialized", 128, 256, 128, 8, 4)
# The "gemv" kernel holds a tile's whole weight in shared memory. It only gains where the SMs hold most of the matrix.
MAX_GEMV_K, MAX_GEMV_ELEMENTS = 6144, 3 * 2**23
# W8A8 with several scales along K, which take registers for a second accumulator.
FP8_BLOCKWISE: Table = [
    (16, 1024, Tile("streamed", 16, 64, 256, 4, 5)),
    (16, 8192, Tile("streamed", 16, 64, 512, 4, 4)),
    (16, ANY, Tile("streamed", 16, 64, 256, 4, 3)),
    (32, ANY, Tile("streamed", 32, 64, 256, 4, 3)),
    (64, 16384, Tile("streamed", 64, 64, 256, 4, 3)),
    (128, 8192, Tile("streamed", 64, 64, 256, 4, 3)),
    (128, 16384, Tile("streamed", 128, 64, 128, 4, 4)),
    (128, ANY, Tile("streamed", 64, 64, 128, 4, 4)),
    (512, 2048, Tile("streamed", 64, 64, 256, 4, 3)),
    (256, 8192, Tile("specialized", 64, 256, 128, 8, 5)),
    (ANY, ANY, _SPECIALIZED),
]
# The number of segments of an integer weight's K, as (max N, segments). They give a small M enough programs to fill the
# GPU. Unlike a tile, they decide the bits of the result.
INT_SEGMENTS = [(8192, 8), (ANY, 2)]
# A streamed tile dequantizes a panel at a time in registers. For any other, the whole weight is dequantized first.
# A tile must be at least 16 by 64, with 4 or 8 warps. A smaller one gets other tensor core instructions on an H100, for
# which Triton regroups the input features of unpacked codes, and so changes the order of the sums.
_INT_STREAMED = Tile("streamed", 128, 128, 128, 8, 3)
INT_QUANTIZED: Table = [
    (8, ANY, Tile("streamed", 16, 64, 128, 4, 6, split_k=True)),
    (16, 8192, Tile("streamed", 16, 64, 128, 4, 4, split_k=True)),
    (16, ANY, Tile("streamed", 16, 128, 128, 4, 4, split_k=True)),
    (32, 8192, Tile("streamed", 32, 64, 128, 4, 4, split_k=True)),
    (32, ANY, Tile("streamed", 32, 64, 128, 4, 4)),
    (128, 8192, Tile("streamed", 64, 64, 128, 4, 4, split_k=True)),
    (MAX_PACKED_M, ANY, _INT_STREAMED),
    # The sum of the segments takes a second accumulator, of which this tile spills about ten registers.
    (ANY, ANY, _PERSISTENT),
]
# These tiles fit every GPU. They serve the quantized and the grouped GEMMs that the other tables do not. In a grouped
# GEMM, M is an expert's average number of rows.
PORTABLE: Table = [
    (8, ANY, Tile("streamed", 16, 64, 128, 4, 4)),
    (32, ANY, Tile("streamed", 32, 64, 128, 4, 4)),
    (128, ANY, Tile("streamed", 64, 128, 64, 4, 4)),
    (ANY, ANY, Tile("streamed", 128, 128, 64, 8, 3)),
]
FP8_EXPERTS: Table = [
    (8, ANY, Tile("streamed", 16, 64, 256, 4, 3)),
    (32, ANY, Tile("streamed", 32, 128, 128, 4, 3)),
    (128, ANY, Tile("streamed", 64, 128, 128, 4, 3)),
    (ANY, ANY, _SPECIALIZED),
]
FLOAT32_TILE = Tile("streamed", 16, 32, 32, 4, 2)


def first_fit(table: Table, m: float, n: int) -> Tile | None:
    """Return the tile of the first entry that covers M and N."""
    return next(tile for max_m, max_n, tile in table if m <= max_m and n <= max_n)


@functools.cache
def gemv_tile(n: int, k: int) -> Tile | None:
    """Return the tile for one token in W8A8 with scales by block. `n` counts all its experts' features.

    The tile's `block_k` is what one dot takes of a feature. The kernel has no use for `block_m` and `num_stages`.
    """
    if k > MAX_GEMV_K or n * k > MAX_GEMV_ELEMENTS:
        return None
    block_k = min(max(next_power_of_2(k), 512), 2048)
    return Tile("gemv", 1, 64 if k <= 512 else 32, block_k, 4 if k <= 2048 else 8, 1)


def is_narrow(n: int, k: int) -> bool:
    """Say whether a GEMM adds along the K of a dense weight in segments."""
    return n <= MAX_NARROW_N and k >= NARROW_SEGMENTS * PANEL


@functools.cache
def count_segments(n: int, k: int) -> int:
    """Return the number of segments in which a GEMM adds along the K of an integer weight."""
    num_segments = next(count for max_n, count in INT_SEGMENTS if n <= max_n)
    return min(num_segments, math.ceil(k / PANEL))


@functools.lru_cache(maxsize=4096)
def choose(m: int, n: int, k: int, gated: bool, form: Form) -> Tile | None:
    """Return the tile for a GEMM, or None if cuBLAS should run it or a W8A16 weight should be dequantized."""
    if form == "w8a16":  # Once dequantized, a narrow weight would be summed in another order.
        return first_fit(PORTABLE, m, n) if m <= MAX_PACKED_M or is_narrow(n, k) else None
    if form == "dense" and is_narrow(n, k):
        return first_fit(NARROW if k <= MAX_UNSTREAMED_K else NARROW[1:], m, n)
    n_out = n // 2 if gated else n
    k_alignment = 8 if form in ("dense", "int") else 16  # the elements in 16 bytes
    aligned = k % k_alignment == 0 and n_out % 8 == 0
    if form == "int":
        tile = first_fit(INT_QUANTIZED, m, n)
        return tile if aligned or (tile and tile.kernel == "streamed") else _INT_STREAMED
    if not aligned:
        table = UNALIGNED if form == "dense" else PORTABLE
    elif form == "dense":
        table = GATED if gated else PLAIN
    else:
        table = FP8_BLOCKWISE if form == "fp8_blockwise" else FP8_PER_CHANNEL
    return first_fit(table, m, n)
