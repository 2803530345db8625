"""The online softmax of both attention kernels, which gives a query the same bits in any kernel and any query tile.

A sequence's keys are cut into partitions, and those into KV tiles, at fixed positions. A partition's tiles are
accumulated in order into an empty state, and the partitions' states are merged in order, whether one program computed
them all or each had its own (split-KV). Masked keys leave a state exactly as it is. Every sum has an explicit order,
and no multiply-add is left for the compiler to fuse.
"""

import triton
import triton.language as tl

# A state is (row_max, row_sum, acc), shaped [queries, 1], [queries, 1] and [queries, head_dim]. `row_max` is the
# largest score so far, in base 2. `row_sum` is the sum of p = exp2(score - row_max), and `acc` is the sum of p * value.
# Until a partition ends, `row_sum` is kept as TILE_SIZE / 2 partial sums, which threads update without communicating.
State = tuple[tl.tensor, tl.tensor, tl.tensor]
INITIAL_MAX = tl.constexpr(-1e38)  # finite, so that a query which sees no key of a partition makes no NaN
LOG2_E = tl.constexpr(1.4426950408889634)
NO_FP_FUSION = {"enable_fp_fusion": False}  # the launch option that every attention kernel needs


def partition_end_on_host(start: int, padded_dim: int) -> int:
    """Return the end of the partition that begins at key `start`.

    Partitions grow along the sequence: short ones spread a short decode over the GPU, and long ones spare a long
    prefill most of the merging. The first are 256 keys, or fewer where heads are so wide that they take as many bytes.
    """
    return start + min(max(start // 256 * 64, min(32768 // padded_dim, 256)), 1024)


partition_end = triton.jit(partition_end_on_host)


@triton.jit
def add_halves(x: tl.tensor) -> tl.tensor:
    """Add the right half of the columns of `x` to the left half."""
    return tl.sum(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), 1)


@triton.jit
def ordered_row_sum(x: tl.tensor) -> tl.tensor:
    """Sum each row of up to 32 columns, pairwise. The order of a longer `tl.sum` depends on the tensor's layout."""
    x = tl.sum(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]), 2)
    for _ in tl.static_range(4):
        if x.shape[1] > 1:
            x = add_halves(x)
    return x


@triton.jit
def window_start(position: tl.tensor, WINDOW: tl.constexpr, TILE_SIZE: tl.constexpr) -> tl.tensor:
    """Return the start of the first KV tile that overlaps the sliding window of a query at `position`."""
    return tl.maximum(position + 1 - WINDOW, 0) // TILE_SIZE * TILE_SIZE


@triton.jit
def boundary_after(key_position: tl.tensor, PADDED_DIM: tl.constexpr) -> tl.tensor:
    """Return the end of the partition that holds the key at `key_position`."""
    boundary = key_position * 0
    while boundary <= key_position:
        boundary = partition_end(boundary, PADDED_DIM)
    return boundary


@triton.jit
def apply_softcap_and_alibi(
    scores: tl.tensor,  # [queries, TILE_SIZE]
    key_positions: tl.tensor,  # [1, TILE_SIZE]
    query_positions: tl.tensor,  # [queries, 1]
    scale: float,
    SOFTCAP: tl.constexpr,
    alibi_slopes: tl.tensor | None,  # [queries, 1], in the units of the scores
) -> tl.tensor:
    """Apply the soft cap and the ALiBi bias to unscaled scores. The result is unscaled too."""
    if SOFTCAP > 0:  # tanh(x) is 1 - 2 / (1 + exp(2 * x))
        cap = SOFTCAP * LOG2_E / scale
        scores = tl.fma(-2 * cap, 1 / (1 + tl.exp2(scores * (2 * scale / SOFTCAP))), cap)
    if alibi_slopes is not None:
        scores = tl.fma(-alibi_slopes, (query_positions - key_positions).to(tl.float32), scores)
    return scores


@triton.jit
def causal_mask(key_positions: tl.tensor, query_positions: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """Return which keys each query sees: those up to its own, within the sliding window if there is one."""
    mask = key_positions <= query_positions
    if WINDOW:
        mask &= key_positions > query_positions - WINDOW
    return mask


@triton.jit
def softmax_step(
    scores: tl.tensor,  # [queries, TILE_SIZE], unscaled, with -inf where masked
    row_max: tl.tensor,
    scale: float,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a KV tile's unnormalized probabilities, the new `row_max`, and `alpha`, which rescales the old state."""
    new_max = tl.maximum(row_max, tl.max(scores, 1)[:, None] * scale)
    p = tl.exp2(tl.fma(scores, scale, -new_max))
    alpha = tl.exp2(row_max - new_max)
    return p, new_max, alpha


@triton.jit
def merge_states(earlier: "State", later: "State") -> "State":
    """Merge the softmax states of two consecutive ranges of keys."""
    earlier_max, earlier_sum, earlier_acc = earlier
    later_max, later_sum, later_acc = later
    row_max = tl.maximum(earlier_max, later_max)
    alpha, beta = tl.exp2(earlier_max - row_max), tl.exp2(later_max - row_max)
    return row_max, tl.fma(earlier_sum, alpha, later_sum * beta), tl.fma(earlier_acc, alpha, later_acc * beta)


@triton.jit
def add_sink(state: "State", sinks: tl.tensor | None, heads: tl.tensor) -> "State":
    """Add each query's sink, if there are any, to a state that has all of its keys.

    A sink is a score without a value, so only `row_sum` grows. If that overflows, the output is rightly 0.
    """
    row_max, row_sum, acc = state
    if sinks is not None:
        row_sum += tl.exp2(tl.fma(tl.load(sinks + heads), LOG2_E, -row_max))
    return row_max, row_sum, acc


@triton.jit
def normalize(state: "State") -> tl.tensor:
    """Divide a state's accumulator by its `row_sum`, which gives attention's output."""
    _row_max, row_sum, acc = state
    return acc * (1 / row_sum)
