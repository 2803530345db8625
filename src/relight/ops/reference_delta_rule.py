"""Gated DeltaNet in plain PyTorch, in one form for prefills, decodes and drafts.

A sequence starts from its last state, takes the tokens since then again from its tail, and goes on in intervals of
`STATE_INTERVAL` tokens at fixed positions. A state is never changed: a step writes new ones, where it is asked to.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from relight.core.model import MAX_STATE_WRITES, STATE_INTERVAL, TAIL_TOKENS
from relight.ops.layout import PlanWords, StateCache, StateMetadata, StateRuns
from relight.ops.settings import DeltaRuleWeights

L2_EPS = 1e-6  # of the norms of queries and keys
MAX_BATCH_BYTES = 2**24  # of the matrices of the sequences that are computed together
NUM_FIELDS = 6 + 2 * MAX_STATE_WRITES  # of a sequence in the plan


class _Runs(NamedTuple):
    """Some sequences' fields of `StateRuns`, and where their tokens begin in the step."""

    first_tokens: Tensor
    starts: Tensor
    ends: Tensor
    state_positions: Tensor
    states: Tensor
    tails: Tensor
    write_positions: Tensor
    write_states: Tensor


def plan_delta_rule(runs: StateRuns) -> NDArray[np.int32]:
    """Build `StateMetadata.plan` for a step's sequences on the host, once for all layers."""
    counts = runs.ends - runs.starts
    return np.column_stack([counts.cumsum() - counts, *runs]).astype(np.int32).ravel()


def find_delta_rule_positions(plan: NDArray[np.int32]) -> PlanWords:
    """Find the sequences' starts and ends in a plan from `plan_delta_rule`."""
    firsts = np.arange(0, len(plan), NUM_FIELDS)
    return PlanWords(np.concatenate([firsts + 1, firsts + 2]), np.tile(plan[firsts], 2).astype(np.int64))


def shift_tokens(x: Tensor, cache: StateCache, metadata: StateMetadata) -> Tensor:
    """Return the row of `x` that comes before each token in its sequence, and write the tails and the new states.

    The cache is that of a layer with one key head, no matrices and a convolution over two tokens. Zeros come before
    position 0. A token that belongs to no sequence gets any row.
    """
    runs, row_bytes = _read_runs(metadata.plan), x.shape[1] * x.itemsize
    states = _Records(cache.segments, metadata.page_table, cache.first_state_segment, 1, row_bytes)
    tails = _Records(cache.segments, metadata.page_table, cache.first_tail_segment, 1, TAIL_TOKENS * row_bytes)
    in_states = states.read(runs.states)[:, 0].view(x.dtype)
    in_tails = tails.read(runs.tails).view(x.dtype).unflatten(2, (TAIL_TOKENS, -1))[:, 0]
    shifts = runs.first_tokens - runs.starts  # from a position to its row of `x`

    def read(sequences: Tensor, positions: Tensor) -> Tensor:
        found = x[(positions + shifts[sequences]).clamp(min=0)]
        is_old, in_state = positions < runs.starts[sequences], positions < runs.state_positions[sequences]
        found[is_old] = in_tails[sequences, positions % TAIL_TOKENS][is_old]
        found[in_state] = in_states[sequences[in_state]]
        return found.masked_fill_(positions[:, None] < 0, 0)

    out = x.roll(1, 0)
    out[runs.first_tokens] = read(torch.arange(len(shifts), device=x.device), runs.starts - 1)
    sequences, writes = runs.write_positions.nonzero().T
    last_rows = read(sequences, runs.write_positions[sequences, writes] - 1)
    states.write(runs.write_states[sequences, writes], last_rows[:, None].view(torch.uint8))
    positions = runs.ends[:, None] - 1 - torch.arange(TAIL_TOKENS, device=x.device)
    sequences, indices = (positions >= runs.starts[:, None]).nonzero().T
    positions = positions[sequences, indices]
    in_tails[sequences, positions % TAIL_TOKENS] = x[positions + shifts[sequences]]
    tails.write(runs.tails, in_tails.flatten(1)[:, None].view(torch.uint8))
    return out


