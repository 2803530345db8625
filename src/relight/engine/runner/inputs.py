"""Turns a step's chunks into a `ModelInput`: first into arrays on the host, and from those into tensors."""

import numpy as np
import torch
from torch import Tensor

from relight.core.lora import NO_SLOT
from relight.core.model import MAX_STATE_WRITES
from relight.engine.alternatives import Alternatives
from relight.engine.kv.store import Int64s, KVStore
from relight.engine.runner.attention_planner import AttentionPlanner
from relight.engine.runner.mrope import rope_shifts
from relight.engine.runner.tables import Tables
from relight.engine.scheduler.frequencies import depend_on_length
from relight.engine.step import Chunk, ChunkStates, on_device
from relight.models.base import AttentionInput, CausalLM, ModelInput, RecurrentInput
from relight.ops.layout import SharedPrefix, StateMetadata, StateRuns

# Arrays that go to the device in one copy. For a CUDA graph, only the last may vary in length.
Packet = list[np.ndarray]
POSITIONS = 2  # the number of that array, which follows the tokens and their sources
NO_PLAN = np.zeros(0, np.int32)  # in place of the plan for adapters, in a pass that has none


class InputBuilder:
    """Layers that share a block table share their slots, and `planner` says which share a plan.

    Rank 0 makes the arrays for every rank, so they cover the layers of the other pipeline stages too.
    """

    def __init__(
        self,
        model: CausalLM,
        store: KVStore,
        tables: Tables,
        *,
        is_draft: bool = False,
        decode_tokens: int = 1,  # the most that a decode has
        max_loras: int = 0,
    ) -> None:
        layout, self.max_loras = store.layout, max_loras
        self.planner = AttentionPlanner(model, store, tables, is_draft=is_draft, decode_tokens=decode_tokens)
        self._model, self._tables, self._is_draft = model, tables, is_draft
        self._block_size = layout.config.block_size
        self._has_lengths = depend_on_length(model.spec.rope)
        vision = layout.shard.spec.vision  # A draft head follows its target's positions, and a draft model its own.
        self._has_mrope = bool(vision and vision.mrope_axes and not is_draft)
        self._is_recurrent = model.spec.is_recurrent
        own_states = layout.state_places.items() if self._is_recurrent else ()
        self._state_caches = {number: store.state_cache(place) for number, place in own_states}

    def make_packets(
        self, chunks: list[Chunk], pad_to: int = 0, prefixes: list[SharedPrefix] | None = None, adapted: bool = False
    ) -> list[Packet]:
        """Make the arrays for `model_input`. Padding belongs to no sequence, and writes to the scratch page."""
        listed: list[int] = []
        for chunk in chunks:
            listed += chunk.tokens
        tokens = np.array(listed, np.int64)
        rows, counts, ends = _columns(chunks)
        token_rows = rows.repeat(counts)
        sources = np.maximum(on_device(0) - tokens, 0) * self._tables.num_rows + token_rows
        positions = np.arange(len(tokens)) + (ends - counts.cumsum()).repeat(counts)
        columns = [tokens, sources, *self._by_position(chunks, counts, token_rows, positions)]
        if self._has_mrope and (shifts := rope_shifts(chunks)) is not None:
            columns[POSITIONS] = positions + shifts
        by_token = np.zeros((len(columns), max(len(tokens), pad_to)), np.int32)
        by_token[:, : len(tokens)] = columns
        tuned_tokens = self.planner.tuned_tokens(by_token.shape[1])
        first_plan, *other_plans = self.planner.plan(rows, counts, ends, tuned_tokens, prefixes)
        if self._is_recurrent:
            other_plans.append(self._model.ops.plan_delta_rule(_state_runs(chunks, ends - counts, ends)))
        lora_plan = self._plan_lora(chunks, counts, by_token.shape[1]) if adapted else NO_PLAN
        return [[*by_token, lora_plan, first_plan], *([plan] for plan in other_plans)]

    def make_alternatives(
        self, chunks: list[Chunk], arrays: list[np.ndarray], offsets: list[int], *, sharing: bool
    ) -> Alternatives:
        """List what changes in the `arrays` of all packets, which lie at `offsets`, if the chunks move back."""
        (rows, counts, _), slacks = _columns(chunks), np.array([chunk.slack for chunk in chunks])
        token_rows, moves, back = rows.repeat(counts), slacks.repeat(counts) > 0, np.arange(1 + slacks.max())
        # Each part has the number of an array, some indices into it, a token of the step for each, and their values.
        parts: list[tuple[int, np.ndarray, np.ndarray, np.ndarray]] = []
        for chunk, first in zip(chunks, counts.cumsum() - counts, strict=True):
            if chunk.earlier:
                variants = [chunk.tokens_moved_back(min(count, chunk.slack)) for count in range(len(back))]
                own = first + np.arange(len(chunk.tokens))
                parts.append((0, own, own, np.array(variants).T))

        moving, own = [chunk for chunk in chunks if chunk.slack], np.flatnonzero(moves)
        shifts = rope_shifts(moving) if self._has_mrope else None
        unmoved = arrays[POSITIONS][own] if shifts is None else arrays[POSITIONS][own] - shifts
        positions = np.maximum(unmoved - back[:, None], 0)
        columns = self._by_position(moving, counts[slacks > 0], token_rows[own], positions)
        if shifts is not None:
            columns[0] = positions + shifts
        parts += [(number, own, own, column.T) for number, column in enumerate(columns, POSITIONS)]

        first_plan = POSITIONS + len(columns) + 1  # after the plan for adapters
        found = self.planner.find_lengths(arrays[first_plan:], sharing=sharing)
        if self._is_recurrent:
            found.append(self._model.ops.find_delta_rule_positions(arrays[-1]))
        for number, (words, tokens) in enumerate(found, first_plan):
            moved = words[moves[tokens]]
            parts.append((number, moved, tokens[moves[tokens]], arrays[number][moved, None] - back))
        return Alternatives(
            words=np.concatenate([offsets[number] + indices for number, indices, _, _ in parts]),
            rows=token_rows[np.concatenate([tokens for _, _, tokens, _ in parts])],
            values=np.concatenate([values for *_, values in parts]).ravel(),
        )

    def make_wanted_packet(self, chunks: list[Chunk], prefixes: list[SharedPrefix] | None, adapted: bool) -> Packet:
        """Make the arrays that ask for each chunk's last token alone: where those are, and their plans."""
        rows, counts, ends = _columns(chunks)
        ones = np.ones_like(counts)
        lora_plan = self._plan_lora(chunks, ones, len(chunks)) if adapted else NO_PLAN
        return [counts.cumsum(dtype=np.int32) - 1, lora_plan, *self.planner.plan(rows, ones, ends, 1, prefixes)]

    def model_input(
        self, sent: list[Tensor], num_decodes: int, sent_wanted: list[Tensor] | None = None, *, sharing: bool = False
    ) -> ModelInput:
        """Assemble a model's input from the arrays of all packets, once they are on the device.

        `sharing` says whether the packets were made with `prefixes`.
        """
        arrays = iter(sent)
        tokens, sources, positions = next(arrays), next(arrays), next(arrays)
        slots = {table: next(arrays) for table in self.planner.table_numbers}
        rope_lengths = next(arrays) if self._has_lengths else None
        lora_plan, *plans = arrays
        lora_plans = {len(tokens): lora_plan}

        tokens = torch.where(tokens < 0, self._tables.sampled.index_select(0, sources), tokens)
        if self._is_draft:  # It may lack the ids with which the target's vocabulary is padded.
            tokens.clamp_(max=self._model.spec.vocab_size - 1)
        if self._model.shard.num_stages == 1:  # Only rank 0 has the tokens in flight. A pipeline is never fed any.
            self._model.groups.tensor_parallel.broadcast(tokens)
        attention: dict[int, AttentionInput | RecurrentInput] = {}
        planner, wanted, tuned_tokens = self.planner, {}, self.planner.tuned_tokens(len(tokens))
        if self._state_caches:
            states = StateMetadata(self._tables.state_pages, plans[-1], num_decodes, tuned_tokens)
            attention |= {number: RecurrentInput(cache, states) for number, cache in self._state_caches.items()}
        if sent_wanted:
            rows, wanted_lora_plan, *wanted_plans = sent_wanted
            lora_plans[len(rows)] = wanted_lora_plan
            layers = planner.describe_layers(wanted_plans, len(rows), 1, sharing=sharing)
            wanted = {number: metadata for number, _, _, metadata in layers}
        layers = planner.describe_layers(plans, num_decodes, tuned_tokens, sharing=sharing)
        for number, cache, table, metadata in layers:
            attention[number] = AttentionInput(cache, slots[table], metadata, wanted.get(number))
        return ModelInput(
            tokens=tokens,
            positions=positions,
            attention=attention,
            wanted_rows=sent_wanted[0] if sent_wanted else None,
            rope_lengths=rope_lengths,
            lora_plans=lora_plans if lora_plan.numel() else None,
        )

    def _plan_lora(self, chunks: list[Chunk], counts: Int64s, num_rows: int) -> np.ndarray:
        slots = np.full(num_rows, NO_SLOT)
        slots[: counts.sum()] = np.repeat([chunk.lora_slot for chunk in chunks], counts)
        return self._model.ops.plan_lora(slots, self.max_loras)

    def _by_position(self, chunks: list[Chunk], counts: Int64s, token_rows: Int64s, positions: Int64s) -> list[Int64s]:
        """Return the arrays that follow from the tokens' positions, which are [..., tokens]."""
        indices, offsets = np.divmod(positions, self._block_size)
        columns = [positions]
        for table in self.planner.table_numbers:
            columns.append(self._tables.host_blocks[table][token_rows, indices] * self._block_size + offsets)
        if self._has_lengths:
            lengths = np.array([chunk.rope_length for chunk in chunks], np.int64)
            columns.append(np.maximum(lengths.repeat(counts), positions + 1))
        return columns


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
