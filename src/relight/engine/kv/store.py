"""The cache's memory on one rank. With `layout.py`, this is the only code that knows where a layer's KV lies.

Attention sees a layer's keys and values, the host tier sees pages of bytes, and a transfer sees segments.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relight.engine.kv.layout import CacheLayout, LayerPlace
from relight.engine.step import KeyedBlock
from relight.ops.layout import KVCache

Int64s = NDArray[np.int64]
Heads = dict[int, range]  # some KV heads of some layers, by the layer's number in the whole model

GOLDEN_RATIO = 0x9E3779B97F4A7C15  # odd, so that multiplying by it gives different segments different tags


def blank_buffer(layout: CacheLayout, num_pages: int, dtype: torch.dtype) -> Tensor:
    """Return a tensor without memory that has the shape of a store of `num_pages` and the scratch page."""
    return torch.empty(layout.num_planes, 2, 1 + num_pages, layout.slice_size, dtype=dtype, device="meta")


class KVStore:
    """Views of a rank's cache. `buffer` has the shape of `blank_buffer`'s, and a keeper may own its memory."""

    def __init__(self, layout: CacheLayout, buffer: Tensor) -> None:
        self.layout = layout
        self.buffer = buffer
        self.num_pages = buffer.shape[2] - 1

    def layer_cache(self, place: LayerPlace) -> KVCache:
        """Return a layer's view of the store. Its block number is the page times `layout.layers_per_slice`."""
        shape = -1, len(place.kv_heads), self.layout.config.block_size, place.head_dim
        return KVCache(*(half.view(shape)[place.offset :] for half in self.buffer[place.plane]))

    def as_pages(self) -> Tensor:
        """Return a view that is indexed by page, in 64-bit words, of which torch's copy kernels have fewer to move."""
        return self.buffer.flatten(0, 1).view(torch.int64).transpose(0, 1)

    def as_segments(self) -> Tensor:
        """Return a view of [segments, 64-bit words], in the numbering of `SegmentIndex`."""
        return self.buffer.view(-1, segment_size(self.layout)).view(torch.int64)


def segment_size(layout: CacheLayout) -> int:
    """Return the elements in a *segment*: one head's keys or values in one block, or an equal part of a larger head's.

    It is the same whatever the parallel sizes, so two engines' stores differ only in how they number their segments.
    """
    return layout.config.block_size * math.gcd(*(layer.cache.head_dim for layer in layout.shard.spec.layers))


def held_heads(layout: CacheLayout) -> Heads:
    """Return the KV heads that a rank holds, apart from a draft model's."""
    return {layer: place.kv_heads for layer, place in layout.places.items()}


class _GroupSegments(NamedTuple):
    """The segments of one block of a group, as arrays with an entry for each."""

    page_numbers: Int64s  # which of the block's pages it lies in
    offsets: Int64s  # its number if that page is page 0
    tags: Int64s  # of its layer and head, and of where in the head's keys or values it lies


class SegmentIndex:
    """Finds some heads' segments in a store, which may be another engine's. Any two give them in the same order."""

    def __init__(self, layout: CacheLayout, num_pages: int, heads: Heads) -> None:
        self.num_segments = (
            layout.num_planes * 2 * (1 + num_pages) * layout.slice_size // segment_size(layout)
        )  # in the store
        self._segments_per_slice = layout.slice_size // segment_size(layout)
        by_group: dict[int, list[Int64s]] = {}
        for layer, kv_heads in sorted(heads.items()):
            place = layout.places[layer]
            by_group.setdefault(place.group, []).append(self._layer_segments(layout, num_pages, layer, kv_heads))
        self._groups = {
            group: _GroupSegments(*np.concatenate(segments, 1)) for group, segments in sorted(by_group.items())
        }

    def segments(self, blocks: list[KeyedBlock]) -> Int64s:
        """Return the numbers of these blocks' segments."""
        found = []
        for segments, members in self._by_group(blocks):
            pages = np.array([block.pages for block in members], np.int64)
            found.append(pages[:, segments.page_numbers] * self._segments_per_slice + segments.offsets)
        return _concatenate(found)

    def tags(self, blocks: list[KeyedBlock]) -> Int64s:
        """Return a number for each of these blocks' segments that names what it should hold: its tokens and head."""
        found = []
        for segments, members in self._by_group(blocks):
            keys = np.frombuffer(b"".join(block.key[:8] for block in members), np.int64)
            found.append(keys[:, None] + segments.tags)
        return _concatenate(found)

    def _by_group(self, blocks: list[KeyedBlock]) -> Iterable[tuple[_GroupSegments, list[KeyedBlock]]]:
        for group, segments in self._groups.items():
            if members := [block for block in blocks if block.group == group]:
                yield segments, members

    def _layer_segments(self, layout: CacheLayout, num_pages: int, layer: int, kv_heads: range) -> Int64s:
        """Return the fields of `_GroupSegments` for one layer, as [3, segments]."""
        place = layout.places[layer]
        segments_per_head = layout.config.block_size * place.head_dim // segment_size(layout)
        in_layer = np.arange(
            kv_heads.start * segments_per_head, kv_heads.stop * segments_per_head
        )  # counted over all ranks
        in_slice = in_layer + (place.offset * len(place.kv_heads) - place.kv_heads.start) * segments_per_head
        halves = np.arange(2)[:, None]
        offsets = (2 * place.plane + halves) * (1 + num_pages) * self._segments_per_slice + in_slice
        tags = (((2 * layer + halves) << 32) + in_layer).astype(np.uint64) * np.uint64(GOLDEN_RATIO)
        page_number = place.table - layout.config.first_tables[place.group]
        return np.stack([np.full(offsets.size, page_number), offsets.ravel(), tags.view(np.int64).ravel()])


def _concatenate(arrays: list[Int64s]) -> Int64s:
    return np.concatenate([np.empty(0, np.int64), *(array.ravel() for array in arrays)])
