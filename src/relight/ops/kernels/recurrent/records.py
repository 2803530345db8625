"""Finds a key head's inputs and matrices in the step, in a tail or in a state. `StateCache` has their format.

A token's channels for one key head are cut into *pieces* of one head's size: the query, the key, and then each value.
Neither a piece nor a row of a matrix straddles two segments. A record lies in few parts of pages, usually one or two,
so those are looked up once, and each row then only chooses among them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from relight.core.model import STATE_INTERVAL, TAIL_TOKENS
from relight.ops.kernels.recurrent.plan import Run

INTERVAL, TAIL = tl.constexpr(STATE_INTERVAL), tl.constexpr(TAIL_TOKENS)
QUERY, KEY, FIRST_VALUE = map(tl.constexpr, range(3))  # the pieces
COPY_ROWS = tl.constexpr(16)  # the pieces that are copied at once
# The kernels' arguments that differ between steps, between layers, or between the profile run's cache and the real one.
VARYING = ["plan", "page_table", "table_stride", "num_pages", "first_state_segment", "first_tail_segment"]


class Shape(NamedTuple):
    """The sizes and the alignment that the kernels are compiled for."""

    key_heads: int
    values_per_key: int
    dim: int  # of a query, a key and a value
    history: int  # the earlier tokens that the convolution sees
    itemsize: int
    is_aligned: bool  # whether every token of `qkv` begins at a multiple of 16 bytes
    segment_bytes: int
    part_bytes: int
    num_parts: int
    state_segments: int  # of one key head's record
    tail_segments: int


class Cache(NamedTuple):
    segments: tl.tensor  # points to the model's dtype
    page_table: tl.tensor
    table_stride: tl.tensor
    num_pages: tl.tensor
    first_state_segment: tl.tensor
    first_tail_segment: tl.tensor


class Inputs(NamedTuple):
    qkv: tl.tensor
    b: tl.tensor
    a: tl.tensor
    qkv_stride: tl.tensor
    b_stride: tl.tensor
    a_stride: tl.tensor


class Extent(NamedTuple):
    """Consecutive bytes of a state or a tail, whose pages have been looked up."""

    first_byte: tl.tensor  # within the first part
    parts: tuple[tl.tensor, ...]  # for each, where the extent would begin if that part held it all


class Source(NamedTuple):
    """The three places in which a sequence's inputs for one key head lie."""

    inputs: Inputs
    tail: Extent
    history: Extent
    run: Run
    key_head: tl.tensor


