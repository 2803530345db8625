"""Gated DeltaNet.

`plan` lists a step's sequences, `records` finds their bytes, and `interval` fixes the arithmetic. Decodes take the one
kernel in `fused`, and prefills the three in `staged`, which give the same bits. The kernel in `tail` runs last.
`shift` keeps a draft head's input in the same states and tails.

Keys and values must have one size, which is a power of two from 16 to 128, and a segment's bytes must be a multiple of
four times that size.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from relight.core.model import STATE_INTERVAL
from relight.ops.kernels import device
from relight.ops.kernels.paged_attention.online_softmax import NO_FP_FUSION
from relight.ops.kernels.pdl import pdl_options
from relight.ops.kernels.recurrent.fused import fused_kernel
from relight.ops.kernels.recurrent.plan import staging_bounds
from relight.ops.kernels.recurrent.records import Shape
from relight.ops.kernels.recurrent.shift import shift_kernel
from relight.ops.kernels.recurrent.staged import norm_kernel, prepare_kernel, scan_kernel
from relight.ops.kernels.recurrent.tail import tail_kernel
from relight.ops.kernels.sizes import cdiv
from relight.ops.layout import StateCache, StateMetadata
from relight.ops.settings import DeltaRuleWeights

PROGRAMS_PER_SM = 6  # of the fused kernel and the tail's, which loop over the sequences; an SM holds 1 or 2 at once
PREPARE_REGISTERS = 168  # per thread, so that an SM holds three programs
FUSED_REGISTERS = 255  # With room for a third program on an SM, it would spill, and take a third longer.
SCAN_BLOCK_V, SCAN_STAGES = 64, 3
SHIFT_BLOCK = 512


class FusedLaunch(NamedTuple):
    block_v: int  # the rows of a matrix that a program holds at once
    num_warps: int


MANY_PROGRAMS = FusedLaunch(64, 4)
# With an SM to itself, only a program's own latency counts. This is for heads of 128 in 16 bits.
FEW_PROGRAMS = FusedLaunch(128, 8)


def gated_delta_rule(
    qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, weights: DeltaRuleWeights, cache: StateCache, metadata: StateMetadata
) -> Tensor:
    """Apply the convolution, the gated delta rule and the gated norm, and write the tails and the new states."""
    (num_tokens, num_heads), shape = b.shape, _shape(qkv, cache)
    out = z.new_empty(z.shape)
    if not num_tokens:
        return out
    plan, cache_arguments = metadata.plan, _cache_arguments(cache, metadata.page_table, qkv.dtype)
    inputs = qkv, b, a, qkv.stride(0), b.stride(0), a.stride(0)
    input_weights = weights.conv.contiguous(), weights.a_log, weights.dt_bias
    norm_arguments = z, z.stride(0), weights.norm, weights.eps, out
    options = NO_FP_FUSION | pdl_options()
    num_sms = device.properties().num_sms
    max_programs = PROGRAMS_PER_SM * num_sms

    likely_sequences = 1 if num_tokens <= metadata.tuned_tokens else num_tokens  # A graph knows only its tokens.
    is_few = shape.dim == FEW_PROGRAMS.block_v and shape.itemsize == 2 and likely_sequences * num_heads <= num_sms
    launch = FEW_PROGRAMS if is_few else MANY_PROGRAMS
    num_programs = min(num_tokens * num_heads, num_sms if is_few else max_programs)
    carried = qkv.new_empty(num_programs, shape.dim, shape.dim, dtype=torch.float32)
    fused_kernel[(num_programs,)](
        plan, *cache_arguments, *inputs, *input_weights, *norm_arguments, carried,
        shape, min(launch.block_v, shape.dim),
        num_warps=launch.num_warps, maxnreg=FUSED_REGISTERS, num_stages=1, **options,
    )  # fmt: skip

    max_staged, max_intervals = staging_bounds(num_tokens)
    if max_staged and metadata.num_decodes < num_tokens:
        temporaries = _temporaries(qkv, shape, max_intervals)
        by_interval, block_v = (max_intervals * shape.key_heads,), min(SCAN_BLOCK_V, shape.dim)
        prepare_kernel[by_interval](
            plan, *cache_arguments, *inputs, *input_weights, *temporaries, shape,
            maxnreg=PREPARE_REGISTERS, num_stages=1, **options,
        )  # fmt: skip
        scan_kernel[shape.dim // block_v, num_heads, max_staged](
            plan, *cache_arguments, *temporaries, out, shape, block_v, SCAN_STAGES, num_warps=block_v // 16, **options
        )
        norm_kernel[by_interval](plan, *norm_arguments, shape, **options)

    by_sequence = shape.key_heads, min(num_tokens, cdiv(max_programs, shape.key_heads))
    tail_kernel[by_sequence](plan, *cache_arguments, *inputs, out, num_tokens, shape, **options)
    return out


def shift_tokens(x: Tensor, cache: StateCache, metadata: StateMetadata) -> Tensor:
    """Return the row of `x` that comes before each token in its sequence, and write the tails and the new states."""
    (num_tokens, width), out = x.shape, x.roll(1, 0)
    grid = cdiv(width, SHIFT_BLOCK), min(num_tokens, device.properties().num_sms)
    cache_arguments = _cache_arguments(cache, metadata.page_table, x.dtype)
    shift_kernel[grid](metadata.plan, *cache_arguments, x, out, _shape(x, cache)._replace(dim=width), SHIFT_BLOCK)
    return out


def _cache_arguments(cache: StateCache, page_table: Tensor, dtype: torch.dtype) -> tuple[Tensor | int, ...]:
    """Return the fields of `records.Cache`."""
    return (
        cache.segments.view(dtype), page_table, page_table.stride(0), cache.segments.shape[1],
        cache.first_state_segment, cache.first_tail_segment,
    )  # fmt: skip


def _shape(qkv: Tensor, cache: StateCache) -> Shape:
    spec = cache.spec
    num_parts, _, segments_per_part, segment_bytes = cache.segments.shape
    return Shape(
        key_heads=qkv.shape[1] // spec.channels,
        values_per_key=spec.values_per_key,
        dim=spec.head_dim,
        history=spec.conv_width - 1,
        padded_taps=1 << (spec.conv_width - 1).bit_length(),
        itemsize=qkv.itemsize,
        is_aligned=(qkv.data_ptr() | qkv.stride(0) * qkv.itemsize) % 16 == 0,
        segment_bytes=segment_bytes,
        part_bytes=segments_per_part * segment_bytes,
        num_parts=num_parts,
        state_segments=cdiv(spec.state_bytes(qkv.itemsize), segment_bytes),
        tail_segments=cdiv(spec.tail_bytes(qkv.itemsize), segment_bytes),
    )


def _temporaries(qkv: Tensor, shape: Shape, num_intervals: int) -> tuple[Tensor, ...]:
    """Allocate what `prepare_kernel` leaves for `scan_kernel`."""
    key_rows = num_intervals * shape.key_heads * STATE_INTERVAL
    value_rows = key_rows * shape.values_per_key
    queries, keys = qkv.new_empty(2, key_rows, shape.dim)
    solved, scores = qkv.new_empty(2, value_rows, STATE_INTERVAL)
    values, log_fades = qkv.new_empty(value_rows, shape.dim), qkv.new_empty(value_rows, dtype=torch.float32)
    return queries, keys, values, solved, scores, log_fades
