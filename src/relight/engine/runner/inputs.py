"""Turns a step's chunks into a `ModelInput`: first into arrays on the host, and from those into tensors."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relight.core.model import MAX_STATE_WRITES, LayerSpec, Paged
from relight.engine.kv.groups import CacheConfig
from relight.engine.kv.layout import LayerPlace
from relight.engine.kv.store import KVStore
from relight.engine.runner.prefix_finder import PrefixFinder
from relight.engine.runner.tables import Tables
from relight.engine.scheduler.frequencies import depend_on_length
from relight.engine.step import Chunk, ChunkStates, on_device
from relight.models.base import AttentionInput, CausalLM, ModelInput, RecurrentInput
from relight.ops.layout import AttentionMetadata, KVCache, SharedPrefix, StateMetadata, StateRuns

# Arrays that go to the device in one copy. For a CUDA graph, only the last may vary in length.
Packet = list[np.ndarray]
Int64s = NDArray[np.int64]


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


class InputBuilder:
    """Layers that share a block table share their slots, and layers whose heads have one shape share a plan.

    In a step with shared prefixes, the layers with a window have plans of their own, which know nothing of those.

    Rank 0 makes the arrays for every rank, so they cover the layers of the other pipeline stages too.
    """

    def __init__(self, model: CausalLM, store: KVStore, tables: Tables, *, is_draft: bool = False) -> None:
        layout = store.layout
        self._model, self._tables = model, tables
        self._block_size = layout.config.block_size
        self._has_lengths = depend_on_length(model.spec.rope)
        self._table_numbers = layout.draft_tables if is_draft else layout.tables
        places = layout.draft_places if is_draft else layout.places
        self._plans = {sharing: self._list_plans(store, places, sharing) for sharing in (False, True)}
        self._finder = self._make_finder(layout.config)
        self.can_share = self._finder is not None
        num_floats = model.ops.PREFIX_STATE_FLOATS if self.can_share else 0
        self._prefix_states = store.buffer.new_empty(num_floats, dtype=torch.float32)
        self._is_recurrent = model.spec.is_recurrent
        own_states = layout.state_places.items() if self._is_recurrent else ()
        self._state_caches = {number: store.state_cache(place) for number, place in own_states}

    def find_prefixes(self, decodes: list[Chunk]) -> list[SharedPrefix] | None:
        """Return the prefixes that a step's decodes share, or None if the step is quicker without knowing of them."""
        return self._finder.find(decodes) if self._finder else None

    def make_packets(
        self, chunks: list[Chunk], pad_to: int = 0, prefixes: list[SharedPrefix] | None = None
    ) -> list[Packet]:
        """Make the arrays for `model_input`. Padding belongs to no sequence, and writes to the scratch page."""
        listed: list[int] = []
        for chunk in chunks:
            listed += chunk.tokens
        # A draft model may lack the ids with which the target's vocabulary is padded.
        tokens = np.minimum(np.array(listed, np.int64), self._model.spec.vocab_size - 1)
        rows, counts, ends = _columns(chunks)
        token_rows = rows.repeat(counts)
        sources = np.maximum(on_device(0) - tokens, 0) * self._tables.num_rows + token_rows
        positions = np.arange(len(tokens)) + (ends - counts.cumsum()).repeat(counts)
        indices, offsets = np.divmod(positions, self._block_size)
        columns = [tokens, sources, positions]
        for table in self._table_numbers:
            columns.append(self._tables.host_blocks[table][token_rows, indices] * self._block_size + offsets)
        if self._has_lengths:
            lengths = np.array([chunk.rope_length for chunk in chunks], np.int64)
            columns.append(np.maximum(lengths.repeat(counts), positions + 1))
        by_token = np.zeros((len(columns), max(len(tokens), pad_to)), np.int32)
        by_token[:, : len(tokens)] = columns
        first_plan, *other_plans = self._plan(rows, counts, ends, prefixes)
        if self._is_recurrent:
            other_plans.append(self._model.ops.plan_delta_rule(_state_runs(chunks, ends - counts, ends)))
        return [[*by_token, first_plan], *([plan] for plan in other_plans)]

    def make_wanted_packet(self, chunks: list[Chunk], prefixes: list[SharedPrefix] | None) -> Packet:
        """Make the arrays that ask for each chunk's last token alone: where those are, and their plans."""
        rows, counts, ends = _columns(chunks)
        return [counts.cumsum(dtype=np.int32) - 1, *self._plan(rows, np.ones_like(counts), ends, prefixes)]

    def model_input(
        self, sent: list[Tensor], num_decodes: int, sent_wanted: list[Tensor] | None = None, *, sharing: bool = False
    ) -> ModelInput:
        """Assemble a model's input from the arrays of all packets, once they are on the device.

        `sharing` says whether the packets were made with `prefixes`.
        """
        arrays = iter(sent)
        tokens, sources, positions = next(arrays), next(arrays), next(arrays)
        slots = {table: next(arrays) for table in self._table_numbers}
        rope_lengths = next(arrays) if self._has_lengths else None
        plans = list(arrays)
        wanted_rows, wanted_plans = (sent_wanted[0], sent_wanted[1:]) if sent_wanted else (None, [])

        tokens = torch.where(tokens < 0, self._tables.sampled.index_select(0, sources), tokens)
        if self._model.shard.num_stages == 1:  # Only rank 0 has the tokens in flight. A pipeline is never fed any.
            self._model.groups.tensor_parallel.broadcast(tokens)
        metadata: dict[tuple[int, int], tuple[AttentionMetadata, AttentionMetadata | None]] = {}
        attention: dict[int, AttentionInput | RecurrentInput] = {}
        if self._state_caches:
            states = StateMetadata(self._tables.state_pages, plans[-1], num_decodes)
            attention |= {number: RecurrentInput(cache, states) for number, cache in self._state_caches.items()}
        kinds, layers = self._plans[sharing]
        for number, (cache, table, plan) in layers.items():
            if (table, plan) not in metadata:
                blocks, wanted = self._tables.blocks[table], None
                prefix_states = self._prefix_states if kinds[plan][0].shares_prefixes else None
                if wanted_rows is not None:
                    wanted = AttentionMetadata(blocks, wanted_plans[plan], len(wanted_rows), prefix_states)
                metadata[table, plan] = AttentionMetadata(blocks, plans[plan], num_decodes, prefix_states), wanted
            attention[number] = AttentionInput(cache, slots[table], *metadata[table, plan])
        return ModelInput(
            tokens=tokens, positions=positions, attention=attention, wanted_rows=wanted_rows, rope_lengths=rope_lengths
        )

    def _list_plans(self, store: KVStore, places: dict[int, LayerPlace], sharing: bool) -> Plans:
        """List the plans of a step with shared prefixes, or of one without."""
        shard, spec, ops = self._model.shard, self._model.spec, self._model.ops
        caches: dict[PlanKind, KVCache] = {}

        def number_plan(layer: LayerSpec) -> int:
            assert isinstance(layer.cache, Paged)
            heads, kv_heads, head_dim = len(shard.heads(layer)), len(shard.kv_heads(layer)), layer.cache.head_dim
            cache = KVCache(*store.buffer.new_empty(2, 0, kv_heads, self._block_size, head_dim))
            shares = sharing and not layer.cache.window and ops.min_saved_keys(heads, cache) < math.inf
            kind = PlanKind(heads, kv_heads, head_dim, shares)
            caches[kind] = cache
            return list(caches).index(kind)

        numbers = {
            number: number_plan(layer) for number, layer in enumerate(spec.layers) if isinstance(layer.cache, Paged)
        }
        layers = {number: (store.layer_cache(place), place.table, numbers[number]) for number, place in places.items()}
        return Plans(list(caches.items()), layers)

    def _make_finder(self, config: CacheConfig) -> PrefixFinder | None:
        """Return None if no step could save enough by its shared prefixes."""
        sharing = [(kind.num_heads, cache) for kind, cache in self._plans[True].kinds if kind.shares_prefixes]
        min_saved = min(itertools.starmap(self._model.ops.min_saved_keys, sharing), default=math.inf)
        _, num_rows, max_blocks = self._tables.host_blocks.shape
        if (num_rows - 1) * max_blocks * self._block_size < min_saved:
            return None
        groups = zip(config.groups, config.first_tables, strict=True)
        tables = [table for group, table in groups if table in self._table_numbers and not group.policy.frees_blocks]
        return PrefixFinder(self._tables.host_blocks, tables, self._block_size, min_saved)

    def _plan(
        self, rows: Int64s, counts: Int64s, ends: Int64s, prefixes: list[SharedPrefix] | None
    ) -> list[NDArray[np.int32]]:
        plan = self._model.ops.plan_attention
        return [
            plan(rows, counts, ends, kind.num_heads, cache, prefixes if kind.shares_prefixes else None)
            for kind, cache in self._plans[prefixes is not None].kinds
        ]


def _columns(chunks: list[Chunk]) -> tuple[Int64s, Int64s, Int64s]:
    """Return each chunk's row, number of tokens and end."""
    rows = np.array([chunk.row for chunk in chunks], np.int64)
    ends = np.array([chunk.end for chunk in chunks], np.int64)
    return rows, ends - np.array([chunk.start for chunk in chunks], np.int64), ends


def _state_runs(chunks: list[Chunk], starts: Int64s, ends: Int64s) -> StateRuns:
    """Describe the chunks' states. A warm-up's chunks have none, and use the scratch page as their tail."""
    states = [chunk.states or ChunkStates() for chunk in chunks]
    read = np.array([(each.position, each.state, each.tail) for each in states], np.int64).reshape(-1, 3)
    writes = np.zeros((len(chunks), MAX_STATE_WRITES, 2), np.int64)
    for number, each in enumerate(states):
        if each.writes:
            writes[number, : len(each.writes)] = each.writes
    return StateRuns(starts, ends, read[:, 0], read[:, 1], read[:, 2], writes[..., 0], writes[..., 1])
