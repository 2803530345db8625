"""Where each layer's keys and values lie in a rank's pages. This is arithmetic alone, so the planner uses it too.

The store is one array, [planes, 2, pages, slice], with keys in the first half of each plane and values in the second.
A *page* is one slice of every half. A slice holds one block of one layer, or of several layers where those are smaller
than the model's largest. A group has as many pages to a block as its layers need.

A model whose layers are all alike has a plane for each layer and one page to a block. Gemma 3 27B has two planes, so
a block takes 5 pages for its 10 layers of full attention, and 26 for its 52 with a window. A layer that reads
another's keys and values has no place of its own.

A recurrent state takes as many whole pages as it needs, and so does its tail. `ops.layout.StateCache` has their format.
"""

import math
from fractions import Fraction
from typing import NamedTuple

from relight.core.model import LayerSpec, ModelSpec, Paged, Recurrent
from relight.core.shard import Shard
from relight.engine.kv.groups import CacheConfig, CacheGroup, StatePages
from relight.engine.kv.policies import CachePolicy, FullAttention, LaggingAttention, SlidingWindow

MAX_TABLES = 32  # pages to a block in all groups together; each costs a block table, and some host time in each step
EXTRA_WASTE = Fraction(103, 100)  # how much more memory a block may take than in the best layout, for fewer tables
STATE_SEGMENT_BYTES = 4096  # the most, so that little is lost in padding a state's records to whole segments


class Itemsizes(NamedTuple):
    cache: int  # of keys and values
    model: int  # of what the model computes in


class StatePlace(NamedTuple):
    """Where one recurrent layer's records lie in a state and in a tail, in segments."""

    first_state_segment: int
    first_tail_segment: int
    segments_per_head: int  # in a state
    kv_heads: range  # those that this rank has
    spec: Recurrent


class LayerPlace(NamedTuple):
    """Where one layer's part of a block lies."""

    group: int
    table: int  # the block table that lists its page
    plane: int
    offset: int  # which of the layers that share its slice it is
    kv_heads: range  # those that this rank has
    head_dim: int


class _Members(NamedTuple):
    """The layers of one group."""

    policy: CachePolicy
    layers: list[int]
    kv_heads: range
    head_dim: int
    is_draft: bool

    @property
    def width(self) -> int:
        """The elements in one token's keys in one layer."""
        return len(self.kv_heads) * self.head_dim


