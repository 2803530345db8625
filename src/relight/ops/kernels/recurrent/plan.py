"""Lists a step's sequences on the host, once for all layers, and chooses which kernels compute each.

The plan is int32. Its header holds the numbers of sequences, of staged sequences, of their intervals, and of the
sequences' tokens. Next come the sequences, each with the fields of `Run` and then its `write_positions` and
`write_states`. Last comes the index of the sequence that each staged interval belongs to.

The sequences with the most tokens come first, and among equals those with the longest tails. So the staged ones lead,
and the decodes that write a state, which take longer, are spread evenly over the fused kernel's programs.
"""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from relight.core.model import MAX_STATE_WRITES, STATE_INTERVAL, TAIL_TOKENS
from relight.ops.kernels.paged_attention.tasks import DECODE_TOKENS
from relight.ops.layout import PlanWords, StateRuns

# The longest prefills are staged, which takes temporaries. Any others are short, and the fused kernel computes them.
MAX_STAGED = 32
NUM_SEQUENCES, NUM_STAGED, NUM_INTERVALS, NUM_TOKENS, HEADER_SIZE = map(tl.constexpr, range(5))
NUM_WRITES = tl.constexpr(MAX_STATE_WRITES)
FIRST_WRITE = tl.constexpr(7)  # where `write_positions` begins among a sequence's fields
NUM_FIELDS = tl.constexpr(FIRST_WRITE.value + 2 * MAX_STATE_WRITES)


class Run(NamedTuple):
    """One sequence's place in the step, and its fields of `StateRuns`."""

    first_token: tl.tensor
    first_interval: tl.tensor  # among the staged intervals, if the sequence is staged
    start: tl.tensor
    end: tl.tensor
    state_position: tl.tensor
    state: tl.tensor
    tail: tl.tensor
    writes: tl.tensor  # points to its `write_positions`, which its `write_states` follow


def plan_delta_rule(runs: StateRuns) -> NDArray[np.int32]:
    """Build `StateMetadata.plan` for a step's sequences on the host, once for all layers."""
    counts = runs.ends - runs.starts
    plan = np.zeros(HEADER_SIZE.value + len(counts) * NUM_FIELDS.value, np.int32)
    table = plan[HEADER_SIZE.value :].reshape(-1, NUM_FIELDS.value)
    table[:, 0] = counts.cumsum() - counts
    np.concatenate([np.array(runs[:5]).T, *runs[5:]], axis=1, out=table[:, 2:])
    num_staged = min(int(np.count_nonzero(counts > DECODE_TOKENS)), MAX_STAGED)
    plan[: HEADER_SIZE.value] = len(counts), num_staged, 0, counts.sum()
    order = (runs.state_positions - runs.starts - counts * TAIL_TOKENS).argsort()
    table[:] = table[order]
    if not num_staged:
        return plan
    num_intervals = -((runs.state_positions - runs.ends)[order[:num_staged]] // STATE_INTERVAL)
    table[:num_staged, 1] = num_intervals.cumsum() - num_intervals
    owners = np.arange(num_staged, dtype=np.int32).repeat(num_intervals)
    plan[NUM_INTERVALS.value] = len(owners)
    return np.concatenate([plan, owners])


def find_delta_rule_positions(plan: NDArray[np.int32]) -> PlanWords:
    """Find the sequences' starts and ends in a plan."""
    firsts = HEADER_SIZE.value + np.arange(plan[NUM_SEQUENCES.value]) * NUM_FIELDS.value
    return PlanWords(np.concatenate([firsts + 2, firsts + 3]), np.tile(plan[firsts], 2).astype(np.int64))


def staging_bounds(num_tokens: int) -> tuple[int, int]:
    """Return the most sequences and the most intervals that a step of so many tokens can stage."""
    num_staged = min(num_tokens // (DECODE_TOKENS + 1), MAX_STAGED)
    # A sequence's intervals also hold the tokens of its tail, and the last one may be nearly empty.
    return num_staged, (num_tokens + num_staged * (TAIL_TOKENS - 1 + STATE_INTERVAL - 1)) // STATE_INTERVAL


@triton.jit
def read_run(plan: tl.tensor, sequence: tl.tensor) -> Run:
    fields = plan + HEADER_SIZE + sequence * NUM_FIELDS
    state_position = tl.load(fields + 4)
    return Run(
        tl.load(fields),
        tl.load(fields + 1),
        tl.load(fields + 2),
        tl.load(fields + 3),
        state_position,
        tl.where(state_position > 0, tl.load(fields + 5), 0),  # so that its pages can be looked up in any case
        tl.load(fields + 6),
        fields + FIRST_WRITE,
    )


@triton.jit
def read_owner(plan: tl.tensor, interval: tl.tensor) -> tl.tensor:
    """Return the index of the sequence that a staged interval belongs to."""
    return tl.load(plan + HEADER_SIZE + tl.load(plan + NUM_SEQUENCES) * NUM_FIELDS + interval)


@triton.jit
def state_to_write(run: Run, position: tl.tensor) -> tl.tensor:
    """Return the handle of the state that a sequence writes at a position above 0, or -1 if it writes none there."""
    handle = -1
    for write in tl.static_range(NUM_WRITES):
        handle = tl.where(tl.load(run.writes + write) == position, tl.load(run.writes + NUM_WRITES + write), handle)
    return handle
