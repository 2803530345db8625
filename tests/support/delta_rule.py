"""Random sequences for the gated delta rule, a scattered cache for them, and the recurrence that defines the result."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from relight.core.model import MAX_STATE_WRITES, STATE_INTERVAL
from relight.ops.layout import StateCache, StateMetadata, StateRuns
from relight.ops.settings import DeltaRuleWeights

PARTS, SEGMENTS_PER_PART = 2, 3
FIRST_STATE_SEGMENT, FIRST_TAIL_SEGMENT = 7, 1


class Run(NamedTuple):
    """One sequence's share of a step. It starts from the last state that was written at or before `start`."""

    sequence: int
    start: int
    end: int
    writes: tuple[int, ...] = ()
    rejected: int = 0  # so many of its last tokens are wrong drafts
    draft_value: float = 1.5  # what all of their inputs are


def cut(sequence, *bounds):
    """Cut a sequence at these positions, into runs that each write the last state that they complete."""
    runs = []
    for start, end in zip((0, *bounds), bounds, strict=False):
        last = end - end % STATE_INTERVAL
        runs.append(Run(sequence, start, end, (last,) if last > start else ()))
    return runs


class DeltaCase:
    """Equal arguments give equal inputs. Every byte of the cache that nothing has written is part of a NaN."""

    def __init__(self, spec, lengths, dtype, device, segment_bytes=256, num_handles=24):
        self.spec, self.dtype, self.device = spec, dtype, device
        generator = torch.Generator().manual_seed(0)
        heads = spec.kv_heads * spec.values_per_key
        self.widths = [spec.kv_heads * spec.channels, heads * spec.value_dim, heads, heads]

        def randn(*shape):
            return torch.randn(*shape, generator=generator)

        # What a sequence's tokens have in common makes its keys resemble each other.
        width = sum(self.widths)
        self.inputs = [(randn(length, width) + 0.5 * randn(width)).to(device, dtype) for length in lengths]
        weights = (
            0.5 * randn(self.widths[0], spec.conv_width).T.contiguous(),
            torch.linspace(-5, 1, heads),  # from a memory of hundreds of tokens to one of a single token
            0.5 * randn(heads),
            1 + 0.2 * randn(spec.value_dim),
        )
        self.weights = DeltaRuleWeights(*(each.to(device, dtype) for each in weights), 1e-6)

        self._state_segments = spec.kv_heads * -(-spec.state_bytes(dtype.itemsize) // segment_bytes)
        self._tail_segments = spec.kv_heads * -(-spec.tail_bytes(dtype.itemsize) // segment_bytes)
        most = max(FIRST_STATE_SEGMENT + self._state_segments, FIRST_TAIL_SEGMENT + self._tail_segments)
        pages = 1 + torch.randperm(num_handles * -(-most // (PARTS * SEGMENTS_PER_PART)), generator=generator)
        pages = pages.view(num_handles, -1)
        page_table = torch.zeros(1 + pages.numel(), pages.shape[1], dtype=torch.int32)
        page_table[pages[:, 0]] = pages.int()
        self.page_table, self._free = page_table.to(device), pages[:, 0].tolist()
        shape = PARTS, len(page_table), SEGMENTS_PER_PART, segment_bytes
        segments = torch.full(shape, 255, dtype=torch.uint8, device=device)
        self.cache = StateCache(segments, spec, FIRST_STATE_SEGMENT, FIRST_TAIL_SEGMENT)
        self.tails = [self._free.pop() for _ in lengths]
        self.states = [{0: 0} for _ in lengths]  # each sequence's handles, by position

    def arguments(self, ops, runs, padding=0):
        """Return the arguments of `gated_delta_rule` for a step, whose plan is followed by garbage in its buffer."""
        table, tokens = np.zeros((len(runs), 5 + 2 * MAX_STATE_WRITES), np.int64), []
        for row, run in zip(table, runs, strict=True):
            states = self.states[run.sequence]
            position = max(each for each in states if each <= run.start)
            row[:5] = run.start, run.end, position, states[position], self.tails[run.sequence]
            for number, written in enumerate(run.writes):
                states[written] = self._free.pop()
                row[5 + number :: MAX_STATE_WRITES] = written, states[written]
            tokens.append(self.inputs[run.sequence][run.start : run.end].clone())
            tokens[-1][run.end - run.start - run.rejected :] = run.draft_value
        tokens.append(self.inputs[0].new_full((padding, sum(self.widths)), torch.nan))
        plan = ops.plan_delta_rule(StateRuns(*table[:, :5].T, *np.split(table[:, 5:], 2, axis=1)))
        buffer = torch.from_numpy(np.concatenate([plan, np.full(64, 2**30, np.int32)])).to(self.device)
        counts = [run.end - run.start for run in runs]
        num_decodes = sum(count for count in counts if count <= ops.DECODE_TOKENS) + padding
        metadata = StateMetadata(self.page_table, buffer[: len(plan)], num_decodes)
        return *torch.cat(tokens).split(self.widths, dim=1), self.weights, self.cache, metadata

    def run(self, ops, steps, padding=0):
        """Run the steps, and return each sequence's outputs. A token that nothing computed has NaN."""
        outputs = [each.new_full((len(each), self.widths[1]), torch.nan) for each in self.inputs]
        for runs in steps:
            out = ops.gated_delta_rule(*self.arguments(ops, runs, padding))
            *parts, padded = out.split([*(run.end - run.start for run in runs), padding])
            assert not padded.any()
            for run, part in zip(runs, parts, strict=True):
                outputs[run.sequence][run.start : run.end - run.rejected] = part[: len(part) - run.rejected]
        return outputs

    def state(self, sequence, position):
        """Read a state as `StateCache` describes it: its matrices, and the inputs that the convolution needs."""
        spec = self.spec
        records = self._records(self.states[sequence][position], FIRST_STATE_SEGMENT, self._state_segments)
        matrices = records[:, : spec.matrix_bytes].view(torch.float32).reshape(-1, spec.value_dim, spec.head_dim)
        history = records[:, spec.matrix_bytes : spec.state_bytes(self.dtype.itemsize)].view(self.dtype)
        parts = history.unflatten(1, (-1, spec.channels)).tensor_split([spec.head_dim, 2 * spec.head_dim], dim=2)
        return matrices, torch.cat([part.transpose(0, 1).flatten(1) for part in parts], dim=1)

    def tail(self, sequence):
        """Return the bytes of a tail's records, without their padding."""
        records = self._records(self.tails[sequence], FIRST_TAIL_SEGMENT, self._tail_segments)
        return records[:, : self.spec.tail_bytes(self.dtype.itemsize)]

    def _records(self, handle, first, count):
        segments = self.cache.segments[:, self.page_table[handle].long()].transpose(0, 1).flatten(0, 2)
        return segments[first : first + count].view(self.spec.kv_heads, -1)

    def unwritten_segments(self):
        return (self.cache.segments == 255).all(-1)

    def recurrence(self, sequence):
        """Compute a sequence token by token in float64. Return its outputs, and its states by position."""
        spec = self.spec
        qkv, z, b, a = self.inputs[sequence].double().split(self.widths, dim=1)
        conv, a_log, dt_bias, norm = (each.double() for each in self.weights[:4])
        padded = F.pad(qkv, (0, 0, spec.conv_width - 1, 0))
        mixed = F.silu((padded.unfold(0, spec.conv_width, 1) * conv.T).sum(-1)).unflatten(1, (-1, spec.head_dim))
        q, k, v = mixed.tensor_split([spec.kv_heads, 2 * spec.kv_heads], dim=1)
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        q, k = (x.repeat_interleave(spec.values_per_key, 1) for x in (q * spec.head_dim**-0.5, k))
        beta, decay = b.sigmoid(), torch.exp(-a_log.exp() * F.softplus(a + dt_bias))
        state, states, results = v.new_zeros(v.shape[1], spec.value_dim, spec.head_dim), {}, []
        for t in range(len(v)):
            state = state * decay[t, :, None, None]
            update = beta[t, :, None] * (v[t] - (state @ k[t, ..., None])[..., 0])
            state = state + update[..., None] * k[t, :, None]
            results.append((state @ q[t, ..., None])[..., 0])
            if t + 1 in self.states[sequence]:
                states[t + 1] = state, padded[t + 1 : t + spec.conv_width]
        out = torch.stack(results)
        normed = norm * out * torch.rsqrt(out.square().mean(-1, keepdim=True) + self.weights.eps)
        return normed.flatten(1) * F.silu(z), states
