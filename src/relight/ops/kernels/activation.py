"""The gated activation."""

import triton
import triton.language as tl
from torch import Tensor

TILE = 1024


@triton.jit
def _silu_gate(x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    tiles: tl.constexpr = (WIDTH + TILE - 1) // TILE
    token = (tl.program_id(0) // tiles).to(tl.int64)
    columns = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gate = tl.load(x + token * 2 * WIDTH + columns, inside, other=0.0).to(tl.float32)
    up = tl.load(x + (token * 2 + 1) * WIDTH + columns, inside, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def silu_gate(x: Tensor) -> Tensor:
    tokens, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty(tokens, width)
    _silu_gate[(tokens * triton.cdiv(width, TILE),)](x, out, width, TILE)
    return out
