"""Attention's arithmetic, which gives a query the same bits in whatever kernel and tile of queries it stands.

A sequence's keys are cut into spans, and those into tiles, at fixed positions. A span's tiles are added in order to a
blank state, and the spans' states are folded in order, whether one program made them all or each had its own. Hidden
keys leave a state exactly as it is. Every sum has a written order, and no multiply-add is left to the compiler.
"""

import triton
import triton.language as tl

# For each query: the largest score so far, in base 2; then, relative to that, the sum of the weights and the weighted
# sum of the values. [queries, 1], [queries, 1] and [queries, head_dim]. Until a span ends, it keeps half a tile's
# width of partial sums of the weights, which threads can add to without meeting.
State = tuple[tl.tensor, tl.tensor, tl.tensor]
BLANK_TOP = tl.constexpr(-1e38)  # finite, so that a query which sees no key of a span makes no NaN
LOG2_E = tl.constexpr(1.4426950408889634)
EXACT = {"enable_fp_fusion": False}  # a launch option


def span_end(start: int) -> int:
    """Short spans spread a short decode over the card; long ones spare a long prefill most of the folding."""
    return start + min(max(start // 256 * 64, 256), 1024)


next_edge = triton.jit(span_end)


@triton.jit
def add_halves(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), 1)


@triton.jit
def row_sums(x: tl.tensor) -> tl.tensor:
    """Of up to 32 columns, two at a time: the order of a longer `tl.sum` follows the tensor's spread over threads."""
    x = tl.sum(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]), 2)
    for _ in tl.static_range(4):
        if x.shape[1] > 1:
            x = add_halves(x)
    return x


@triton.jit
def oldest_tile(position: tl.tensor, WINDOW: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Where the first tile begins that a query at `position` sees any of."""
    return tl.maximum(position + 1 - WINDOW, 0) // TILE * TILE


@triton.jit
def edge_after(key: tl.tensor) -> tl.tensor:
    """The end of the span that holds `key`."""
    edge = key * 0
    while edge <= key:
        edge = next_edge(edge)
    return edge


@triton.jit
def adjust(
    scores: tl.tensor,  # [queries, tile], not yet scaled, and so is the result
    keys: tl.tensor,  # [1, tile] of positions
    queries: tl.tensor,  # [queries, 1] of them
    scale: float,
    CAP: tl.constexpr,
    slopes: tl.tensor | None,  # [queries, 1], in the scores' units
) -> tl.tensor:
    if CAP > 0:  # tanh(x) is 1 - 2 / (1 + exp(2 * x))
        cap = CAP * LOG2_E / scale
        scores = tl.fma(-2 * cap, 1 / (1 + tl.exp2(scores * (2 * scale / CAP))), cap)
    if slopes is not None:
        scores = tl.fma(-slopes, (queries - keys).to(tl.float32), scores)
    return scores


@triton.jit
def visible(keys: tl.tensor, queries: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return (keys <= queries) & (keys > queries - WINDOW) if WINDOW else keys <= queries


@triton.jit
def weigh(
    scores: tl.tensor,  # [queries, tile], not yet scaled, with -inf where hidden
    top: tl.tensor,
    scale: float,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's weights, the new top, and the factor by which the state so far fades."""
    new_top = tl.maximum(top, tl.max(scores, 1)[:, None] * scale)
    return tl.exp2(tl.fma(scores, scale, -new_top)), new_top, tl.exp2(top - new_top)


@triton.jit
def fold(earlier: "State", later: "State") -> "State":
    top = tl.maximum(earlier[0], later[0])
    a, b = tl.exp2(earlier[0] - top), tl.exp2(later[0] - top)
    return top, tl.fma(earlier[1], a, later[1] * b), tl.fma(earlier[2], a, later[2] * b)


@triton.jit
def finish(state: "State") -> tl.tensor:
    return state[2] * (1 / state[1])
