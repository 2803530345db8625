"""Cuts a step's attention into tasks. The host lists them once, and every layer's programs work through that list.

The task table is int32. Its first entry holds the numbers of decode and of prefill tasks, which follow in that order,
the largest first. Its field 6 is the number of the decodes' tokens. A task runs once for each KV head, with that head's
GQA group in the rows of one query tile.

With split-KV, a long decode task becomes one task for each partition of its keys. Each of those stores a partial
softmax state for each token, and the last to finish merges them, or else a kernel that follows. A task's fields
are:

0. `first_token`, its first token in the batch
1. `query_len`, its number of tokens
2. `seq_len`, the number of keys that its last token sees
3. `table_row`, its sequence's row of the block table
4. `num_partitions`, if it is split; otherwise this and the remaining fields are 0
5. `first_partial`, where its partial states begin: one for each partition of the first token, then of the next token
6. `partition`, the index of its partition
7. `kv_start`, the first key of its partition

After the fields comes one counter of finished partitions for each KV head.

A decode that shares a prefix has tasks only for the keys after it, and its partitions count from the one in which the
prefix ends. `prefix_tasks` has the rest.
"""

import functools
import itertools

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from relight.ops.kernels import device
from relight.ops.kernels.paged_attention.online_softmax import partition_end_on_host

NUM_FIELDS = tl.constexpr(8)
FIRST_TOKEN, QUERY_LEN, SEQ_LEN, TABLE_ROW, PARTITION = 0, 1, 2, 3, 6  # the indices of these fields
NUM_DECODE_TOKENS = tl.constexpr(6)  # the index of this field in the table's first entry
TaskArray = NDArray[np.int64]  # [leading fields, tasks]; the fields that it leaves out are 0
DECODE_TOKENS = 16  # a sequence with up to this many tokens in a step is a decode
MAX_PARTIALS = tl.constexpr(1024)  # partial states of split tasks, in a step whose decodes have one token each
MAX_PARTIALS_SCALE = 8  # with more tokens each, a step may have up to so many times as many
MAX_UNSPLIT = 1.25  # up to so many first partitions, merging a sequence's partial states takes longer than it saves
PROGRAMS_PER_SM = 3  # decode programs that an SM holds at once


@functools.cache
def partition_starts(padded_dim: int) -> NDArray[np.int64]:
    """Return where each partition begins, for as many as a step can have partial states."""
    numbers = range(MAX_PARTIALS_SCALE * MAX_PARTIALS.value + 1)
    return np.array(list(itertools.accumulate(numbers, lambda start, _: partition_end_on_host(start, padded_dim))))


def plan(
    table_rows: NDArray[np.int64],  # [sequences], with the decodes first
    query_lens: NDArray[np.int64],
    seq_lens: NDArray[np.int64],
    num_kv_heads: int,
    padded_dim: int,
    max_decode_tokens: int,  # the tokens that fit in a decode's query tile
    max_prefill_tokens: int,  # the tokens that fit in a prefill's query tile
    max_partials: int,
    shared_lens: NDArray[np.int64] | None = None,  # [decode tokens]: the keys that prefix tasks take for each
    merges_apart: bool = False,  # whether a kernel of its own merges the partial states
) -> NDArray[np.int32]:
    """Build the flattened task table for a step's sequences."""
    sequences = np.array([query_lens.cumsum() - query_lens, query_lens, seq_lens, table_rows])
    num_decodes = np.count_nonzero(query_lens <= DECODE_TOKENS)
    starts = partition_starts(padded_dim)
    max_unsplit_len = int(MAX_UNSPLIT * starts[1])
    work = int(query_lens.dot(seq_lens + max_unsplit_len)) * num_kv_heads
    if shared_lens is not None:
        work -= int(shared_lens.sum()) * num_kv_heads
    if work < PROGRAMS_PER_SM * device.properties().num_sms * max_unsplit_len:
        # With programs to spare, reading the keys again is quicker than merging the partial states of several tokens.
        max_decode_tokens = 1

    sections = []
    if num_decodes:
        decode_tasks = _split_queries(sequences[:, :num_decodes], max_decode_tokens, evenly=True)
        sections = _split_kv(decode_tasks, starts, num_kv_heads, max_partials, shared_lens)
        if merges_apart and len(sections) > 1 and decode_tasks.shape[1] > num_decodes:
            # Tasks that read the same keys then run at the same time, so all but one find those in the L2 cache.
            sections[1] = sections[1].take(np.lexsort(sections[1][[PARTITION, TABLE_ROW]]), 1)
    num_decode_tasks = sum(section.shape[1] for section in sections)
    num_prefill_tasks = 0
    if num_decodes < len(table_rows):
        prefill_tasks = _split_queries(sequences[:, num_decodes:], max_prefill_tokens, evenly=False)
        sections.append(prefill_tasks)
        num_prefill_tasks = prefill_tasks.shape[1]

    table = np.zeros((1 + num_decode_tasks + num_prefill_tasks, NUM_FIELDS.value + num_kv_heads), np.int32)
    table[0, :2] = num_decode_tasks, num_prefill_tasks
    table[0, NUM_DECODE_TOKENS.value] = query_lens[:num_decodes].sum()
    start = 1
    for section in sections:
        num_fields, num_tasks = section.shape
        table[start : start + num_tasks, :num_fields] = section.T
        start += num_tasks
    return table.ravel()


