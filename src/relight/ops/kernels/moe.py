"""A mixture of experts: choose them, run both products for all of them at once, and add up. The host sees no count."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.gemm import routed
from relight.ops.kernels.gemm.placement import Routes
from relight.ops.kernels.pdl import await_inputs, pdl_options, start_next
from relight.ops.weights import IntWeight, Weight

TILE = 1024


@triton.jit
def _choose(
    logits: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    start_next(USE_PDL)
    await_inputs(USE_PDL)
    numbers, places = tl.arange(0, triton.next_power_of_2(EXPERTS)), tl.arange(0, triton.next_power_of_2(TOP_K))
    own = logits + tl.program_id(0).to(tl.int64) * EXPERTS
    scores = tl.load(own + numbers, numbers < EXPERTS, other=float("-inf")).to(tl.float32)
    top = tl.max(scores)
    weights = tl.exp(scores - top)
    # Ranked as integers, so that a token with NaN, as padding may be, gets experts that exist too. Its shares make its
    # result NaN. A test of the floats would not do: the compiler drops it, taking an exponential to be positive.
    left = tl.where(numbers < EXPERTS, weights.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    experts = tl.zeros_like(places)
    for place in tl.static_range(TOP_K):
        best = tl.argmax(left, 0)
        experts, left = tl.where(places == place, best, experts), tl.where(numbers == best, -1, left)
    row, inside = tl.program_id(0) * TOP_K + places, places < TOP_K
    own_weights = tl.exp(tl.load(own + experts, inside, other=float("-inf")).to(tl.float32) - top)
    tl.store(shares + row, own_weights / tl.sum(own_weights if RENORMALIZE else weights), inside)
    tl.store(chosen + row, experts, inside)


@triton.jit(do_not_specialize=["rows"])
def _list_rows(chosen: tl.tensor, routes: tl.tensor, rows: int, TILE: tl.constexpr, USE_PDL: tl.constexpr) -> None:
    start_next(USE_PDL)
    await_inputs(USE_PDL)
    expert, count = tl.program_id(0), 0
    listed = routes + tl.num_programs(0) + expert.to(tl.int64) * rows
    for first in range(0, rows, TILE):
        row = first + tl.arange(0, TILE)
        own = (tl.load(chosen + row, row < rows, other=-1) == expert).to(tl.int32)
        tl.store(listed + count + tl.cumsum(own) - 1, row, own == 1)
        count += tl.sum(own)
    tl.store(routes + expert, count)


@triton.jit
def _add_up(
    results: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    start_next(USE_PDL)
    await_inputs(USE_PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for place in tl.static_range(TOP_K):
        row = token * TOP_K + place
        total += tl.load(results + row * WIDTH + columns, columns < WIDTH, other=0.0) * tl.load(shares + row)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def experts(x: Tensor, logits: Tensor, gate_up: Weight, down: Weight, top_k: int, renormalize: bool) -> Tensor:
    (tokens, count), hidden = logits.shape, x.shape[1]
    rows = tokens * top_k
    chosen, shares = x.new_empty(rows, dtype=torch.int32), x.new_empty(rows, dtype=torch.float32)
    table = x.new_empty(count * (1 + rows), dtype=torch.int32)
    _choose[(tokens,)](logits, chosen, shares, count, top_k, renormalize, num_warps=1, **pdl_options())
    _list_rows[(count,)](chosen, table, rows, TILE, **pdl_options())
    for matrix, fan, gated in (gate_up, top_k, True), (down, 1, False):
        routes = Routes(table, count, rows, fan)
        if isinstance(matrix, IntWeight) and matrix.order is not None:  # each expert wants its inputs in its own order
            orders = matrix.order.index_select(0, chosen).view(len(x), -1)
            x, routes = x.gather(1, orders.long()).view(rows, -1), routes._replace(fan=1)
        x = routed(x, matrix, gated, routes)
    out = x.new_empty(tokens, hidden)
    _add_up[(tokens, triton.cdiv(hidden, TILE))](x, shares, out, hidden, top_k, TILE, **pdl_options())
    return out
