"""The barriers of a ring buffer in shared memory, which one producer fills for two consumers in a Gluon kernel."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

# For each stage, a barrier that says that it is full, and one that says that it is empty.
Barriers = tuple[gl.shared_memory_descriptor, gl.shared_memory_descriptor]

tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)  # Triton 3.6 has only the second name


@gluon.jit
def make_barriers(NUM_STAGES: gl.constexpr, NUM_ARRIVALS: gl.constexpr) -> "Barriers":
    """Allocate the barriers. A stage is full after `NUM_ARRIVALS`, and empty once both consumers have arrived."""
    full = gl.allocate_shared_memory(gl.int64, [NUM_STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [NUM_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(NUM_STAGES):
        mbarrier.init(full.index(stage), NUM_ARRIVALS)
        mbarrier.init(empty.index(stage), 2)
    fence_async_shared()
    return full, empty


@gluon.jit
def wait_until_full(barriers: "Barriers", count: tl.tensor) -> tl.tensor:
    """Wait for the item that `count` others have come before, and return its stage."""
    NUM_STAGES: gl.constexpr = barriers[0].shape[0]
    mbarrier.wait(barriers[0].index(count % NUM_STAGES), count // NUM_STAGES & 1)
    return count % NUM_STAGES


@gluon.jit
def wait_until_empty(barriers: "Barriers", count: tl.tensor) -> tl.tensor:
    """Wait for room for the item that `count` others have come before, and return its stage."""
    NUM_STAGES: gl.constexpr = barriers[1].shape[0]
    mbarrier.wait(barriers[1].index(count % NUM_STAGES), count // NUM_STAGES & 1 ^ 1)
    return count % NUM_STAGES


@gluon.jit
def release(barriers: "Barriers", stage: tl.tensor) -> None:
    """Say that this consumer has read all of a stage."""
    mbarrier.arrive(barriers[1].index(stage))
