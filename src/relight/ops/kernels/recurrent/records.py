"""Finds a key head's inputs and matrices in the step, in a tail or in a state. `StateCache` has their format.

A token's channels for one key head are cut into *pieces* of one head's size: the query, the key, and then each value.
Neither a piece nor a row of a matrix straddles two segments, so each takes one look-up in the page table.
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
    padded_taps: int  # a power of two above `history`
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


@triton.jit
def locate(cache: Cache, handle: tl.tensor, byte: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Return pointers to these bytes of a state or a tail, in the model's dtype."""
    part, within = byte.to(tl.uint32) // S.part_bytes, byte.to(tl.uint32) % S.part_bytes
    page = tl.load(cache.page_table + handle.to(tl.int64) * cache.table_stride + part // S.num_parts, mask, other=0)
    first = ((part % S.num_parts).to(tl.int64) * cache.num_pages + page) * (S.part_bytes // S.itemsize)
    return cache.segments + (first + within // S.itemsize)


@triton.jit
def columns(rows: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Expand pointers to pieces into pointers to their elements."""
    return rows[:, None] + tl.arange(0, S.dim)[None, :]


@triton.jit
def matrix_rows(cache: Cache, handle: tl.tensor, head: tl.tensor, rows: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Return float32 pointers to rows of a value head's matrix in a state."""
    record = (cache.first_state_segment + head // S.values_per_key * S.state_segments) * S.segment_bytes
    byte = record + (head % S.values_per_key * S.dim + rows) * (4 * S.dim)
    return locate(cache, handle, byte, rows < S.dim, S).to(tl.pointer_type(tl.float32))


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
def load_matrix(rows: tl.tensor, position: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Load rows of the matrix at a position. At position 0 it is all zeros, and nothing is read."""
    matrix = tl.load(_matrix_elements(rows, S), tl.full([1, 1, 1], position, tl.int32) > 0, other=0.0)
    return tl.reshape(matrix, [rows.shape[0], S.dim])


@triton.jit
def history_byte(cache: Cache, key_head: tl.tensor, index: tl.tensor, piece: tl.tensor, S: tl.constexpr) -> tl.tensor:
    record = (cache.first_state_segment + key_head * S.state_segments) * S.segment_bytes
    pieces = index * (FIRST_VALUE + S.values_per_key) + piece
    return record + 4 * S.values_per_key * S.dim * S.dim + pieces * (S.dim * S.itemsize)


@triton.jit
def tail_byte(cache: Cache, key_head: tl.tensor, position: tl.tensor, piece: tl.tensor, S: tl.constexpr) -> tl.tensor:
    record = (cache.first_tail_segment + key_head * S.tail_segments) * S.segment_bytes
    return record + ((position & (TAIL - 1)) * (FIRST_VALUE + S.values_per_key) + piece) * (S.dim * S.itemsize)


@triton.jit
def tail_gates(
    cache: Cache, run: Run, head: tl.tensor, positions: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return pointers to a value head's `b` and `a` in the tail."""
    record = (cache.first_tail_segment + head // S.values_per_key * S.tail_segments) * S.segment_bytes
    first = TAIL * (FIRST_VALUE + S.values_per_key) * S.dim + head % S.values_per_key
    byte = record + (first + (positions & (TAIL - 1)) * (2 * S.values_per_key)) * S.itemsize
    b = locate(cache, run.tail, byte, mask, S)
    return b, locate(cache, run.tail, byte + S.values_per_key * S.itemsize, mask, S)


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
    inputs: Inputs, cache: Cache, run: Run, key_head: tl.tensor, piece: tl.tensor, positions: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Load [positions, dim] of the convolution's inputs from wherever each lies, with zeros outside the sequence."""
    exists = (positions >= 0) & (positions < run.end)
    is_old, in_state = positions < run.start, positions < run.state_position
    byte = tl.where(
        in_state,
        history_byte(cache, key_head, positions - run.state_position + S.history, piece, S),
        tail_byte(cache, key_head, positions, piece, S),
    )
    old = locate(cache, tl.where(in_state, run.state, run.tail), byte, exists & is_old, S)
    new = inputs.qkv + step_tokens(run, positions) * inputs.qkv_stride + first_channel(key_head, piece, S)
    rows = tl.where(is_old, old, new)
    if S.is_aligned:  # which some releases of Triton forget when they select between pointers
        rows = tl.multiple_of(rows, 16)
    return tl.load(columns(rows, S), exists[:, None], other=0.0)


@triton.jit
def load_gates(
    inputs: Inputs, cache: Cache, run: Run, head: tl.tensor, positions: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load a value head's `b` and `a` from the tail or the step, with zeros after the sequence's end."""
    is_old, exists, tokens = positions < run.start, positions < run.end, step_tokens(run, positions)
    old_b, old_a = tail_gates(cache, run, head, positions, is_old, S)
    b = tl.load(tl.where(is_old, old_b, inputs.b + tokens * inputs.b_stride + head), exists, other=0.0)
    return b, tl.load(tl.where(is_old, old_a, inputs.a + tokens * inputs.a_stride + head), exists, other=0.0)


@triton.jit
def store_history(
    inputs: Inputs, cache: Cache, run: Run, key_head: tl.tensor, position: tl.tensor, handle: tl.tensor, S: tl.constexpr
) -> None:
    """Copy a key head's inputs for the tokens before `position` into the state there."""
    PIECES: tl.constexpr = FIRST_VALUE + S.values_per_key
    for first in range(0, S.history * PIECES, COPY_ROWS):
        rows = first + tl.arange(0, COPY_ROWS)
        index, piece, mask = rows // PIECES, rows % PIECES, rows < S.history * PIECES
        pieces = load_pieces(inputs, cache, run, key_head, piece, tl.where(mask, position - S.history + index, -1), S)
        target = locate(cache, handle, history_byte(cache, key_head, index, piece, S), mask, S)
        tl.store(columns(target, S), pieces, mask[:, None])


@triton.jit
def store_tail(inputs: Inputs, cache: Cache, run: Run, key_head: tl.tensor, S: tl.constexpr) -> None:
    """Copy a key head's inputs for the step's last tokens into the tail."""
    PIECES: tl.constexpr = FIRST_VALUE + S.values_per_key
    start = tl.maximum(run.start, run.end - TAIL)
    for first in range(0, (run.end - start) * PIECES, COPY_ROWS):
        rows = first + tl.arange(0, COPY_ROWS)
        positions, piece = start + rows // PIECES, rows % PIECES
        mask, tokens = positions < run.end, step_tokens(run, positions)
        source = inputs.qkv + tokens * inputs.qkv_stride + first_channel(key_head, piece, S)
        pieces = tl.load(columns(source, S), mask[:, None])
        target = locate(cache, run.tail, tail_byte(cache, key_head, positions, piece, S), mask, S)
        # The row of a value also takes that value head's gates.
        head, is_value = key_head * S.values_per_key + piece - FIRST_VALUE, mask & (piece >= FIRST_VALUE)
        b = tl.load(inputs.b + tokens * inputs.b_stride + head, is_value)
        a = tl.load(inputs.a + tokens * inputs.a_stride + head, is_value)
        b_target, a_target = tail_gates(cache, run, head, positions, is_value, S)
        tl.store(columns(target, S), pieces, mask[:, None])
        tl.store(b_target, b, is_value)
        tl.store(a_target, a, is_value)