class CacheLayout:
    """One rank's layout. The groups, and the pages to a block, come out the same on every rank of an engine."""

    def __init__(self, shard: Shard, block_size: int, itemsizes: Itemsizes) -> None:
        self.shard, self.itemsizes = shard, itemsizes
        members = _find_groups(shard, block_size)
        slice_width = math.lcm(*(group.width for group in members))
        self.slice_size = slice_width * block_size  # in elements
        self.layers_per_slice = [slice_width // group.width for group in members]
        self.head_dims = [group.head_dim for group in members]

        stages = [Shard(shard.spec, shard.tensor_size, shard.num_stages, rank) for rank in _first_ranks(shard)]
        by_stage = [self._count_slices(members, stage) for stage in stages]
        pages_per_block = _choose_pages_per_block([max(counts) for counts in zip(*by_stage, strict=True)])
        self.num_planes = _count_planes(self._count_slices(members, shard), pages_per_block)
        self.page_bytes = 2 * self.num_planes * self.slice_size * itemsizes.cache

        self.segment_bytes = segment_bytes(shard.spec, block_size, itemsizes.cache)
        self.segments_per_slice = self.slice_size * itemsizes.cache // self.segment_bytes

        self.state_places, _ = self._place_states(shard)
        recurrent = StatePages()
        for stage, num_slices in zip(stages, by_stage, strict=True):
            per_page = 2 * _count_planes(num_slices, pages_per_block) * self.segments_per_slice
            state, tail = (-(-count // per_page) for count in self._place_states(stage)[1])
            recurrent = StatePages(max(recurrent.state, state), max(recurrent.tail, tail))
        groups = (CacheGroup(group.policy, count) for group, count in zip(members, pages_per_block, strict=True))
        self.config = CacheConfig(block_size, groups, recurrent)

        self.places: dict[int, LayerPlace] = {}  # by the layer's number among `ModelSpec.cache_layers`
        self.draft_places: dict[int, LayerPlace] = {}
        num_tables = sum(count for group, count in zip(members, pages_per_block, strict=True) if not group.is_draft)
        self.tables, self.draft_tables = range(num_tables), range(num_tables, self.config.pages_per_block)
        for number, group in enumerate(members):
            for order, layer in enumerate(_layers_on(group, shard)):
                slice_number, offset = divmod(order, self.layers_per_slice[number])
                page, plane = divmod(slice_number, self.num_planes)
                table = self.config.first_tables[number] + page
                place = LayerPlace(number, table, plane, offset, group.kv_heads, group.head_dim)
                (self.draft_places if group.is_draft else self.places)[layer] = place

    @property
    def max_pages(self) -> int:
        """The most pages that the kernels can address: they number the heads' vectors of a plane in 32 bits."""
        return (2**31 - 1) // (self.slice_size // min(self.head_dims))

    def _place_states(self, shard: Shard) -> tuple[dict[int, StatePlace], tuple[int, int]]:
        """Return the places of a rank's recurrent layers, and the segments in a whole state and in a whole tail."""
        places, in_state, in_tail, layers = {}, 0, 0, shard.spec.cache_layers
        for number in shard.cache_layers:
            layer = layers[number]
            if isinstance(layer.cache, Recurrent):
                sizes = layer.cache.state_bytes(self.itemsizes.model), layer.cache.tail_bytes(self.itemsizes.model)
                per_head, per_head_in_tail = (-(-size // self.segment_bytes) for size in sizes)
                heads = shard.kv_heads(layer)
                places[number] = StatePlace(in_state, in_tail, per_head, heads, layer.cache)
                in_state += len(heads) * per_head
                in_tail += len(heads) * per_head_in_tail
        return places, (in_state, in_tail)

    def _count_slices(self, members: list[_Members], shard: Shard) -> list[int]:
        """Count the slices that a block of each group fills on a rank."""
        counts = zip(members, self.layers_per_slice, strict=True)
        return [-(-len(_layers_on(group, shard)) // per_slice) for group, per_slice in counts]


def segment_bytes(spec: ModelSpec, block_size: int, cache_itemsize: int) -> int:
    """Return the size of a *segment*: one head's keys or values in one block, or an equal part of those.

    It is the same whatever the parallel sizes, so two engines' stores differ only in how they number their segments.
    """
    size = block_size * math.gcd(*(cache.head_dim for cache in _by_cache(spec.cache_layers))) * cache_itemsize
    return math.gcd(size, STATE_SEGMENT_BYTES) if spec.is_recurrent else size


def _find_groups(shard: Shard, block_size: int) -> list[_Members]:
    """Group the model's layers by their caches. A draft model's come last, and are kept whole, since they may lag."""
    groups, specs, draft = [], shard.spec.cache_layers, shard.spec.draft_model
    min_chunk = shard.spec.vision.min_chunk if shard.spec.vision else 1
    for cache, layers in _by_cache(specs).items():
        policy = SlidingWindow(block_size, cache.window, min_chunk) if cache.window else FullAttention(block_size)
        groups.append(_Members(policy, layers, shard.kv_heads(specs[layers[0]]), cache.head_dim, False))
    for cache, layers in _by_cache(draft.layers if draft else ()).items():
        groups.append(_Members(LaggingAttention(block_size), layers, range(cache.kv_heads), cache.head_dim, True))
    return groups


def _by_cache(layers: tuple[LayerSpec, ...]) -> dict[Paged, list[int]]:
    numbers: dict[Paged, list[int]] = {}
    for number, layer in enumerate(layers):
        if isinstance(layer.cache, Paged) and layer.stores_kv:
            numbers.setdefault(layer.cache, []).append(number)
    return numbers


def _first_ranks(shard: Shard) -> range:
    """Return one rank of each pipeline stage."""
    return range(0, shard.tensor_size * shard.num_stages, shard.tensor_size)


def _layers_on(group: _Members, shard: Shard) -> list[int]:
    """Return the layers of a group that a rank has. Rank 0 has the whole draft model."""
    if group.is_draft:
        return [] if shard.rank else group.layers
    own = shard.cache_layers
    return [layer for layer in group.layers if layer in own]


def _count_planes(num_slices: list[int], pages_per_block: list[int]) -> int:
    """Count the planes of a rank whose blocks fill so many slices. A stage of recurrent layers alone has one."""
    return max(1, *(-(-slices // pages) for slices, pages in zip(num_slices, pages_per_block, strict=True)))


def _choose_pages_per_block(num_slices: list[int]) -> list[int]:
    """Choose the largest page that leaves about as little of any group's block unused as any size does.

    `num_slices` has the slices that a block of each group fills. Return the pages that each then takes.
    """

    def count_pages(num_planes: int) -> list[int]:
        return [-(-slices // num_planes) for slices in num_slices]

    def waste(num_planes: int) -> Fraction:
        pairs = zip(count_pages(num_planes), num_slices, strict=True)
        return max(Fraction(pages * num_planes, slices) for pages, slices in pairs)

    max_tables = max(MAX_TABLES, len(num_slices))
    sizes = [size for size in range(max(num_slices), 0, -1) if sum(count_pages(size)) <= max_tables]
    max_waste = EXTRA_WASTE * min(map(waste, sizes))
    return count_pages(max(size for size in sizes if waste(size) <= max_waste))
