"""The order in which a GEMM with an integer or FP4 weight adds along K.

K is cut into segments of whole panels, at positions that follow from the matrix alone. Each segment is accumulated from
zero, and the segments' sums are then added in order. So the bits are the same whether each segment had a program of its
own (split-K), or one program went through them all.
"""

import triton
import triton.language as tl

from relight.ops import weights

PANEL = tl.constexpr(weights.PANEL)


@triton.jit
def segment_start(segment: tl.tensor, NUM_PANELS: tl.constexpr, NUM_SEGMENTS: tl.constexpr) -> tl.tensor:
    """Return the first panel of a segment. There must be at least as many panels as segments."""
    return segment * NUM_PANELS // NUM_SEGMENTS


@triton.jit
def fold_at_boundary(
    total: tl.tensor, acc: tl.tensor, next_k: tl.tensor, NUM_PANELS: tl.constexpr, NUM_SEGMENTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Add `acc` to `total` and clear it, if input feature `next_k` is at a boundary of the segments.

    A kernel calls this from its one loop along K, since a loop for each segment would drain the pipeline of loads.
    """
    segment = tl.cdiv(next_k * NUM_SEGMENTS, NUM_PANELS * PANEL)  # the first that can start at `next_k` or later
    if segment_start(segment, NUM_PANELS, NUM_SEGMENTS) * PANEL == next_k:
        total += acc
        acc = tl.zeros_like(acc)
    return total, acc
