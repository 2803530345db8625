"""Chained launches: from compute capability 9.0, a kernel starts while those before it still run.

It gets ready, a matrix product by fetching weights, and then waits for them. Before that it writes nothing, and reads
only weights and what the host sent. Some program of every kernel must wait, since the next waits for that one alone.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from relight.ops.kernels import card


def pdl_options() -> dict[str, bool]:
    """The launch options of a kernel that takes `USE_PDL`."""
    return dict.fromkeys(("USE_PDL", "launch_pdl"), card.describe().capability >= 90)


@triton.jit
def start_next(USE_PDL: tl.constexpr) -> None:
    """The next kernel may start once every program has called this, or has ended."""
    if USE_PDL:
        gdc_launch_dependents()


@triton.jit
def await_inputs(USE_PDL: tl.constexpr) -> None:
    if USE_PDL:
        gdc_wait()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Have 64 bytes at each pointer brought into the L2 cache, which later writes keep true."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)
