"""The arithmetic of one interval, which gives a token the same bits in the fused kernel and in the staged ones.

A token's row depends on earlier rows alone, and later rows meet it only as products with exact zeros. Every sum outside
a `tl.dot` has an explicit order, and no multiply-add is left for the compiler to fuse. Whatever the staged kernels pass
through memory is rounded here, so the fused kernel rounds it too.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from relight.ops import reference_delta_rule
from relight.ops.kernels.gemm.dot import INTERPRETED
from relight.ops.kernels.paged_attention.online_softmax import LOG2_E
from relight.ops.kernels.recurrent.records import FIRST_VALUE, INTERVAL, KEY, QUERY, Source, first_channel, load_pieces

L2_EPS = tl.constexpr(reference_delta_rule.L2_EPS)


class Window(NamedTuple):
    """What the convolution of one piece needs, as [tokens, features] for each tap."""

    weights: tuple[tl.tensor, ...]
    inputs: tuple[tl.tensor, ...]


@triton.jit
def _row_sum(x: tl.tensor) -> tl.tensor:
    """Sum each row of up to 128 columns, pairwise. The order of a longer `tl.sum` depends on the tensor's layout."""
    for _ in tl.static_range(6):
        if x.shape[1] > 2:
            x = tl.sum(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]), 2)
    return tl.sum(x, 1)


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    denominator = 1 + tl.exp2(x * -LOG2_E)
    if INTERPRETED:
        reciprocal = 1 / denominator
    else:  # Triton's division takes several instructions more, for denominators whose reciprocal is next to nothing.
        reciprocal = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [denominator], tl.float32, True, 1)
    return x * reciprocal


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small  # A slow decay depends on the digits that this loses, which the quotient puts back.
    return tl.maximum(x, 0.0) + tl.where(rounded == 1, small, tl.log(rounded) * (small / (rounded - 1)))


@triton.jit
def load_window(
    source: Source,
    conv: tl.tensor,
    piece: tl.tensor,
    position: tl.tensor,  # where the interval begins
    features: tl.tensor,
    S: tl.constexpr,
) -> Window:
    """Load what `convolve` needs for some features of one piece.

    That is a step of its own so that several pieces' loads can be in flight, which no barrier may come between.
    """
    NUM_CHANNELS: tl.constexpr = S.key_heads * (FIRST_VALUE + S.values_per_key) * S.dim
    positions = position + tl.arange(0, INTERVAL)
    # Each token loads its own weights, which so come in the inputs' layout.
    channels = first_channel(source.key_head, piece, S) + features[None, :] + tl.zeros_like(positions)[:, None]
    weights, inputs = (), ()
    for tap in tl.static_range(S.history + 1):
        weights += (tl.load(conv + tap * NUM_CHANNELS + channels),)  # type: ignore[assignment]
        inputs += (load_pieces(source, piece, positions + (tap - S.history), features, S),)  # type: ignore[assignment]
    return Window(weights, inputs)


@triton.jit
def convolve(window: Window) -> tl.tensor:
    """Return [tokens, features] after the convolution and its SiLU, in float32."""
    total = tl.zeros(window.inputs[0].shape, tl.float32)
    for tap in tl.static_range(len(window.weights)):
        total = tl.fma(window.inputs[tap].to(tl.float32), window.weights[tap].to(tl.float32), total)
    return _silu(total)


@triton.jit
def queries_and_keys(
    source: Source, conv: tl.tensor, position: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the normalized queries and keys of the interval that begins at `position`, each as [tokens, dim]."""
    DTYPE: tl.constexpr = source.inputs.qkv.dtype.element_ty
    features = tl.arange(0, S.dim)
    query_window = load_window(source, conv, QUERY, position, features, S)
    key_window = load_window(source, conv, KEY, position, features, S)
    return _l2_norm(convolve(query_window), S.dim**-0.5).to(DTYPE), _l2_norm(convolve(key_window), 1.0).to(DTYPE)


@triton.jit
def _l2_norm(x: tl.tensor, scale: tl.constexpr) -> tl.tensor:
    return x * (tl.rsqrt(_row_sum(x * x) + L2_EPS) * scale)[:, None]


@triton.jit
def solve(
    queries: tl.tensor, keys: tl.tensor, b: tl.tensor, a: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return `solved`, `scores` and `log_fade`, which do not depend on the state. The reference describes them."""
    PRECISION: tl.constexpr = "ieee" if keys.dtype == tl.float32 else "tf32"
    i, j = tl.arange(0, INTERVAL)[:, None], tl.arange(0, INTERVAL)[None, :]
    beta = (1 / (1 + tl.exp(-b.to(tl.float32)))).to(b.dtype).to(tl.float32)
    log_decay = -tl.exp(a_log.to(tl.float32)) * _softplus(a.to(tl.float32) + dt_bias.to(tl.float32))
    log_fade = _row_sum(tl.where(i >= j, log_decay[None, :], 0.0))
    between = tl.exp(log_fade[:, None] - log_fade[None, :])
    scores = tl.where(i >= j, tl.dot(queries, keys.T, input_precision="ieee") * between, 0.0)
    system = tl.where(i > j, tl.dot(keys, keys.T, input_precision="ieee") * between * beta[:, None], 0.0)
    # Invert the identity plus `system`, by doubling the size of the inverted blocks on the diagonal from 2 to 16.
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where((i ^ j) == 1, system, 0.0)
    for level in tl.static_range(1, 4):
        corners = tl.where((i ^ j) >> level == 1, system, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return (inverse * beta[None, :]).to(keys.dtype), scores.to(keys.dtype), log_fade


@triton.jit
def read_out(
    state: tl.tensor,  # [values, dim], for some or all of a head's values
    queries: tl.tensor,  # [tokens, dim]
    keys: tl.tensor,  # [tokens, dim]
    values: tl.tensor,  # [tokens, values]
    solved: tl.tensor,
    scores: tl.tensor,
    log_fade: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the results as [tokens, values], and the updates to the state as [values, tokens]."""
    narrow, fade = state.to(keys.dtype), tl.exp(log_fade)[None, :]
    unpredicted = values.T.to(tl.float32) - tl.dot(narrow, keys.T, input_precision="ieee") * fade
    results = tl.dot(narrow, queries.T, input_precision="ieee") * fade
    updates = tl.dot(unpredicted.to(keys.dtype), solved.T, input_precision="ieee")
    results = tl.dot(updates.to(keys.dtype), scores.T, results, input_precision="ieee")
    return results.to(keys.dtype).T, updates


@triton.jit
def next_state(state: tl.tensor, keys: tl.tensor, updates: tl.tensor, log_fade: tl.tensor) -> tl.tensor:
    """Return the state after a complete interval."""
    whole = tl.sum(tl.where(tl.arange(0, INTERVAL) == INTERVAL - 1, log_fade, 0.0))
    faded = (updates * tl.exp(whole - log_fade)[None, :]).to(keys.dtype)
    return tl.dot(faded, keys, state * tl.exp(whole), input_precision="ieee")


@triton.jit
def gated_norm(results: tl.tensor, gates: tl.tensor, weight: tl.tensor, eps: float) -> tl.tensor:
    """Apply the RMS norm and the output's gate to [rows, dim], where a row is one head of one token."""
    wide = results.to(tl.float32)
    normed = wide * tl.rsqrt(_row_sum(wide * wide) * (1 / results.shape[1]) + eps)[:, None]
    weighted = (normed.to(results.dtype).to(tl.float32) * weight.to(tl.float32)[None, :]).to(weight.dtype)
    return (weighted.to(tl.float32) * _silu(gates.to(tl.float32))).to(results.dtype)
