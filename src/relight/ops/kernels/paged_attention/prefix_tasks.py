"""Plans the attention of decodes over the prefixes that they share, so that those keys are read once for many.

A *prefix task* takes the tokens of several sequences, its *members*, through one partition of their shared keys, and
stores each member's softmax state. A decode merges its states in order, and goes on with its own keys. Every operation
is one that the decode would have made alone, so the bits are the same:

- A whole partition leaves a *closed* state. A task that begins at key 0 may take several partitions and merge them,
  since that is how the merging of all of them begins.
- Where a prefix ends within a partition, it leaves an *open* state, which has the partial sums too. The decode takes
  the rest of that partition into it. A longer prefix begins such a partition again, so that no task waits for another.

The host deals the tasks to *lanes*, each of which has one program for each KV head. Its tables follow the step's task
table, whose first entry has their offsets in its fields 2 to 5:

- the lanes: the index of each one's first task, and then the number of tasks
- the tasks: the fields of `_Task`
- the members: `token`, `position` and `first_state`, in an order that keeps those of each prefix together
- the decode tokens: `shared_len`, `first_state`, `num_closed` and `is_open`
"""

import bisect
import functools
import heapq
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from relight.ops.kernels.paged_attention.tasks import partition_starts
from relight.ops.layout import PlanWords, SharedPrefix

# These are all that can be tuned. None of them changes a result.
PREFIX_STATE_FLOATS = 24 * 2**20  # for the states of one step
MIN_SAVED_ELEMENTS = 2**25  # of a layer's keys; reading fewer again is quicker than one more kernel
TASK_OVERHEAD = 160  # the keys that a program could take in the time that it needs to begin and end a task
FIRST_TASK_SHARE = 1.0  # of a lane's work, for a task that begins at key 0; a longer one leaves fewer states
DETACH_RATIO = 4  # a prefix that is this many times as long as its parent reads those keys again, for fewer states
MERGED_FLOATS = tl.constexpr(8192)  # of closed states, that a decode loads at once
OWN_PREFETCH_TILES = tl.constexpr(1)  # of its own keys, that a decode prefetches before it merges those states

# A state is `acc` as the kernels hold it, and then room for the partial sums, `row_max`, `row_sum` and padding.
ROW_MAX, ROW_SUM, STATE_EXTRA = tl.constexpr(32), tl.constexpr(33), tl.constexpr(48)


class Capacity(NamedTuple):
    """What the GPU and the shape of the heads allow."""

    tokens_per_task: int
    num_lanes: int
    num_states: int
    padded_dim: int


class PrefixPlan(NamedTuple):
    shared_lens: NDArray[np.int64]  # [decode tokens]: the keys that prefix tasks take for each
    tables: list[NDArray[np.int64]]

    def append_to(self, task_table: NDArray[np.int32]) -> NDArray[np.int32]:
        """Return a step's task table with these tables after it."""
        joined = np.concatenate([task_table, *self.tables], dtype=np.int32)
        joined[2:6] = list(itertools.accumulate(map(len, self.tables[:-1]), initial=len(task_table)))
        return joined


class _Group(NamedTuple):
    """A prefix's members. Those that share no longer prefix are its own, and come first."""

    length: int
    parent_length: int  # 0 if it has no parent
    root_length: int
    table_row: int
    first_member: int
    num_own: int
    num_members: int


class _Task(NamedTuple):
    first_member: int
    num_members: int
    table_row: int
    kv_start: int
    kv_end: int
    state: int  # which of each member's states it makes
    is_open: int


class _Schedule(NamedTuple):
    lanes: NDArray[np.int64]
    tasks: NDArray[np.int64]
    members: NDArray[np.int64]  # [members, 4]: each one's entry among the decode tokens


