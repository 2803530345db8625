"""Gated DeltaNet.

`plan` lists a step's sequences, `records` finds their bytes, and `interval` fixes the arithmetic. Decodes take the one
kernel in `fused`, and prefills the two in `staged`, which give the same bits. The kernel in `finish` runs last.
`shift` keeps a draft head's input in the same states and tails.

Keys and values must have one size, which is a power of two from 16 to 128, and a segment's bytes must be a multiple of
four times that size.
"""

import torch
from torch import Tensor

from relight.core.model import STATE_INTERVAL
from relight.ops.kernels import device
from relight.ops.kernels.paged_attention.online_softmax import NO_FP_FUSION
from relight.ops.kernels.pdl import pdl_options
from relight.ops.kernels.recurrent.finish import NORM_ROWS, finish_kernel
from relight.ops.kernels.recurrent.fused import fused_kernel
from relight.ops.kernels.recurrent.plan import staging_bounds
from relight.ops.kernels.recurrent.records import Shape
from relight.ops.kernels.recurrent.shift import shift_kernel
from relight.ops.kernels.recurrent.staged import prepare_kernel, scan_kernel
from relight.ops.kernels.sizes import cdiv
from relight.ops.layout import StateCache, StateMetadata
from relight.ops.settings import DeltaRuleWeights

# With room for a third program of the fused kernel on an SM, each would spill, and they would be no faster together.
FUSED_REGISTERS, FUSED_PROGRAMS_PER_SM = 255, 2
TAIL_PROGRAMS_PER_SM = 6
PREPARE_REGISTERS = 168  # per thread, so that an SM holds three programs
BLOCK_V, SCAN_STAGES = 64, 3
SHIFT_BLOCK = 512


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
    input_weights = weights.conv, weights.a_log, weights.dt_bias
    options = NO_FP_FUSION | pdl_options()
    num_sms = device.properties().num_sms

    block_v, max_programs = min(BLOCK_V, shape.dim), FUSED_PROGRAMS_PER_SM * num_sms
    likely_sequences = 1 if num_tokens <= metadata.tuned_tokens else num_tokens  # A graph knows only its tokens.
    # Small tasks end sooner while there are SMs to spare. A key head's task convolves its queries and keys only once.
    task_rows = block_v if likely_sequences * num_heads <= num_sms else shape.dim
    task_heads = shape.values_per_key if likely_sequences * shape.key_heads > num_sms else 1
    num_programs = min(num_tokens * num_heads // task_heads * (shape.dim // task_rows), max_programs)
    carried = qkv.new_empty(num_programs, task_heads, shape.dim, shape.dim, dtype=torch.float32)
    fused_kernel[(num_programs,)](
        plan, *cache_arguments, *inputs, *input_weights, out, carried, task_heads, shape, task_rows, block_v,
        maxnreg=FUSED_REGISTERS, num_stages=1, **options,
    )  # fmt: skip

    max_staged, max_intervals = staging_bounds(num_tokens)
    if max_staged and metadata.num_decodes < num_tokens:
        temporaries = _temporaries(qkv, shape, max_intervals)
        prepare_kernel[(max_intervals * shape.key_heads,)](
            plan, *cache_arguments, *inputs, *input_weights, *temporaries, shape,
            maxnreg=PREPARE_REGISTERS, num_stages=1, **options,
        )  # fmt: skip
        scan_kernel[shape.dim // block_v, num_heads, max_staged](
            plan, *cache_arguments, *temporaries, out, shape, block_v, SCAN_STAGES, num_warps=block_v // 16, **options
        )

    num_tail_programs = shape.key_heads * min(num_tokens, cdiv(TAIL_PROGRAMS_PER_SM * num_sms, shape.key_heads))
    finish_kernel[(num_tail_programs + cdiv(num_tokens * num_heads, NORM_ROWS.value),)](
        plan, *cache_arguments, *inputs, z, z.stride(0), weights.norm, weights.eps, out,
        num_tokens, num_tail_programs, shape, **options,
    )  # fmt: skip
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
