"""Paged attention: one kernel for sequences with a single token, and one for those with more.

Both walk the cache in the same tiles, which start at multiples of the tile size whatever the step, and both fold a tile
in with `absorb`. The rows of a query tile are the heads that share one KV head, so each key is read once for them all.
"""

from torch import Tensor

from relight.ops.kernels.decode import decode
from relight.ops.kernels.prefill import prefill
from relight.ops.layout import KVCache, Layout

LOG2_E = 1.4426950408889634


def attention(q: Tensor, cache: KVCache, layout: Layout, scale: float) -> Tensor:
    out = q.new_empty(q.shape)
    if layout.num_decodes:
        decode(q, cache, layout, scale * LOG2_E, out)
    if layout.num_decodes < len(q):
        prefill(q, cache, layout, scale * LOG2_E, out)
    return out
