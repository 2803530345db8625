"""Activation functions, plain and gated, and the sigmoid gate on a layer's output."""

import triton
import triton.language as tl
from torch import Tensor

from relight.ops.kernels.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from relight.ops.kernels.sizes import cdiv
from relight.ops.settings import Activation

BLOCK = 1024


@triton.jit
def apply_activation(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Apply the named activation function to `x`, in float32."""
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
def _activation_kernel(
    x: tl.tensor,  # [tokens, WIDTH], or [tokens, 2 * WIDTH] if gated
    out: tl.tensor,  # [tokens, WIDTH]
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)
    NUM_TILES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // NUM_TILES).to(tl.int64)
    columns = tl.program_id(0) % NUM_TILES * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    x += token * (1 + GATED) * WIDTH + columns
    result = apply_activation(tl.load(x, mask, other=0.0), ACTIVATION)
    if GATED:
        result *= tl.load(x + WIDTH, mask, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, result, mask)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    """Apply an activation function to `x`, or if `gated` to its first half, which then multiplies the second."""
    num_tokens = x.shape[0]
    width = x.shape[1] // 2 if gated else x.shape[1]
    out = x.new_empty(num_tokens, width)
    grid = (num_tokens * cdiv(width, BLOCK),)
    _activation_kernel[grid](x, out, width, BLOCK, activation, gated, **pdl_options())
    return out


@triton.jit
def _sigmoid_gate_kernel(
    x: tl.tensor,  # [tokens, WIDTH]
    gate: tl.tensor,
    gate_stride: int,
    addend: tl.tensor | None,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    GATE_PER_TOKEN: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets, mask = token * WIDTH + columns, columns < WIDTH
    gate += token * gate_stride
    gates = tl.load(gate) if GATE_PER_TOKEN else tl.load(gate + columns, mask, other=0.0)
    result = tl.load(x + offsets, mask, other=0.0).to(tl.float32) * tl.sigmoid(gates.to(tl.float32))
    if addend is not None:
        result += tl.load(addend + offsets, mask, other=0.0)
    tl.store(out + offsets, result, mask)


def sigmoid_gate(x: Tensor, gate: Tensor, addend: Tensor | None) -> Tensor:
    """Multiply `x` by the sigmoid of `gate`, and add `addend`."""
    num_tokens, width = x.shape
    out = x.new_empty(x.shape)
    grid = (num_tokens, cdiv(width, BLOCK))
    _sigmoid_gate_kernel[grid](x, gate, gate.stride(0), addend, out, width, gate.shape[1] == 1, BLOCK, **pdl_options())
    return out
