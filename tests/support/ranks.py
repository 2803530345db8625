"""A model's ranks as threads of the test's process, which run a few steps without an engine."""

import contextlib
import dataclasses
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from relight.core.model import MAX_STATE_WRITES, STATE_INTERVAL, Recurrent
from relight.core.options import EngineOptions
from relight.engine.startup.device import choose_platform
from relight.engine.startup.model import BlankModel
from relight.front.checkpoint.config import describe_model
from relight.models.base import AttentionInput, ModelInput, RecurrentInput
from relight.ops.layout import AttentionMetadata, KVCache, StateCache, StateMetadata, StateRuns
from tests.support.checkpoints import ids

BLOCK_SIZE = 64
LENGTHS = 20, 42  # of two prompts; the second is longer than the families' windows
# Each step's starts and ends in the two sequences, and whether only its last tokens are wanted: the first halves of the
# prompts, the rest, and a decode.
STEPS = [((0, 0), (10, 21), False), ((10, 21), LENGTHS, True), (LENGTHS, (21, 43), False)]
SEGMENT_BYTES = 2048
_turn = threading.Lock()  # one rank runs at a time, since Triton's interpreter has global state


class ThreadGroup:
    """One rank's view of a group. It holds its callers to the terms of `ProcessGroup`."""

    def __init__(self, place, posts, barrier):
        self._place, self._posts, self._barrier = place, posts, barrier

    def _exchange(self, call, x):
        assert x.is_contiguous()
        self._posts[self._place] = (call, x.shape, x.dtype), x.clone()
        _turn.release()
        try:
            self._barrier.wait()
            calls, tensors = zip(*self._posts, strict=True)
            self._barrier.wait()
        finally:
            _turn.acquire()
        assert len(set(calls)) == 1, calls
        return torch.stack(tensors)

    def all_reduce(self, x):
        return x.copy_(self._exchange("all_reduce", x).sum(0))

    def broadcast(self, x):
        return x.copy_(self._exchange("broadcast", x)[0])

    def all_gather(self, x):
        return self._exchange("all_gather", x)


def allocator(device):
    """Its memory is full of ones, which are NaN in every type of float."""

    def allocate(blanks):
        memory = [torch.full((each.nbytes,), 255, dtype=torch.uint8, device=device) for each in blanks]
        return [raw.view(each.dtype).view(each.shape) for raw, each in zip(memory, blanks, strict=True)]

    return allocate


