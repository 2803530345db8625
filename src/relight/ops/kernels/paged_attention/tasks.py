"""Cuts a step's attention into tasks. The host lists them once, and every layer's programs work through that list.

The list is a table of int32. Its first line counts the decode and the prefill tasks, which follow in that order, the
largest first. A task is done once for each KV head, with the heads that share it as the rows of a tile of queries.
"""

import itertools

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from relight.ops.kernels import card
from relight.ops.kernels.paged_attention.softmax import span_end

# A task's columns: its first token in the batch, how many it has, the keys that the last one sees, and its row of the
# block table. A decode's task may be split into one for each span; these have the number of spans, where their parts
# begin (one for each span of the first token, then of the next), and the span's number and first key. Last comes a
# counter for each KV head, of the spans that are done.
FIELDS = tl.constexpr(8)
Columns = NDArray[np.int64]  # [some first fields, tasks]; the others are 0
DECODE_TOKENS = 16  # a sequence with up to this many in a step is a decode
MAX_PARTS = tl.constexpr(1024)  # of split tasks, in one step
SHORTEST_SPLIT = 320  # tokens; up to here, merging the parts of a sequence takes longer than it saves
EDGES = np.array(list(itertools.accumulate(range(MAX_PARTS.value + 1), lambda edge, _: span_end(edge))))


def plan(
    rows: NDArray[np.int64],
    counts: NDArray[np.int64],
    lengths: NDArray[np.int64],
    kv_heads: int,
    decode_height: int,  # the tokens that a tile of queries holds
    prefill_height: int,
) -> NDArray[np.int32]:
    sequences = np.array([counts.cumsum() - counts, counts, lengths, rows])
    decodes = np.count_nonzero(counts <= DECODE_TOKENS)
    if int(counts.dot(lengths + SHORTEST_SPLIT)) * kv_heads < 3 * card.describe().processors * SHORTEST_SPLIT:
        decode_height = 1  # with programs to spare, reading keys again is quicker than merging a tall task's parts
    groups = _split(_cut(sequences[:, :decodes], decode_height, evenly=True), kv_heads) if decodes else []
    num_decode_tasks = sum(group.shape[1] for group in groups)
    if decodes < len(rows):
        groups.append(_cut(sequences[:, decodes:], prefill_height, evenly=False))
    table = np.zeros((1 + sum(group.shape[1] for group in groups), FIELDS.value + kv_heads), np.int32)
    table[0, :2] = num_decode_tasks, len(table) - 1 - num_decode_tasks
    line = 1
    for group in groups:
        table[line : line + group.shape[1], : len(group)] = group.T
        line += group.shape[1]
    return table.ravel()


def _cut(tasks: Columns, height: int, evenly: bool) -> Columns:
    """Into the fewest tasks of up to `height` tokens, the longest first. Even ones are the quickest to merge."""
    if np.count_nonzero(tasks[1] > height):
        tiles = (tasks[1] + (height - 1)) // height
        tokens, counts, lengths, rows = tasks.repeat(tiles, 1)
        heights = -(-counts // tiles.repeat(tiles)) if evenly else height
        done = _count_up(tiles) * heights
        left = counts - done
        sizes = np.minimum(left, heights)
        tasks = np.array([tokens + done, sizes, lengths - left + sizes, rows])
    ordered: Columns = tasks.take((-tasks[2]).argsort(), 1)
    return ordered


def _split(tasks: Columns, kv_heads: int) -> list[Columns]:
    """A task is split if one program would still be reading its keys when the others have finished."""
    counts, lengths = tasks[1], tasks[2]
    fair_share = int(lengths.sum()) * kv_heads // (3 * card.describe().processors)
    long = np.count_nonzero(lengths > max(fair_share, SHORTEST_SPLIT))
    if not long:
        return [tasks]
    spans = EDGES.searchsorted(lengths[:long])
    parts = spans * counts[:long]
    ends = parts.cumsum()
    split = ends.searchsorted(MAX_PARTS.value, "right")
    shared = np.concatenate([tasks[:, :long], [spans, ends - parts]])[:, :split].repeat(spans[:split], 1)
    span = _count_up(spans[:split])
    return [tasks[:, split:], np.concatenate([shared, [span, EDGES[span]]])]


def _count_up(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """From 0 up to each size in turn."""
    starts = (sizes.cumsum() - sizes).repeat(sizes)
    counted: NDArray[np.int64] = np.arange(len(starts)) - starts
    return counted


@triton.jit
def read_task(tasks: tl.tensor, number: tl.tensor, KV_HEADS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Its address, first token, number of tokens, visible keys and row."""
    task = tasks + (1 + number) * (FIELDS + KV_HEADS)
    return task, tl.load(task).to(tl.int64), tl.load(task + 1), tl.load(task + 2), tl.load(task + 3).to(tl.int64)
