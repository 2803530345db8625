"""The cache's memory on one rank, laid out as `layout.py` says.

Attention sees a layer's keys and values, the host tier sees pages of bytes, and a transfer sees segments.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relight.engine.kv.layout import CacheLayout, LayerPlace, StatePlace
from relight.ops.layout import KVCache, StateCache

Int64s = NDArray[np.int64]


def blank_buffer(layout: CacheLayout, num_pages: int, dtype: torch.dtype) -> Tensor:
    """Return a tensor without memory that has the shape of a store of `num_pages` and the scratch page."""
    return torch.empty(layout.num_planes, 2, 1 + num_pages, layout.slice_size, dtype=dtype, device="meta")


class KVStore:
    """Views of a rank's cache. `buffer` has the shape of `blank_buffer`'s, and a keeper may own its memory."""

    def __init__(self, layout: CacheLayout, buffer: Tensor, model_dtype: torch.dtype | None = None) -> None:
        self.layout = layout
        self.buffer = buffer
        self.num_pages = buffer.shape[2] - 1
        self.types = str(buffer.dtype)  # Another store's bytes mean the same only if this is equal.
        if model_dtype not in (None, buffer.dtype) and layout.shard.spec.is_recurrent:
            self.types += f" with {model_dtype} states"

    def layer_cache(self, place: LayerPlace) -> KVCache:
        """Return a layer's view of the store. Its block number is the page times `layout.layers_per_slice`."""
        shape = -1, len(place.kv_heads), self.layout.config.block_size, place.head_dim
        return KVCache(*(half.view(shape)[place.offset :] for half in self.buffer[place.plane]))

    def state_cache(self, place: StatePlace) -> StateCache:
        """Return a recurrent layer's view of the store."""
        segments = self.buffer.flatten(0, 1).view(torch.uint8).unflatten(2, (-1, self.layout.segment_bytes))
        return StateCache(segments, place.spec, place.first_state_segment, place.first_tail_segment)

    def as_pages(self) -> Tensor:
        """Return a view that is indexed by page, in 64-bit words, of which torch's copy kernels have fewer to move."""
        return self.buffer.flatten(0, 1).view(torch.int64).transpose(0, 1)

    def as_segments(self) -> Tensor:
        """Return a view of [segments, 64-bit words], in the numbering of `SegmentIndex`."""
        return self.buffer.view(torch.int64).view(-1, self.layout.segment_bytes // 8)
