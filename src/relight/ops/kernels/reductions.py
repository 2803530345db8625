"""Reductions whose result does not depend on a tensor's layout over threads, which varies with the loaded dtype."""

import triton
import triton.language as tl


@triton.jit
def fixed_point_sum(x: tl.tensor) -> tl.tensor:
    """Sum non-negative values as integers, so that their order does not matter.

    The sum must be below 2^24. A NaN among the values makes it NaN.
    """
    return tl.sum((x * 2.0**38).to(tl.int64)).to(tl.float32) * 2.0**-38 + tl.sum(x * 0)
