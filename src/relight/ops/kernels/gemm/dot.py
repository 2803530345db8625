"""The step of a GEMM's loop whose left operand was computed in registers, as a dequantized weight is."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot_from_registers(w: tl.tensor, a: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Return `acc + w @ a`, and wait for the tensor cores before the loop goes on.

    Left to itself, Triton 3.6 computes the next `w` into registers that a WGMMA may still read, which now and then
    gives a wrong result (https://github.com/triton-lang/triton/issues/9433). It overlaps a dot with the next iteration
    only if nothing else uses the accumulator, so this passes that through an instruction that does nothing.
    """
    if not INTERPRETED:
        acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, True, 1)
    return tl.dot(w, a, acc, input_precision="ieee")
