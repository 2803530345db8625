"""Numbers the segments of a store, so that ranks with different shards of a model can name the same KV."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from relight.engine.kv.layout import CacheLayout
from relight.engine.kv.store import Int64s
from relight.engine.step import KeyedBlock

Heads = dict[int, range]  # some KV heads of some layers, by the layer's number in the whole model

GOLDEN_RATIO = 0x9E3779B97F4A7C15  # odd, so that multiplying by it gives different segments different tags


def held_heads(layout: CacheLayout) -> Heads:
    """Return the KV heads that a rank holds, apart from a draft model's."""
    return {layer: place.kv_heads for layer, place in (layout.places | layout.state_places).items()}


class _GroupSegments(NamedTuple):
    """The segments of one block of a group, as arrays with an entry for each."""

    page_numbers: Int64s  # which of the block's pages it lies in
    offsets: Int64s  # its number if that page is page 0
    tags: Int64s  # of its layer and head, and of where in the head's keys or values it lies


class SegmentIndex:
    """Finds some heads' segments in a store, which may be another engine's. Any two give them in the same order."""

    def __init__(self, layout: CacheLayout, num_pages: int, heads: Heads) -> None:
        self._segments_per_slice = layout.segments_per_slice
        self._segments_per_half = (1 + num_pages) * layout.segments_per_slice
        self.num_segments = 2 * layout.num_planes * self._segments_per_half  # in the store
        by_group: dict[int, list[Int64s]] = {}
        for layer, kv_heads in sorted(heads.items()):
            if layer in layout.places:
                by_group.setdefault(layout.places[layer].group, []).append(self._of_block(layout, layer, kv_heads))
            else:
                by_group.setdefault(layout.config.state_group, []).append(self._of_state(layout, layer, kv_heads))
        self._groups = {group: _GroupSegments(*np.concatenate(by_group[group], 1)) for group in sorted(by_group)}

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

    def _of_block(self, layout: CacheLayout, layer: int, kv_heads: range) -> Int64s:
        """Return the fields of `_GroupSegments` for one paged layer, as [3, segments]."""
        place = layout.places[layer]
        per_head = layout.config.block_size * place.head_dim * layout.itemsizes.cache // layout.segment_bytes
        in_layer = np.arange(kv_heads.start * per_head, kv_heads.stop * per_head)  # counted over all ranks
        in_slice = in_layer + (place.offset * len(place.kv_heads) - place.kv_heads.start) * per_head
        halves = np.arange(2)[:, None]
        offsets = (2 * place.plane + halves) * self._segments_per_half + in_slice
        page_number = place.table - layout.config.first_tables[place.group]
        return np.stack(
            [np.full(offsets.size, page_number), offsets.ravel(), _tag(2 * layer + halves, in_layer).ravel()]
        )

    def _of_state(self, layout: CacheLayout, layer: int, kv_heads: range) -> Int64s:
        """Return the fields of `_GroupSegments` for one recurrent layer, as [3, segments]."""
        place = layout.state_places[layer]
        in_layer = np.arange(kv_heads.start * place.segments_per_head, kv_heads.stop * place.segments_per_head)
        in_state = place.first_state_segment + in_layer - place.kv_heads.start * place.segments_per_head
        slices, in_slice = np.divmod(in_state, self._segments_per_slice)
        page_numbers, halves = np.divmod(slices, 2 * layout.num_planes)
        return np.stack([page_numbers, halves * self._segments_per_half + in_slice, _tag(2 * layer, in_layer)])


def _tag(part: int | Int64s, segments: Int64s) -> Int64s:
    """Tag segments by their numbers within a part of the model: one layer's keys, values or state."""
    return (((part << 32) + segments).astype(np.uint64) * np.uint64(GOLDEN_RATIO)).view(np.int64)


def _concatenate(arrays: list[Int64s]) -> Int64s:
    return np.concatenate([np.empty(0, np.int64), *(array.ravel() for array in arrays)])
