"""The activations, plain and gated."""

import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.pdl import await_inputs, pdl_options, start_next
from relight.ops.settings import Activation

TILE = 1024


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """In float32."""
    x = x.to(tl.float32)
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 * y)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        x = tl.where(x < 0, 0.0, x)
    return x


@triton.jit
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    start_next(USE_PDL)
    await_inputs(USE_PDL)
    tiles: tl.constexpr = (WIDTH + TILE - 1) // TILE
    token = (tl.program_id(0) // tiles).to(tl.int64)
    columns = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    x += token * (1 + GATED) * WIDTH + columns
    result = activated(tl.load(x, inside, other=0.0), ACTIVATION)
    if GATED:
        result *= tl.load(x + WIDTH, inside, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, result, inside)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    tokens, width = x.shape[0], x.shape[1] // (1 + gated)
    out = x.new_empty(tokens, width)
    _activate[(tokens * triton.cdiv(width, TILE),)](x, out, width, TILE, activation, gated, **pdl_options())
    return out