def gated_delta_rule(
    qkv: Tensor,  # [tokens, channels]: all queries, then all keys, then all values, before the convolution
    z: Tensor,  # [tokens, value heads * value_dim]: the output's gate
    b: Tensor,  # [tokens, value heads]: beta is its sigmoid
    a: Tensor,  # [tokens, value heads]: the decay's input
    weights: DeltaRuleWeights,
    cache: StateCache,
    metadata: StateMetadata,
) -> Tensor:
    """Apply the convolution, the gated delta rule and the gated norm, and write the tails and the new states.

    The four inputs may be views of wider tensors, as long as each token's features are contiguous. The result has the
    shape of `z`. A token that belongs to no sequence gets zeros.
    """
    spec = cache.spec
    key_heads = b.shape[1] // spec.values_per_key
    inputs, conv = _by_key_head(qkv, key_heads, spec.head_dim), _by_key_head(weights.conv, key_heads, spec.head_dim)
    gates = torch.cat([b.unflatten(1, (key_heads, -1)), a.unflatten(1, (key_heads, -1))], dim=2)
    out = qkv.new_zeros(len(qkv), b.shape[1], spec.value_dim, dtype=torch.float32)
    runs = _read_runs(metadata.plan)
    num_intervals = (runs.ends - runs.state_positions + STATE_INTERVAL - 1) // STATE_INTERVAL
    batch_size = max(MAX_BATCH_BYTES // (key_heads * spec.matrix_bytes), 1)
    for count in num_intervals.unique().tolist():
        for members in (num_intervals == count).nonzero()[:, 0].split(batch_size):
            batch = _Batch(_Runs(*(each[members] for each in runs)), count, cache, metadata.page_table, inputs)
            batch.compute(out, inputs, gates, conv, weights)
    out = out.to(z.dtype).float()
    normed = weights.norm * (out * torch.rsqrt(out.square().mean(-1, keepdim=True) + weights.eps)).to(z.dtype)
    gated = (normed.flatten(1) * F.silu(z.float())).to(z.dtype)
    gated[int((runs.ends - runs.starts).sum()) :] = 0  # padding, whose gates may be NaN
    return gated


def _read_runs(plan: Tensor) -> _Runs:
    fields = plan.view(-1, NUM_FIELDS).long()
    return _Runs(*fields[:, :6].T, *fields[:, 6:].chunk(2, dim=1))


def _by_key_head(x: Tensor, key_heads: int, head_dim: int) -> Tensor:
    """Reorder [n, channels of all heads] into [n, key heads, channels of one]."""
    parts = x.tensor_split([key_heads * head_dim, 2 * key_heads * head_dim], dim=1)
    return torch.cat([part.unflatten(1, (key_heads, -1)) for part in parts], dim=2)


class _Batch:
    """Sequences that span equally many intervals, counted from their states."""

    def __init__(self, runs: _Runs, num_intervals: int, cache: StateCache, page_table: Tensor, inputs: Tensor) -> None:
        self._runs, self._spec, self._dtype = runs, cache.spec, inputs.dtype
        key_heads, itemsize = inputs.shape[1], inputs.itemsize
        state_bytes, tail_bytes = cache.spec.state_bytes(itemsize), cache.spec.tail_bytes(itemsize)
        self._states = _Records(cache.segments, page_table, cache.first_state_segment, key_heads, state_bytes)
        self._tails = _Records(cache.segments, page_table, cache.first_tail_segment, key_heads, tail_bytes)
        offsets = torch.arange(num_intervals * STATE_INTERVAL, device=inputs.device)
        self._positions = runs.state_positions[:, None] + offsets  # [sequences, tokens], like the next two
        self._is_old = self._positions < runs.starts[:, None]
        self._is_new = ~self._is_old & (self._positions < runs.ends[:, None])
        self._new_tokens = (self._positions + (runs.first_tokens - runs.starts)[:, None])[self._is_new]

    def compute(self, out: Tensor, inputs: Tensor, gates: Tensor, conv: Tensor, weights: DeltaRuleWeights) -> None:
        """Fill these sequences' tokens of `out` with the delta rule's results, before their norm."""
        runs, spec = self._runs, self._spec
        state, history = self._read_state()
        inputs, gates = self._through_tail(inputs, gates)
        inputs = torch.cat([history, inputs], dim=1)  # [sequences, tokens, key heads, channels]
        num_tokens = gates.shape[1]
        mixed = sum(inputs[:, tap : tap + num_tokens].float() * conv[tap].float() for tap in range(spec.conv_width))
        mixed = F.silu(torch.as_tensor(mixed).to(self._dtype)).float().transpose(1, 2)

        # From here on, a tensor is [sequences, key heads, values_per_key or 1, tokens, features].
        q, k = (_l2_norm(x)[:, :, None] for x in mixed[..., : 2 * spec.head_dim].chunk(2, dim=-1))
        v = mixed[..., 2 * spec.head_dim :].unflatten(-1, (-1, spec.value_dim)).transpose(2, 3)
        b, a = gates.permute(0, 2, 3, 1)[..., None].chunk(2, dim=2)
        rate, bias = (x.float().view(*a.shape[1:3], 1, 1) for x in (weights.a_log, weights.dt_bias))
        beta, log_decay = b.sigmoid().float(), -rate.exp() * F.softplus(a.float() + bias)

        results, written = [], set(((runs.write_positions - runs.state_positions[:, None]).flatten()).tolist())
        for number, interval in enumerate(_solve_intervals(q * spec.head_dim**-0.5, k, v, beta, log_decay)):
            result, state = interval.advance(state)
            results.append(result)
            if (done := (number + 1) * STATE_INTERVAL) in written:
                self._write_state(done, state, inputs[:, done : done + spec.conv_width - 1])
        out[self._new_tokens] = torch.cat(results, dim=3).flatten(1, 2).transpose(1, 2)[self._is_new]

    def _read_state(self) -> tuple[Tensor, Tensor]:
        """Return the matrices, and the convolution's inputs as [sequences, tokens, key heads, channels]."""
        spec, records = self._spec, self._states.read(self._runs.states)
        records[self._runs.state_positions == 0] = 0
        matrices = records[..., : spec.matrix_bytes].view(torch.float32)
        history = records[..., spec.matrix_bytes :].view(self._dtype).unflatten(2, (-1, spec.channels))
        return matrices.unflatten(2, (-1, spec.value_dim, spec.head_dim)), history.transpose(1, 2)

    def _write_state(self, offset: int, matrices: Tensor, history: Tensor) -> None:
        """Store the state `offset` tokens after the first, for the sequences that ask for it."""
        runs = self._runs
        sequences, writes = (runs.write_positions == runs.state_positions[:, None] + offset).nonzero().T
        parts = [part[sequences].flatten(2).view(torch.uint8) for part in (matrices, history.transpose(1, 2))]
        self._states.write(runs.write_states[sequences, writes], torch.cat(parts, dim=2))

    def _through_tail(self, *step_inputs: Tensor) -> list[Tensor]:
        """Lay out the tail's tokens and the step's, with zeros after them. Store the step's last ones in the tail."""
        records = self._tails.read(self._runs.tails)
        sizes = [TAIL_TOKENS * each.shape[2] for each in step_inputs]
        sequences = torch.arange(len(records), device=records.device)[:, None].expand_as(self._positions)
        indices = self._positions % TAIL_TOKENS
        is_stored = self._is_new & (self._positions >= self._runs.ends[:, None] - TAIL_TOKENS)
        laid_out = []
        for new, part in zip(step_inputs, records.view(self._dtype).split(sizes, dim=2), strict=True):
            tail = part.unflatten(2, (TAIL_TOKENS, -1)).transpose(1, 2)
            tokens = new.new_zeros(*self._positions.shape, *new.shape[1:])
            tokens[self._is_old] = tail[sequences[self._is_old], indices[self._is_old]]
            tokens[self._is_new] = new[self._new_tokens]
            tail[sequences[is_stored], indices[is_stored]] = tokens[is_stored]
            laid_out.append(tokens)
        self._tails.write(self._runs.tails, records)
        return laid_out


class _Records:
    """One layer's records in states or in tails, as [handles, key heads, bytes]."""

    def __init__(self, segments: Tensor, page_table: Tensor, first: int, key_heads: int, num_bytes: int) -> None:
        num_parts, num_pages, per_part, self._segment_bytes = segments.shape
        self._segments, self._page_table, self._num_bytes = segments.flatten(0, 2), page_table, num_bytes
        self._per_part, per_record = per_part, -(-num_bytes // self._segment_bytes)
        numbers = first + torch.arange(key_heads * per_record, device=segments.device).view(key_heads, -1)
        self._page_numbers, within = numbers // (num_parts * per_part), numbers % (num_parts * per_part)
        self._offsets = within // per_part * num_pages * per_part + within % per_part

    def read(self, handles: Tensor) -> Tensor:
        indices = self._indices(handles)
        found = self._segments.index_select(0, indices.flatten())
        return found.view(*indices.shape[:2], indices.shape[2] * self._segment_bytes)[..., : self._num_bytes]

    def write(self, handles: Tensor, records: Tensor) -> None:
        padded = F.pad(records, (0, -self._num_bytes % self._segment_bytes)).reshape(-1, self._segment_bytes)
        self._segments.view(torch.int64).index_copy_(0, self._indices(handles).flatten(), padded.view(torch.int64))

    def _indices(self, handles: Tensor) -> Tensor:
        return self._page_table[handles].long()[:, self._page_numbers] * self._per_part + self._offsets


def _l2_norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS)


class _Interval(NamedTuple):
    """All of one interval that does not depend on the state before it."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    solved: Tensor  # [tokens, tokens]: turns what the state fails to predict of the values into the updates
    scores: Tensor  # [tokens, tokens]: how much each query reads of each update
    log_fade: Tensor  # [tokens, 1]: the decay from the interval's start up to and including each token

    def advance(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the interval's results, and the state after it."""
        fade, whole = self.log_fade.exp(), self.log_fade[..., -1:, :]
        updates = self.solved @ (self.values - self.keys @ state.mT * fade)
        results = self.queries @ state.mT * fade + self.scores @ updates
        return results, state * whole.exp() + (updates * (whole - self.log_fade).exp()).mT @ self.keys


def _solve_intervals(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> list[_Interval]:
    q, k, v, beta, log_decay = (x.unflatten(3, (-1, STATE_INTERVAL)) for x in (q, k, v, beta, log_decay))
    log_fade = log_decay.cumsum(-2)
    is_causal = torch.ones(STATE_INTERVAL, STATE_INTERVAL, dtype=torch.bool, device=q.device).tril()
    between = torch.where(is_causal, log_fade - log_fade.mT, -torch.inf).exp()
    system = (k @ k.mT * between * beta).tril(-1)
    solved = torch.linalg.solve_triangular(system, torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True)
    fields = q, k, v, solved, (q @ k.mT * between).tril(), log_fade
    return [_Interval(*each) for each in zip(*(field.unbind(3) for field in fields), strict=True)]
