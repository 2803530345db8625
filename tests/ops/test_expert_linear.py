"""The grouped GEMM for experts that the caller has chosen."""

import pytest
import torch

from relight.ops import kernels, reference
from tests.support.tensors import DEVICE, assert_close, every_dtype, randn


@every_dtype
@pytest.mark.parametrize("rows_per_input", [1, 3])
def test_each_row_takes_its_own_experts_matrix(dtype, rows_per_input):
    x, weight = randn(7, 40, dtype=dtype), randn(4, 24, 40, dtype=dtype) / 8
    expert_ids = torch.randint(1, 4, (7 * rows_per_input,), dtype=torch.int32, device=DEVICE)  # the first gets no row
    expected = (weight[expert_ids].float() @ x.repeat_interleave(rows_per_input, 0).float()[..., None])[..., 0]
    for ops in reference, kernels:
        assert_close(ops.expert_linear(x, expert_ids, weight), expected, dtype)
