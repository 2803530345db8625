"""Decides which attention plans a step has and which layer reads which, and makes them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relight.core.model import LayerSpec, ModelSpec, Paged
from relight.engine.kv.groups import CacheConfig
from relight.engine.kv.layout import CacheLayout, LayerPlace
from relight.engine.kv.store import Int64s, KVStore
from relight.engine.runner.prefix_finder import PrefixFinder
from relight.engine.runner.tables import Tables
from relight.engine.step import Chunk
from relight.models.base import CausalLM
from relight.ops.layout import AttentionMetadata, KVCache, PlanWords, SharedPrefix

MAX_TUNED_STEP = 128  # tokens; a larger step has so many tasks that it gains little from attention tuned for drafts


class PlanKind(NamedTuple):
    """What the layers that share a plan have in common, on one rank."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    shares_prefixes: bool


class Plans(NamedTuple):
    """The plans that a step has."""

    kinds: list[tuple[PlanKind, KVCache]]  # each with a cache that has no blocks
    layers: dict[int, tuple[KVCache, int, int]]  # each one's cache, block table and plan


class AttentionPlanner:
    """Layers whose heads have one shape share a plan.

    In a step with shared prefixes, the layers with a window have plans of their own, which know nothing of those. A
    draft head's passes share no prefix, since they may hide a key or look both ways.

    Rank 0 makes the plans for every rank, so they cover the layers of the other pipeline stages too.
    """

    def __init__(self, model: CausalLM, store: KVStore, tables: Tables, *, is_draft: bool, decode_tokens: int) -> None:
        """`decode_tokens` is the most tokens that a decode has."""
        layout = store.layout
        self._model, self._tables = model, tables
        self._decode_tokens = decode_tokens
        layers, places = dict(enumerate(model.spec.layers)), layout.draft_places if is_draft else layout.places
        self.table_numbers: Sequence[int] = layout.draft_tables if is_draft else layout.tables  # that the model uses
        if model.spec.as_head:
            layers, places = _find_head_layers(model.spec, layout)
            self.table_numbers = sorted({place.table for place in places.values()})
        self._plans = {sharing: self._list_plans(store, layers, places, sharing) for sharing in (False, True)}
        # The passes of a draft model run ahead through its drafts, and those of the next round begin before them.
        self._finder = self._make_finder(layout.config, max_lead=tables.max_drafts if is_draft else 0)
        self.can_share = self._finder is not None
        num_floats = model.ops.PREFIX_STATE_FLOATS if self.can_share else 0
        self._prefix_states = store.buffer.new_empty(num_floats, dtype=torch.float32)

    def find_prefixes(self, decodes: list[Chunk]) -> list[SharedPrefix] | None:
        """Return the prefixes that a step's decodes share, or None if the step is quicker without knowing of them."""
        return self._finder.find(decodes) if self._finder else None

    def tuned_tokens(self, num_tokens: int) -> int:
        """Return the size of a decode that attention is tuned for. A graph knows only its own number of tokens."""
        return self._decode_tokens if 1 < num_tokens <= MAX_TUNED_STEP else 1

    def plan(
        self, rows: Int64s, counts: Int64s, ends: Int64s, tuned_tokens: int, prefixes: list[SharedPrefix] | None
    ) -> list[NDArray[np.int32]]:
        """Make a step's plans, given each chunk's row, number of tokens and end."""
        plan = self._model.ops.plan_attention
        return [
            plan(rows, counts, ends, kind.num_heads, cache, tuned_tokens, prefixes if kind.shares_prefixes else None)
            for kind, cache in self._plans[prefixes is not None].kinds
        ]

    def find_lengths(self, plans: list[np.ndarray], *, sharing: bool) -> list[PlanWords]:
        """Find the words that count positions in each of a step's plans. Any arrays after the plans are left alone."""
        pairs = zip(plans, self._plans[sharing].kinds, strict=False)
        return [self._model.ops.find_attention_lengths(plan, cache) for plan, (_, cache) in pairs]

    def describe_layers(
        self, plans: list[Tensor], num_decodes: int, tuned_tokens: int, *, sharing: bool
    ) -> Iterator[tuple[int, KVCache, int, AttentionMetadata]]:
        """Yield each layer's number, cache, block table and metadata, once a step's plans are on the device."""
        kinds, layers = self._plans[sharing]
        metadata: dict[tuple[int, int], AttentionMetadata] = {}
        for number, (cache, table, plan) in layers.items():
            if (table, plan) not in metadata:
                blocks, (kind, _) = self._tables.blocks[table], kinds[plan]
                states = self._prefix_states if kind.shares_prefixes else None
                metadata[table, plan] = AttentionMetadata(blocks, plans[plan], num_decodes, tuned_tokens, states)
            yield number, cache, table, metadata[table, plan]

    def _list_plans(
        self, store: KVStore, layers: dict[int, LayerSpec], places: dict[int, LayerPlace], sharing: bool
    ) -> Plans:
        """List the plans of a step with shared prefixes, or of one without."""
        shard, spec, ops = self._model.shard, self._model.spec, self._model.ops
        caches: dict[PlanKind, KVCache] = {}

        def number_plan(layer: LayerSpec) -> int:
            assert isinstance(layer.cache, Paged)
            heads, kv_heads, head_dim = len(shard.heads(layer)), len(shard.kv_heads(layer)), layer.cache.head_dim
            cache = KVCache(*store.buffer.new_empty(2, 0, kv_heads, store.layout.config.block_size, head_dim))
            may_share = sharing and not (spec.as_head or layer.cache.window)
            kind = PlanKind(heads, kv_heads, head_dim, may_share and ops.min_saved_keys(heads, cache) < math.inf)
            caches[kind] = cache
            return list(caches).index(kind)

        numbers = {number: number_plan(layer) for number, layer in layers.items() if isinstance(layer.cache, Paged)}
        # In the model's own pass, a draft head's layers only store their keys and values, so any plan will do.
        by_layer = {
            number: (store.layer_cache(place), place.table, numbers.get(number, 0)) for number, place in places.items()
        }
        return Plans(list(caches.items()), by_layer)

    def _make_finder(self, config: CacheConfig, max_lead: int) -> PrefixFinder | None:
        """Return None if no step could save enough by its shared prefixes."""
        sharing = [(kind.num_heads, cache) for kind, cache in self._plans[True].kinds if kind.shares_prefixes]
        min_saved = min(itertools.starmap(self._model.ops.min_saved_keys, sharing), default=math.inf)
        _, num_rows, max_blocks = self._tables.host_blocks.shape
        if (num_rows - 1) * max_blocks * config.block_size < min_saved:
            return None
        groups = zip(config.groups, config.first_tables, strict=True)
        tables = [table for group, table in groups if table in self.table_numbers and not group.policy.frees_blocks]
        return PrefixFinder(self._tables.host_blocks, tables, config.block_size, min_saved, max_lead)


def _find_head_layers(head: ModelSpec, layout: CacheLayout) -> tuple[dict[int, LayerSpec], dict[int, LayerPlace]]:
    """Return a draft head's layers and their places, by the numbers under which its `ModelInput` has them."""
    layers, places, first = {}, {}, layout.shard.spec.num_layers
    for number, layer in enumerate(head.layers):
        key, source = (number, first + number) if layer.kv_source is None else (layer.kv_source, layer.kv_source)
        layers[key], places[key] = layer, layout.places[source]
    return layers, places