class Ranks:
    """`platform` changes fields of the one that the options choose. `schedule` has steps like those of `STEPS`."""

    @torch.inference_mode()
    def __init__(self, folder, tensor=1, stages=1, *, platform=None, schedule=STEPS, **options):
        self._schedule = schedule
        self._lay_out(schedule[-1][1])
        sizes = {"tensor_parallel_size": tensor, "pipeline_parallel_size": stages}
        options = EngineOptions(str(folder), **{"device": "cpu"} | sizes | options)
        spec = describe_model(folder, options.hf_overrides)
        self.platform = dataclasses.replace(choose_platform(options, spec, []), **platform or {})
        self.blanks = [BlankModel(options, spec, self.platform, rank=rank) for rank in range(tensor * stages)]
        self.models = [blank.model for blank in self.blanks]
        for blank in self.blanks:
            blank.load(allocator(self.platform.device))

    def _lay_out(self, lengths):
        """Give each sequence blocks of its own, and a page for its tail and for each state. 0 is the scratch one."""
        self._blocks = 1 + np.arange(len(lengths) * -(-max(lengths) // BLOCK_SIZE)).reshape(len(lengths), -1)
        self._handles = 1 + np.arange(len(lengths) * (1 + max(lengths) // STATE_INTERVAL)).reshape(len(lengths), -1)

    def logits(self):
        """Run the schedule on all ranks, and return the logits, which every rank of the last stage must have alike."""
        barriers = self._connect()

        def run(model):
            try:
                with _turn:
                    return self.steps(model)
            except BaseException:
                for barrier in barriers:
                    barrier.abort()
                raise

        with ThreadPoolExecutor(len(self.models)) as pool:
            futures = [pool.submit(run, model) for model in self.models]
        for future in futures:  # the cause first
            with contextlib.suppress(threading.BrokenBarrierError):
                future.result()
        first, *others = [logits for future in futures if (logits := future.result()) is not None]
        assert first.isfinite().all()
        assert all(torch.equal(first, other) for other in others)
        return first

    def _connect(self):
        size, barriers = self.models[0].shard.tensor_size, []

        def group(count):
            barriers.append(threading.Barrier(count, timeout=300))
            posts = [None] * count
            return [ThreadGroup(place, posts, barriers[-1]) for place in range(count)]

        for first in range(0, len(self.models), size):
            for model, view in zip(self.models[first:], group(size), strict=False):
                model.groups.tensor_parallel = view
        for later, earlier in zip(self.models, self.models[size:], strict=False):
            earlier.groups.next_stage, later.groups.previous_stage = group(2)
        return barriers

    @torch.inference_mode()
    def steps(self, model):
        """Run the schedule on one rank, and return its logits if it has the head."""
        caches, logits = self.caches(model), []
        for starts, ends, only_ends in self._schedule:
            inputs = self.model_input(model, caches, np.array(starts), np.array(ends), only_ends=only_ends)
            hidden = model(inputs).hidden_states
            if model.shard.is_last:
                logits.append(model.logits(hidden))
                assert logits[-1].is_contiguous()
            else:
                assert hidden.isfinite().all()
        return torch.cat(logits) if logits else None

    def caches(self, model):
        """Make a cache full of NaN for each of the rank's layers."""
        caches = {}
        for number in model.shard.layers:
            layer = model.spec.layers[number]
            if isinstance(layer.cache, Recurrent):
                caches[number] = self._state_cache(layer.cache, len(model.shard.kv_heads(layer)))
                continue
            shape = 2, 1 + self._blocks.size, len(model.shard.kv_heads(layer)), BLOCK_SIZE, layer.cache.head_dim
            cache = torch.full(shape, torch.nan, device=self.platform.device).to(self.platform.cache_dtype)
            caches[number] = KVCache(*cache)
        return caches

    def _state_cache(self, spec, key_heads):
        """Make a cache in which one page holds a state or a tail."""
        itemsize = self.platform.dtype.itemsize
        per_record = -(-max(spec.state_bytes(itemsize), spec.tail_bytes(itemsize)) // SEGMENT_BYTES)
        shape = 1, 1 + self._handles.size, key_heads * per_record, SEGMENT_BYTES
        return StateCache(torch.full(shape, 255, dtype=torch.uint8, device=self.platform.device), spec, 0, 0)

    def model_input(self, model, caches, starts, ends, *, only_ends=False):
        def sent(values):
            return torch.as_tensor(np.array(values), dtype=torch.int32, device=self.platform.device)

        def num_decodes(counts):
            return int(counts[counts <= model.ops.DECODE_TOKENS].sum())

        def metadata(number, counts):
            heads = len(model.shard.heads(model.spec.layers[number]))
            plan = model.ops.plan_attention(rows, counts, ends, heads, caches[number])
            return AttentionMetadata(sent(self._blocks), sent(plan), num_decodes(counts))

        rows, counts = np.arange(len(ends)), ends - starts
        positions = np.concatenate([np.arange(start, end) for start, end in zip(starts, ends, strict=True)])
        slots = sent(self._blocks[rows.repeat(counts), positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE)
        attention = {}
        for number, cache in caches.items():
            if isinstance(cache, StateCache):
                plan = model.ops.plan_delta_rule(_state_runs(self._handles, starts, ends))
                page_table = sent(np.arange(1 + self._handles.size)[:, None])
                attention[number] = RecurrentInput(cache, StateMetadata(page_table, sent(plan), num_decodes(counts)))
                continue
            wanted_metadata = metadata(number, np.ones_like(counts)) if only_ends else None
            attention[number] = AttentionInput(cache, slots, metadata(number, counts), wanted_metadata)
        return ModelInput(
            tokens=sent(_step_tokens(len(positions), model.spec.vocab_size)),
            positions=sent(positions),
            attention=attention,
            wanted_rows=sent(counts.cumsum() - 1) if only_ends else None,
        )


def _state_runs(handles, starts, ends):
    """Each sequence writes the last state that it completes. Its first handle is its tail's: state 0 needs none."""
    tails = handles[:, 0]
    first, last = starts // STATE_INTERVAL, ends // STATE_INTERVAL
    write_positions, write_states = np.zeros((2, len(ends), MAX_STATE_WRITES), np.int64)
    write_positions[:, 0] = np.where(last > first, last * STATE_INTERVAL, 0)
    write_states[:, 0] = np.where(last > first, tails + last, 0)
    return StateRuns(
        starts, ends, first * STATE_INTERVAL, np.where(first, tails + first, 0), tails, write_positions, write_states
    )


def _step_tokens(count, vocab):
    """Return a step's tokens, which begin with the lowest id and the highest."""
    return [0, vocab - 1, *(token % vocab for token in ids(count, vocab=2**20))][:count]


def expected_logits(logits_of, vocab, schedule=STEPS):
    """Return what `Ranks.logits` should be, given a function from a sequence's tokens to the logits at each."""
    sequences, wanted = [[] for _ in schedule[0][0]], []
    for starts, ends, only_ends in schedule:
        tokens = iter(_step_tokens(sum(ends) - sum(starts), vocab))
        for number, (start, end) in enumerate(zip(starts, ends, strict=True)):
            sequences[number] += itertools.islice(tokens, end - start)
            wanted.append((number, slice(end - 1 if only_ends else start, end)))
    logits = [logits_of(sequence) for sequence in sequences]
    return torch.cat([logits[number][rows] for number, rows in wanted])


def check_equals_whole(folder, splits, *, tolerance=1e-4, **options):
    """`splits` has (tensor size, stages) for each. Returns the last one's ranks."""
    expected = Ranks(folder, **options).logits()
    for tensor, stages in splits:
        ranks = Ranks(folder, tensor, stages, **options)
        error = float((ranks.logits() - expected).abs().max() / expected.std())
        assert error <= (tolerance if tensor > 1 else 0), f"tensor {tensor}, {stages} stages: off by {error:.1e}"
    return ranks
