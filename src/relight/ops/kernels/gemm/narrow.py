"""The GEMM of a narrow dense weight, such as a router's, for a few rows. Its time is all latency.

Each warp adds up one segment of K, so the segments meet in shared memory, where split-K would take them through L2. The
weight is loaded while the previous kernel still runs.
"""

import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.gemm import table
from relight.ops.kernels.gemm.epilogue import apply_bias_and_gate, weight_offsets_n
from relight.ops.kernels.gemm.segments import PANEL, segment_start, unstack
from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from relight.ops.kernels.sizes import cdiv

NUM_SEGMENTS = tl.constexpr(table.NARROW_SEGMENTS)


@triton.jit
def _load_segments(rows: tl.tensor, mask: tl.tensor, K: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Load whole rows as a tuple of [segments, rows, PANEL]: each segment's first panel, its second, and so on."""
    NUM_PANELS: tl.constexpr = (K + PANEL - 1) // PANEL
    segments = tl.arange(0, NUM_SEGMENTS)[:, None, None]
    first_k = segment_start(segments, NUM_PANELS, NUM_SEGMENTS) * PANEL + tl.arange(0, PANEL)[None, None, :]
    end_k = tl.minimum(segment_start(segments + 1, NUM_PANELS, NUM_SEGMENTS) * PANEL, K)
    panels = ()
    for panel in tl.static_range((NUM_PANELS + NUM_SEGMENTS - 1) // NUM_SEGMENTS):
        offs_k = first_k + panel * PANEL
        loaded = tl.load(rows[None, :, None] + offs_k, mask[None, :, None] & (offs_k < end_k), other=0.0)
        panels = panels + (loaded,)  # type: ignore[assignment]  # noqa: RUF005 (Triton cannot unpack here)
    return panels


@triton.jit(do_not_specialize=["m"])
def _narrow_gemm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    m: int,
    n_out: int,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GATED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(USE_PDL)
    BLOCK_N_OUT: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    offs_m = tl.arange(0, BLOCK_M)
    offs_n = weight_offsets_n(tl.program_id(0) * BLOCK_N_OUT, n_out, BLOCK_N, BLOCK_N_OUT)
    weights = _load_segments(weight + offs_n * K, offs_n >= 0, K)
    pdl_wait(USE_PDL)
    inputs = _load_segments(x + offs_m * K, offs_m < m, K)
    sums = tl.zeros([NUM_SEGMENTS, BLOCK_N, BLOCK_M], tl.float32)
    for panel in tl.static_range(len(weights)):
        sums = tl.dot(weights[panel], inputs[panel].permute(0, 2, 1), sums)
    total, by_segment = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), unstack(sums.permute(2, 1, 0))
    for segment in tl.static_range(NUM_SEGMENTS):
        total += by_segment[segment]
    columns = tl.program_id(0) * BLOCK_N_OUT + tl.arange(0, BLOCK_N_OUT)[None, :]
    result = apply_bias_and_gate(total, bias, offs_n, out.dtype.element_ty, GATED)
    tl.store(out + offs_m[:, None] * n_out + columns, result, (offs_m < m)[:, None] & (columns < n_out))


def launch(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, gated: bool, tile: table.Tile) -> None:
    """Compute a GEMM of at most one tile's rows into `out`."""
    m, n_out = out.shape
    _narrow_gemm_kernel[(cdiv(n_out * (1 + gated), tile.block_n),)](
        x, weight, bias, out, m, n_out, x.shape[1], tile.block_m, tile.block_n, gated,
        num_warps=tile.num_warps, **pdl_options(),
    )  # fmt: skip
