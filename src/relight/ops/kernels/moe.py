"""A fused mixture of experts (MoE): top-k routing, two grouped GEMMs over all experts, and a weighted sum.

A row is one token's choice of one expert, and is numbered token * top_k + choice. The host never reads how many rows an
expert has, so the layer can be captured in a CUDA graph. The first GEMM applies a plain SiLU gate itself. Any other
gate, or one with a bias, takes a kernel of its own between the two.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.activation import apply_activation
from relight.ops.kernels.gemm import grouped_gemm
from relight.ops.kernels.gemm.tile_scheduler import ExpertRouting
from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from relight.ops.kernels.sizes import cdiv
from relight.ops.settings import PLAIN_EXPERTS, ClampedSwiGLU, ExpertOptions
from relight.ops.weights import IntWeight, Weight

BLOCK = 1024


@triton.jit(do_not_specialize=["logits_stride"])
def _topk_softmax_kernel(
    router_logits: tl.tensor,  # [tokens, NUM_EXPERTS]
    logits_stride: int,
    topk_ids: tl.tensor,  # [rows]
    topk_weights: tl.tensor,  # [rows]
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    LOGIT_SCALE: tl.constexpr,
    expert_scales: tl.tensor | None,
    USE_PDL: tl.constexpr,
) -> None:
    """Choose one token's `TOP_K` experts, and store their ids and softmax weights."""
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)
    expert_ids = tl.arange(0, triton.next_power_of_2(NUM_EXPERTS))
    choices = tl.arange(0, triton.next_power_of_2(TOP_K))
    token_logits = router_logits + tl.program_id(0).to(tl.int64) * logits_stride
    logits = tl.load(token_logits + expert_ids, expert_ids < NUM_EXPERTS, other=float("-inf")).to(tl.float32)
    exps = tl.exp((logits - tl.max(logits)) * LOGIT_SCALE)
    # The experts are ranked as integers, so that a token with NaN, as padding may be, still gets experts that exist.
    # Its weights make its result NaN. Testing the floats would not do: the compiler drops the test, because it takes an
    # exponential to be positive. A warp also reduces integers in one instruction.
    candidates = tl.where(expert_ids < NUM_EXPERTS, exps.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    chosen, chosen_bits = tl.zeros_like(choices), tl.zeros_like(choices)
    for choice in tl.static_range(TOP_K):
        best_bits = tl.max(candidates)
        best = tl.min(tl.where(candidates == best_bits, expert_ids, NUM_EXPERTS))
        chosen = tl.where(choices == choice, best, chosen)
        chosen_bits = tl.where(choices == choice, best_bits, chosen_bits)
        candidates = tl.where(expert_ids == best, -1, candidates)
    rows, mask = tl.program_id(0) * TOP_K + choices, choices < TOP_K
    chosen_exps = chosen_bits.to(tl.float32, bitcast=True)
    weights = chosen_exps / tl.sum(chosen_exps if RENORMALIZE else exps)
    if expert_scales is not None:
        weights *= tl.load(expert_scales + chosen)
    tl.store(topk_weights + rows, weights, mask)
    tl.store(topk_ids + rows, chosen, mask)


@triton.jit(do_not_specialize=["num_rows"])
def _group_by_expert_kernel(
    topk_ids: tl.tensor, expert_rows: tl.tensor, num_rows: int, BLOCK: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """Count and list the rows of one expert, in the layout of `ExpertRouting.expert_rows`."""
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)
    expert, count = tl.program_id(0), 0
    row_list = expert_rows + tl.num_programs(0) + expert.to(tl.int64) * num_rows
    for start in range(0, num_rows, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        matches = (tl.load(topk_ids + rows, rows < num_rows, other=-1) == expert).to(tl.int32)
        tl.store(row_list + count + tl.cumsum(matches) - 1, rows, matches == 1)
        count += tl.sum(matches)
    tl.store(expert_rows + expert, count)


@triton.jit
def _moe_gate_kernel(
    gate_up: tl.tensor,  # [rows, 2 * WIDTH]
    bias: tl.tensor | None,  # [experts, 2 * WIDTH]
    topk_ids: tl.tensor,
    out: tl.tensor,  # [rows, WIDTH]
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,  # None for the clamped SwiGLU, which has the next two
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Add its expert's bias to one row of the first GEMM's result, and multiply the activated gate by the rest."""
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, mask, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, mask, other=0.0).to(tl.float32)
    if bias is not None:
        own_bias = bias + tl.load(topk_ids + row).to(tl.int64) * 2 * WIDTH + columns
        gate += tl.load(own_bias, mask, other=0.0)
        up += tl.load(own_bias + WIDTH, mask, other=0.0)
    if ACTIVATION is None:
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        result = gate * tl.sigmoid(ALPHA * gate) * (tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL) + 1)
    else:
        result = apply_activation(gate, ACTIVATION) * up
    tl.store(out + row * WIDTH + columns, result, mask)


@triton.jit
def _moe_sum_kernel(
    expert_outputs: tl.tensor,  # [rows, HIDDEN_SIZE]
    bias: tl.tensor | None,  # [experts, HIDDEN_SIZE]
    topk_ids: tl.tensor | None,  # with a bias
    topk_weights: tl.tensor,
    out: tl.tensor,  # [tokens, HIDDEN_SIZE]
    HIDDEN_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Add up the outputs of one token's experts, each with its bias and times its weight."""
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        row = token * TOP_K + choice
        output = tl.load(expert_outputs + row * HIDDEN_SIZE + columns, columns < HIDDEN_SIZE, other=0.0)
        if bias is not None:
            own_bias = bias + tl.load(topk_ids + row).to(tl.int64) * HIDDEN_SIZE + columns
            output = output.to(tl.float32) + tl.load(own_bias, columns < HIDDEN_SIZE, other=0.0)
        acc += output * tl.load(topk_weights + row)
    tl.store(out + token * HIDDEN_SIZE + columns, acc, columns < HIDDEN_SIZE)


def experts(
    x: Tensor,
    logits: Tensor,
    gate_up: Weight,
    down: Weight,
    top_k: int,
    renormalize: bool,
    options: ExpertOptions = PLAIN_EXPERTS,
) -> Tensor:
    """Run each token through the gated MLPs of its `top_k` likeliest experts, and add up the weighted outputs."""
    num_tokens, num_experts = logits.shape
    hidden_size = x.shape[1]
    num_rows = num_tokens * top_k
    topk_ids = x.new_empty(num_rows, dtype=torch.int32)
    topk_weights = x.new_empty(num_rows, dtype=torch.float32)
    _topk_softmax_kernel[(num_tokens,)](
        logits, logits.stride(0), topk_ids, topk_weights, num_experts, top_k, renormalize,
        options.logit_scale, options.expert_scales, num_warps=1, **pdl_options(),
    )  # fmt: skip
    routing = _route(topk_ids, num_experts, num_tokens)

    def project(x: Tensor, weight: Weight, rows_per_input: int, gated: bool) -> Tensor:
        if isinstance(weight, IntWeight) and weight.order is not None:
            # With act-order, each expert takes the input features in its own order, so each row gets its own input.
            orders = weight.order.index_select(0, topk_ids).view(len(x), -1)
            x = x.gather(1, orders.long()).view(num_rows, -1)
            rows_per_input = 1
        return grouped_gemm(x, weight, gated, routing._replace(rows_per_input=rows_per_input))

    if options.activation == "silu" and options.gate_up_bias is None:
        x = project(x, gate_up, top_k, gated=True)
    else:
        x = _gate(project(x, gate_up, top_k, gated=False), topk_ids, options)
    routing = routing._replace(is_settled=not routing.is_listed)
    x = project(x, down, 1, gated=False)

    out = x.new_empty(num_tokens, hidden_size)
    grid = (num_tokens, cdiv(hidden_size, BLOCK))
    bias_ids = None if options.down_bias is None else topk_ids
    _moe_sum_kernel[grid](x, options.down_bias, bias_ids, topk_weights, out, hidden_size, top_k, BLOCK, **pdl_options())
    return out


def _route(expert_ids: Tensor, num_experts: int, num_inputs: int) -> ExpertRouting:
    """List each expert's rows, unless they are one token's, whose experts differ and so can share no tile."""
    num_rows = len(expert_ids)
    if num_inputs == 1:
        return ExpertRouting(expert_ids, num_experts, num_rows, num_rows, is_listed=False)
    expert_rows = expert_ids.new_empty(num_experts * (1 + num_rows), dtype=torch.int32)
    _group_by_expert_kernel[(num_experts,)](expert_ids, expert_rows, num_rows, BLOCK, **pdl_options())
    return ExpertRouting(expert_rows, num_experts, num_rows, num_rows // num_inputs)


def _gate(gate_up: Tensor, topk_ids: Tensor, options: ExpertOptions) -> Tensor:
    num_rows, width, activation = len(gate_up), gate_up.shape[1] // 2, options.activation
    out = gate_up.new_empty(num_rows, width)
    function = (None, *activation) if isinstance(activation, ClampedSwiGLU) else (activation, None, None)
    grid = (num_rows, cdiv(width, BLOCK))
    _moe_gate_kernel[grid](gate_up, options.gate_up_bias, topk_ids, out, width, *function, BLOCK, **pdl_options())
    return out


def expert_linear(x: Tensor, expert_ids: Tensor, weight: Tensor) -> Tensor:
    """Multiply each row by the matrix of the expert that the caller has chosen for it."""
    return grouped_gemm(x, weight.flatten(0, 1), False, _route(expert_ids, len(weight), len(x)))