def _split_queries(tasks: TaskArray, max_tokens: int, evenly: bool) -> TaskArray:
    """Cut each task into the fewest tasks of up to `max_tokens` tokens, and sort them with the most keys first.

    With `evenly`, a sequence's tasks are about the same size, which makes their partial states the quickest to merge.
    """
    if np.count_nonzero(tasks[QUERY_LEN] > max_tokens):
        num_tiles = (tasks[QUERY_LEN] + (max_tokens - 1)) // max_tokens
        first_tokens, query_lens, seq_lens, table_rows = tasks.repeat(num_tiles, 1)
        tokens_per_tile = -(-query_lens // num_tiles.repeat(num_tiles)) if evenly else max_tokens
        offsets = _concat_aranges(num_tiles) * tokens_per_tile
        remaining = query_lens - offsets
        sizes = np.minimum(remaining, tokens_per_tile)
        tasks = np.array([first_tokens + offsets, sizes, seq_lens - remaining + sizes, table_rows])
    ordered: TaskArray = tasks.take((-tasks[SEQ_LEN]).argsort(), 1)
    return ordered


def _split_kv(
    tasks: TaskArray,
    starts: NDArray[np.int64],  # of the partitions
    num_kv_heads: int,
    max_partials: int,
    shared_lens: NDArray[np.int64] | None,
) -> list[TaskArray]:
    """Split the long tasks by partition, and return the unsplit tasks and then the split ones.

    `tasks` must have the most keys first. A task is long if one program would still be reading its keys when the others
    have finished. Only as many are split as `max_partials` has room for.
    """
    num_keys = tasks[SEQ_LEN]
    if shared_lens is not None:
        num_keys = num_keys - shared_lens[tasks[FIRST_TOKEN]]
        order = (-num_keys).argsort()
        tasks, num_keys = tasks.take(order, 1), num_keys[order]
    keys_per_program = int(num_keys.sum()) * num_kv_heads // (PROGRAMS_PER_SM * device.properties().num_sms)
    num_long = np.count_nonzero(num_keys > max(keys_per_program, MAX_UNSPLIT * starts[1]))
    if not num_long:
        return [tasks]
    num_partitions = starts.searchsorted(tasks[SEQ_LEN, :num_long])
    num_skipped = None
    if shared_lens is not None:
        num_skipped = starts.searchsorted(shared_lens[tasks[FIRST_TOKEN, :num_long]], "right") - 1
        num_partitions -= num_skipped
    num_partials = num_partitions * tasks[QUERY_LEN, :num_long]
    partial_ends = num_partials.cumsum()
    num_split = partial_ends.searchsorted(max_partials, "right")
    long_tasks = np.concatenate([tasks[:, :num_long], [num_partitions, partial_ends - num_partials]])
    repeated = long_tasks[:, :num_split].repeat(num_partitions[:num_split], 1)
    partitions = _concat_aranges(num_partitions[:num_split])
    in_sequence = partitions
    if num_skipped is not None:
        in_sequence = partitions + num_skipped[:num_split].repeat(num_partitions[:num_split])
    return [tasks[:, num_split:], np.concatenate([repeated, [partitions, starts[in_sequence]]])]


def _concat_aranges(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Concatenate `arange(size)` for each size."""
    starts = (sizes.cumsum() - sizes).repeat(sizes)
    indices: NDArray[np.int64] = np.arange(len(starts)) - starts
    return indices


@triton.jit
def read_task(tasks: tl.tensor, task_id: tl.tensor, NUM_KV_HEADS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return a task's address, and its fields `first_token`, `query_len`, `seq_len` and `table_row`."""
    task = tasks + (1 + task_id) * (NUM_FIELDS + NUM_KV_HEADS)
    return task, tl.load(task).to(tl.int64), tl.load(task + 1), tl.load(task + 2), tl.load(task + 3).to(tl.int64)
