"""Programmatic dependent launch (PDL): from compute capability 9.0, a kernel starts while earlier ones still run.

A kernel runs its prologue, in which a GEMM prefetches weights, and then waits for the earlier kernels. Before the wait
it must write nothing, and read only weights and what the host sent. At least one program of every kernel must wait,
because the next kernel waits only for its direct predecessor. A verdict may change what the host sent, but only
before a pass's first kernel, which does not use PDL.

The grouped GEMM of one token lets the next kernels start only after its own wait, so those may read its routing early.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from relight.ops.kernels import device


def pdl_options() -> dict[str, bool]:
    """Return the launch options for a kernel that takes `USE_PDL`."""
    supported = device.properties().capability >= 90
    return {"USE_PDL": supported, "launch_pdl": supported}


@triton.jit
def pdl_launch_dependents(USE_PDL: tl.constexpr) -> None:
    """Allow the next kernel to start, which it may once every program has called this or has ended."""
    if USE_PDL:
        gdc_launch_dependents()


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    """Wait until the previous kernel has ended and its writes are visible."""
    if USE_PDL:
        gdc_wait()


@triton.jit
def prefetch_l2(pointers: tl.tensor) -> None:
    """Prefetch 64 bytes at each pointer into L2. That is safe before the wait, since L2 sees later writes."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)
