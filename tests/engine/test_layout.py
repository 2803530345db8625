"""Where layers lie in the store, for made-up models whose layers differ in more ways than any family's yet do."""

import itertools

import numpy as np
import pytest
import torch

from relight.core.model import LayerSpec, ModelSpec, Paged, Recurrent
from relight.core.shard import Shard
from relight.engine.kv.layout import CacheLayout, Itemsizes
from relight.engine.kv.store import KVStore, blank_buffer
from relight.engine.kv_transfer.segments import SegmentIndex, held_heads
from relight.engine.step import KeyedBlock

BLOCK = 4
FULL, WINDOWED, NARROW = Paged(4, 16), Paged(4, 16, window=32), Paged(2, 8, window=8)
STATE = Recurrent(kv_heads=4, head_dim=8, values_per_key=2, value_dim=12, conv_width=4)
MODELS = {
    "uniform": [FULL] * 4,
    "gemma 3 27b": ([WINDOWED] * 5 + [FULL]) * 10 + [WINDOWED] * 2,
    "three shapes": [NARROW, NARROW, FULL, NARROW, Paged(1, 32), NARROW, NARROW],
    "hybrid": [STATE, STATE, STATE, FULL, STATE, STATE],
}


def spec_of(caches, draft=None):
    layers = tuple(LayerSpec(8, cache.head_dim, None, cache) for cache in caches)
    rest = {"vocab_size": 8, "hidden_size": 8, "max_positions": 64, "tied_head": False, "stored_dtype": None}
    return ModelSpec(folder="", architecture="", layers=layers, rope=None, config={}, draft=draft, **rest)


class Rank:
    """A store with one block of each group, on pages in no special order."""

    def __init__(self, shard):
        self.layout = layout = CacheLayout(shard, BLOCK, Itemsizes(4, 4))
        num_pages = layout.config.pages_per_block + layout.config.recurrent.state
        self.store = KVStore(layout, torch.zeros_like(blank_buffer(layout, num_pages, torch.float32), device="cpu"))
        self.pages = (1 + np.random.default_rng(shard.rank).permutation(num_pages)).tolist()  # by table
        bounds = itertools.pairwise([*layout.config.first_tables, layout.config.pages_per_block, num_pages])
        self.blocks = [KeyedBlock(group, tuple(self.pages[a:b]), bytes(8)) for group, (a, b) in enumerate(bounds)]

    def heads(self):
        """Each head's keys and values or state, as its layer sees them, with numbers that only it has."""
        for is_draft, places in enumerate([self.layout.places, self.layout.draft_places]):
            for layer, place in places.items():
                block = self.pages[place.table] * self.layout.layers_per_slice[place.group]
                cache = self.store.layer_cache(place)
                for half, (index, head) in itertools.product(range(2), enumerate(place.kv_heads)):
                    view = (cache.keys, cache.values)[half][block, index]
                    name = 1 + ((is_draft * 64 + layer) * 2 + half) * 4 + head
                    yield view, name * 1000 + torch.arange(view.numel()).view_as(view).float()

        for layer, place in self.layout.state_places.items():
            parts = self.store.state_cache(place).segments
            segments = [each for page in self.blocks[-1].pages for part in parts[:, page] for each in part]
            for index, head in enumerate(place.kv_heads):
                for number in range(place.segments_per_head):
                    view = segments[place.first_state_segment + index * place.segments_per_head + number]
                    view = view.view(torch.float32)
                    yield view, torch.full_like(view, -1 - (layer * 4 + head) * 1000 - number)

    def fill(self):
        for view, content in self.heads():
            view.copy_(content)
        return self

    def is_intact(self):
        return all(torch.equal(view, content) for view, content in self.heads())


def ranks(spec, tensor_size, num_stages):
    return [Rank(Shard(spec, tensor_size, num_stages, rank)) for rank in range(tensor_size * num_stages)]


@pytest.mark.parametrize("draft", [None, [Paged(1, 8)] * 3], ids=["alone", "with a draft"])
@pytest.mark.parametrize(("tensor_size", "num_stages"), [(1, 1), (4, 1), (2, 3)])
@pytest.mark.parametrize("name", MODELS)
def test_no_two_heads_overlap_and_all_ranks_have_the_same_groups(name, tensor_size, num_stages, draft):
    engine = ranks(spec_of(MODELS[name], draft and spec_of(draft)), tensor_size, num_stages)
    for rank in engine:
        assert rank.fill().is_intact()
        assert not rank.store.as_pages()[0].any()  # the scratch page
        assert rank.layout.config.groups == engine[0].layout.config.groups


@pytest.mark.parametrize(("name", "pages"), [("uniform", [1]), ("gemma 3 27b", [26, 5])])
def test_a_block_takes_no_more_than_its_layers_need(name, pages):
    layout = CacheLayout(Shard(spec_of(MODELS[name])), BLOCK, Itemsizes(4, 4))
    assert [group.pages_per_block for group in layout.config.groups] == pages
    assert sum(pages) * layout.page_bytes == len(MODELS[name]) * 2 * BLOCK * 4 * 16 * 4


@pytest.mark.parametrize(("origin", "target"), [((1, 1), (2, 3)), ((4, 2), (1, 1)), ((2, 2), (4, 3))])
@pytest.mark.parametrize("name", MODELS)
def test_segments_carry_each_head_between_any_two_layouts(name, origin, target):
    spec = spec_of(MODELS[name])
    senders = [rank.fill() for rank in ranks(spec, *origin)]
    for receiver in ranks(spec, *target):
        wanted = held_heads(receiver.layout)
        for sender in senders:
            offered = held_heads(sender.layout)
            common = {layer: sorted({*wanted[layer]} & {*offered[layer]}) for layer in wanted.keys() & offered.keys()}
            heads = {layer: range(each[0], each[-1] + 1) for layer, each in common.items() if each}
            theirs, ours = (SegmentIndex(rank.layout, rank.store.num_pages, heads) for rank in (sender, receiver))
            receiver.store.as_segments()[ours.segments(receiver.blocks)] = sender.store.as_segments()[
                theirs.segments(sender.blocks)
            ]
            tags = ours.tags(receiver.blocks).tolist()
            assert tags == theirs.tags(sender.blocks).tolist()
            assert len(set(tags)) == len(tags)
        assert receiver.is_intact()