def plan(
    prefixes: Sequence[SharedPrefix],
    table_rows: NDArray[np.int64],  # [decodes]
    query_lens: NDArray[np.int64],
    seq_lens: NDArray[np.int64],
    capacity: Capacity,
) -> PrefixPlan:
    """Build the tables for a step's decodes. Those whose states find no room share nothing."""
    starts = _list_starts(capacity.padded_dim)
    if seq_lens.max(initial=0) > starts[-1]:  # The host lists only so many partitions.
        prefixes = []
    rows, counts = table_rows.tolist(), query_lens.tolist()
    order, groups = _list_groups(prefixes, rows, counts, DETACH_RATIO)
    if _count_states(groups, len(starts), starts) > capacity.num_states:
        order, groups = _list_groups(prefixes, rows, counts, detach_ratio=0)
        while _count_states(groups, len(starts), starts) > capacity.num_states:
            groups.pop()
    schedule = _schedule(tuple(groups), capacity)

    in_order = np.array(order, np.int64)
    ordered_lens = query_lens[in_order]
    from_end = (np.arange(ordered_lens.sum()) - ordered_lens.cumsum().repeat(ordered_lens))[: len(schedule.members)]
    sequences = in_order.repeat(ordered_lens)[: len(from_end)]
    tokens, positions = query_lens.cumsum()[sequences] + from_end, seq_lens[sequences] + from_end
    by_token = np.zeros((sum(counts), 4), np.int64)
    by_token[tokens] = schedule.members
    members = np.array([tokens, positions, schedule.members[:, 1]]).T
    return PrefixPlan(by_token[:, 0], [schedule.lanes, schedule.tasks.ravel(), members.ravel(), by_token.ravel()])


def find_positions(table: NDArray[np.int32]) -> PlanWords:
    """Find the members' positions in a step's task table. One that was planned without prefixes has none."""
    members = np.arange(table[4], table[5], 3, dtype=np.int64)
    return PlanWords(members + 1, table[members].astype(np.int64))


def _list_groups(
    prefixes: Sequence[SharedPrefix], rows: list[int], counts: list[int], detach_ratio: int
) -> tuple[list[int], list[_Group]]:
    """Return the sequences in the order of the members, and a group for each prefix that has members.

    A prefix that is at least `detach_ratio` times as long as its parent gets no parent.
    """
    listed: list[tuple[SharedPrefix, int, int]] = []  # depth first, each with its parent's index and its root's length
    roots = list(prefixes)
    for root in roots:  # it grows
        pending = [(root, -1)]
        while pending:
            prefix, parent = pending.pop()
            for child in prefix.children:
                if child.length >= detach_ratio * prefix.length:
                    roots.append(child)
                else:
                    pending.append((child, len(listed)))
            listed.append((prefix, parent, root.length))

    order = [sequence for prefix, _, _ in listed for sequence in prefix.sequences]
    member_rows = [rows[sequence] for sequence in order for _ in range(counts[sequence])]
    num_own = [sum([counts[sequence] for sequence in prefix.sequences]) for prefix, _, _ in listed]
    num_members = num_own.copy()
    for index, (_, parent, _) in reversed(list(enumerate(listed))):
        if parent >= 0:
            num_members[parent] += num_members[index]
    groups, first = [], 0
    for (prefix, parent, root_length), own, members in zip(listed, num_own, num_members, strict=True):
        if members:
            parent_length = listed[parent][0].length if parent >= 0 else 0
            groups.append(_Group(prefix.length, parent_length, root_length, member_rows[first], first, own, members))
        first += own
    return order, groups


@functools.cache
def _list_starts(padded_dim: int) -> list[int]:
    """Return the partitions' starts as a list, in which single look-ups are quicker."""
    return list(map(int, partition_starts(padded_dim)))


def _count_whole(length: int, starts: list[int]) -> int:
    """Count the partitions that lie wholly within the first `length` keys."""
    return bisect.bisect_right(starts, length) - 1


def _states_of(group: _Group, num_merged: int, starts: list[int]) -> tuple[int, bool]:
    """Return how many closed states a group's own members have, and whether an open one follows.

    A task that begins at key 0 takes up to `num_merged` partitions.
    """
    num_whole = _count_whole(group.length, starts)
    num_spared = max(min(num_merged, _count_whole(group.root_length, starts)) - 1, 0)
    return num_whole - num_spared, group.length > starts[num_whole]


def _count_states(groups: Sequence[_Group], num_merged: int, starts: list[int]) -> int:
    return sum(group.num_own * sum(_states_of(group, num_merged, starts)) for group in groups)


