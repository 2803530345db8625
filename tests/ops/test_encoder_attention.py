"""An encoder's attention: the kernel against the reference, and that against the formula."""

import numpy as np
import pytest
import torch

from relight.ops import reference
from tests.support.tensors import assert_close, every_dtype, randn, tensor

pytest.importorskip("triton")
from relight.ops import kernels


def attend(ops, qkv, lengths):
    plan = tensor(ops.plan_encoder_attention(np.array(lengths)), torch.int32)
    return ops.encoder_attention(*qkv.unbind(1), plan, 0.2)


def test_in_the_reference_a_token_sees_all_of_its_own_sequence():
    lengths = [1, 70, 5]
    qkv, owners = randn(76, 3, 2, 8), tensor(np.repeat(range(3), lengths))
    q, k, v = qkv.permute(1, 2, 0, 3)
    scores = (0.2 * q @ k.mT).masked_fill(owners[:, None] != owners, -torch.inf)
    assert_close(attend(reference, qkv, lengths), (scores.softmax(-1) @ v).transpose(0, 1), torch.float32)


@every_dtype
@pytest.mark.parametrize("head_dim", [26, 64, 128])
def test_the_kernel_equals_the_reference(dtype, head_dim):
    lengths = [1, 64, 3, 131]
    qkv = randn(sum(lengths), 3, 2, head_dim, dtype=dtype)
    assert_close(attend(kernels, qkv, lengths), attend(reference, qkv.float(), lengths), dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter, about NaN
def test_a_sequences_bits_do_not_depend_on_its_neighbours():
    qkv = randn(120, 3, 2, 32, dtype=torch.float16)
    qkv[:13] = qkv[110:] = torch.nan
    assert torch.equal(attend(kernels, qkv[13:110], [97]), attend(kernels, qkv, [13, 97, 10])[13:110])