@triton.jit
def find_extent(cache: Cache, handle: tl.tensor, byte: tl.tensor, SIZE: tl.constexpr, S: tl.constexpr) -> Extent:
    """Look up the `SIZE` bytes from `byte` on."""
    first_part, first_byte = byte // S.part_bytes, byte % S.part_bytes
    pages, parts = cache.page_table + handle.to(tl.int64) * cache.table_stride, ()
    for number in tl.static_range((SIZE + 2 * S.part_bytes - 2) // S.part_bytes):
        part, begins_at = first_part + number, first_byte - number * S.part_bytes
        page = tl.load(pages + part // S.num_parts, begins_at + SIZE > 0, other=0)
        index = (part % S.num_parts).to(tl.int64) * cache.num_pages + page
        pointer = cache.segments + (index * (S.part_bytes // S.itemsize) + begins_at // S.itemsize)
        parts += (pointer,)  # type: ignore[assignment]
    return Extent(first_byte, parts)


@triton.jit
def locate(extent: Extent, elements: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Return pointers to these elements of an extent, which are counted in the model's dtype."""
    pointers = extent.parts[0]
    for number in tl.static_range(1, len(extent.parts)):
        is_later = elements >= (number * S.part_bytes - extent.first_byte) // S.itemsize
        pointers = tl.where(is_later, extent.parts[number], pointers)
    return pointers + elements


@triton.jit
def find_matrix(cache: Cache, handle: tl.tensor, head: tl.tensor, S: tl.constexpr) -> Extent:
    """Look up a value head's matrix in a state."""
    SIZE: tl.constexpr = 4 * S.dim * S.dim
    record = (cache.first_state_segment + head // S.values_per_key * S.state_segments) * S.segment_bytes
    return find_extent(cache, handle, record + head % S.values_per_key * SIZE, SIZE, S)  # type: ignore[no-any-return]


@triton.jit
def _find_history(cache: Cache, handle: tl.tensor, key_head: tl.tensor, S: tl.constexpr) -> Extent:
    SIZE: tl.constexpr = S.history * (FIRST_VALUE + S.values_per_key) * S.dim * S.itemsize
    record = (cache.first_state_segment + key_head * S.state_segments) * S.segment_bytes
    matrix_bytes = 4 * S.values_per_key * S.dim * S.dim
    return find_extent(cache, handle, record + matrix_bytes, SIZE, S)  # type: ignore[no-any-return]


@triton.jit
def find_source(inputs: Inputs, cache: Cache, run: Run, key_head: tl.tensor, S: tl.constexpr) -> Source:
    record = (cache.first_tail_segment + key_head * S.tail_segments) * S.segment_bytes
    tail = find_extent(cache, run.tail, record, S.tail_segments * S.segment_bytes, S)
    return Source(inputs, tail, _find_history(cache, run.state, key_head, S), run, key_head)


@triton.jit
def _piece_pointers(extent: Extent, tokens: tl.tensor, piece: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Return pointers to pieces in a tail or a history, whose `tokens` count from its beginning."""
    pointers = locate(extent, (tokens * (FIRST_VALUE + S.values_per_key) + piece) * S.dim, S)
    return tl.multiple_of(pointers, 16)


@triton.jit
def matrix_rows(matrix: Extent, rows: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Return float32 pointers to rows of a matrix."""
    return tl.multiple_of(locate(matrix, rows * (4 * S.dim // S.itemsize), S).to(tl.pointer_type(tl.float32)), 16)


@triton.jit
def _matrix_elements(rows: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Expand pointers to rows into [rows, cache lines, elements], in which a thread has few rows to look up."""
    LINE: tl.constexpr = min(S.dim, 32)
    return rows[:, None, None] + (tl.arange(0, S.dim // LINE)[:, None] * LINE + tl.arange(0, LINE)[None, :])[None, :, :]


@triton.jit
def store_matrix(rows: tl.tensor, matrix: tl.tensor, S: tl.constexpr) -> None:
    elements = _matrix_elements(rows, S)
    tl.store(elements, tl.reshape(matrix, elements.shape))


@triton.jit
def load_matrix(rows: tl.tensor, position: tl.tensor, DTYPE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Load rows of the matrix at a position. At position 0 it is all zeros, and nothing is read."""
    matrix = tl.load(_matrix_elements(rows, S), tl.full([1, 1, 1], position, tl.int32) > 0, other=0.0)
    return tl.reshape(matrix.to(DTYPE), [rows.shape[0], S.dim])


@triton.jit
def _tail_gates(tail: Extent, head: tl.tensor, positions: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return pointers to a value head's `b` and `a` in the tail."""
    first = TAIL * (FIRST_VALUE + S.values_per_key) * S.dim + head % S.values_per_key
    b = first + (positions & (TAIL - 1)) * (2 * S.values_per_key)
    return locate(tail, b, S), locate(tail, b + S.values_per_key, S)


@triton.jit
def first_channel(key_head: tl.tensor, piece: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Return where a piece begins among the channels of all heads."""
    value = 2 * S.key_heads + key_head * S.values_per_key + piece - FIRST_VALUE
    return tl.where(piece < FIRST_VALUE, piece * S.key_heads + key_head, value) * S.dim


@triton.jit
def step_tokens(run: Run, positions: tl.tensor) -> tl.tensor:
    return (positions + (run.first_token - run.start)).to(tl.int64)


@triton.jit
def load_pieces(
    source: Source, piece: tl.tensor, positions: tl.tensor, features: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Load [positions, features] of the convolution's inputs from wherever each lies, or zeros outside the sequence."""
    inputs, run = source.inputs, source.run
    in_history = _piece_pointers(source.history, positions - run.state_position + S.history, piece, S)
    in_tail = _piece_pointers(source.tail, positions & (TAIL - 1), piece, S)
    in_step = inputs.qkv + step_tokens(run, positions) * inputs.qkv_stride + first_channel(source.key_head, piece, S)
    rows = tl.where(positions < run.start, tl.where(positions < run.state_position, in_history, in_tail), in_step)
    if S.is_aligned:  # which some releases of Triton forget when they select between pointers
        rows = tl.multiple_of(rows, 16)
    exists = (positions >= 0) & (positions < run.end)
    return tl.load(rows[:, None] + features[None, :], exists[:, None], other=0.0)


@triton.jit
def load_gates(source: Source, head: tl.tensor, positions: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Load a value head's `b` and `a` from the tail or the step, with zeros after the sequence's end."""
    inputs, run = source.inputs, source.run
    is_old, exists, tokens = positions < run.start, positions < run.end, step_tokens(run, positions)
    old_b, old_a = _tail_gates(source.tail, head, positions, S)
    b = tl.load(tl.where(is_old, old_b, inputs.b + tokens * inputs.b_stride + head), exists, other=0.0)
    return b, tl.load(tl.where(is_old, old_a, inputs.a + tokens * inputs.a_stride + head), exists, other=0.0)


@triton.jit
def store_results(
    out: tl.tensor,
    results: tl.tensor,  # [positions, features]
    run: Run,
    head: tl.tensor,
    positions: tl.tensor,
    features: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Store a value head's results for those of `positions` that are in the step."""
    is_new = (positions >= run.start) & (positions < run.end)
    rows = step_tokens(run, positions) * (S.key_heads * S.values_per_key) + head
    tl.store(out + rows[:, None] * S.dim + features[None, :], results, is_new[:, None])


@triton.jit
def store_history(source: Source, cache: Cache, position: tl.tensor, handle: tl.tensor, S: tl.constexpr) -> None:
    """Copy a key head's inputs for the tokens before `position` into the state there."""
    PIECES: tl.constexpr = FIRST_VALUE + S.values_per_key
    history, features = _find_history(cache, handle, source.key_head, S), tl.arange(0, S.dim)
    for first in range(0, S.history * PIECES, COPY_ROWS):
        rows = first + tl.arange(0, COPY_ROWS)
        index, piece, mask = rows // PIECES, rows % PIECES, rows < S.history * PIECES
        pieces = load_pieces(source, piece, tl.where(mask, position - S.history + index, -1), features, S)
        tl.store(_piece_pointers(history, index, piece, S)[:, None] + features, pieces, mask[:, None])


@triton.jit
def store_tail(source: Source, S: tl.constexpr) -> None:
    """Copy a key head's inputs for the step's last tokens into the tail."""
    PIECES: tl.constexpr = FIRST_VALUE + S.values_per_key
    inputs, run, key_head = source.inputs, source.run, source.key_head
    start, features = tl.maximum(run.start, run.end - TAIL), tl.arange(0, S.dim)
    for first in range(0, (run.end - start) * PIECES, COPY_ROWS):
        rows = first + tl.arange(0, COPY_ROWS)
        positions, piece = start + rows // PIECES, rows % PIECES
        mask, tokens = positions < run.end, step_tokens(run, positions)
        in_step = inputs.qkv + tokens * inputs.qkv_stride + first_channel(key_head, piece, S)
        pieces = tl.load(in_step[:, None] + features, mask[:, None])
        # The row of a value also takes that value head's gates.
        head, is_value = key_head * S.values_per_key + piece - FIRST_VALUE, mask & (piece >= FIRST_VALUE)
        b = tl.load(inputs.b + tokens * inputs.b_stride + head, is_value)
        a = tl.load(inputs.a + tokens * inputs.a_stride + head, is_value)
        in_tail = _piece_pointers(source.tail, positions & (TAIL - 1), piece, S)
        b_target, a_target = _tail_gates(source.tail, head, positions, S)
        tl.store(in_tail[:, None] + features, pieces, mask[:, None])
        tl.store(b_target, b, is_value)
        tl.store(a_target, a, is_value)