def _choose_num_merged(groups: Sequence[_Group], capacity: Capacity) -> int:
    """Choose how many partitions a task that begins at key 0 takes: about a lane's work, or more if room is short."""
    starts, work = _list_starts(capacity.padded_dim), 0
    for group in groups:
        work += -(-group.num_members // capacity.tokens_per_task) * (group.length - group.parent_length)
    wanted = FIRST_TASK_SHARE * work / capacity.num_lanes
    candidates = range(1, len(starts))
    nearest = bisect.bisect(candidates, 2 * wanted, key=lambda count: starts[count - 1] + starts[count])
    if _count_states(groups, max(nearest, 1), starts) <= capacity.num_states:
        return max(nearest, 1)
    return 1 + bisect.bisect_left(candidates, -capacity.num_states, key=lambda n: -_count_states(groups, n, starts))


def _list_tasks(group: _Group, num_merged: int, starts: list[int], tokens_per_task: int) -> list[_Task]:
    """List the tasks for the keys that a group's parent leaves to it."""
    num_whole, (num_closed, is_open) = _count_whole(group.length, starts), _states_of(group, num_merged, starts)
    bounds = starts[_count_whole(group.parent_length, starts) : num_whole + 1]
    if not group.parent_length:
        del bounds[1 : 1 + num_whole - num_closed]
    closed = enumerate(itertools.pairwise(bounds), num_closed + 1 - len(bounds))
    ranges = [(group.num_members, start, end, state, False) for state, (start, end) in closed]
    if is_open:
        ranges.append((group.num_own, bounds[-1], group.length, num_closed, True))
    return [
        _Task(group.first_member + offset, min(count - offset, tokens_per_task), group.table_row, *rest)
        for count, *rest in ranges
        for offset in range(0, count, tokens_per_task)
    ]


@functools.lru_cache(maxsize=16)
def _schedule(groups: tuple[_Group, ...], capacity: Capacity) -> _Schedule:
    """Deal the groups' tasks, the longest first, each to the lane with the least work. Most steps repeat the last."""
    num_merged, starts = _choose_num_merged(groups, capacity), _list_starts(capacity.padded_dim)
    tasks = [task for group in groups for task in _list_tasks(group, num_merged, starts, capacity.tokens_per_task)]
    lanes: list[list[_Task]] = [[] for _ in range(capacity.num_lanes)]
    loads = [(0, lane) for lane in range(capacity.num_lanes)]
    for task in sorted(tasks, key=lambda task: task.kv_start - task.kv_end):
        load, lane = loads[0]
        lanes[lane].append(task)
        heapq.heapreplace(loads, (load + task.kv_end - task.kv_start + TASK_OVERHEAD, lane))

    entries = np.array([(group.length, 0, *_states_of(group, num_merged, starts)) for group in groups], np.int64)
    members = entries.reshape(-1, 4).repeat([group.num_own for group in groups], 0)
    num_states = members[:, 2] + members[:, 3]
    members[:, 1] = num_states.cumsum() - num_states
    fields = [field for lane in lanes for task in lane for field in task]
    return _Schedule(np.cumsum([0, *map(len, lanes)]), np.array(fields, np.int64), members)


@triton.jit
def read_lane(tasks: tl.tensor, lane: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the index of a lane's first prefix task, and the index after its last."""
    entry = tasks + tl.load(tasks + 2) + lane
    return tl.load(entry), tl.load(entry + 1)


@triton.jit
def read_prefix_task(tasks: tl.tensor, task_id: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return a prefix task's fields, with the address of its first member in place of the index."""
    task = tasks + tl.load(tasks + 3) + task_id * 7
    members, table_row = tasks + tl.load(tasks + 4) + tl.load(task) * 3, tl.load(task + 2).to(tl.int64)
    return (
        members, tl.load(task + 1), table_row,
        tl.load(task + 3), tl.load(task + 4), tl.load(task + 5), tl.load(task + 6),
    )  # fmt: skip


@triton.jit
def read_members(
    members: tl.tensor, num_members: tl.tensor, offs_m: tl.tensor, GQA_GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return `token`, `position` and `first_state` for rows of a query tile. Spare rows repeat the last member."""
    member = members + tl.minimum(offs_m // GQA_GROUP, num_members - 1) * 3
    return tl.load(member).to(tl.int64), tl.load(member + 1), tl.load(member + 2)


@triton.jit
def read_decode_token(tasks: tl.tensor, token: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return a decode token's `shared_len`, `first_state`, `num_closed` and `is_open`."""
    entry = tasks + tl.load(tasks + 5) + token * 4
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def state_pointers(
    states: tl.tensor, index: tl.tensor, heads: tl.tensor, NUM_HEADS: tl.constexpr, PADDED_DIM: tl.constexpr
) -> tl.tensor:
    """Return the address of the state `index` of each of `heads`."""
    return states + (index * NUM_HEADS + heads) * (PADDED_DIM + STATE_EXTRA)
