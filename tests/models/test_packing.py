import pytest
import torch
import torch.nn.functional as F

from relight.models.layers import packing

needs_fbgemm = pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="needs AVX2")


def weight_saved_in(dtype, size=0.02):
    torch.manual_seed(0)
    return (torch.randn(packing.CHECKED_ROWS + 37, 75) * size).to(dtype).float()


def entries_of(gemm, weight):
    return gemm(torch.eye(weight.shape[1])).T


@needs_fbgemm
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float16, 0.02), (torch.float16, 1e4), *((torch.bfloat16, size) for size in (0, 1e-20, 1e-6, 0.02, 1e20))],
)
def test_a_weight_saved_in_16_bits_is_kept_in_16_bits_exactly(dtype, size, monkeypatch):
    monkeypatch.delattr(packing, "_in_32_bits")
    weight = weight_saved_in(dtype, size)
    assert torch.equal(entries_of(packing.pack(weight, None), weight), weight_saved_in(dtype, size))


@needs_fbgemm
def test_one_entry_that_needs_32_bits_is_not_rounded():
    weight = weight_saved_in(torch.bfloat16)
    weight[-1, -1] = 1e-4 * (1 + 2**-20)
    assert torch.equal(entries_of(packing.pack(weight, None), weight), weight)


@needs_fbgemm
@pytest.mark.parametrize("damage", [torch.nan, torch.inf, -torch.inf])
def test_a_damaged_weight_is_not_hidden(damage):
    weight = weight_saved_in(torch.bfloat16)
    weight[5, 5] = damage
    assert packing.pack(weight, None)(torch.ones(1, 75))[0].isfinite().tolist().count(False) == 1


@needs_fbgemm
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rows", [1, 7, 300])
def test_a_packed_gemm_has_float32_precision(dtype, rows):
    weight = weight_saved_in(dtype)
    x, bias = torch.randn(rows, 75) * 1e6, torch.randn(len(weight)) * 1e5  # past float16's range
    expected = F.linear(x.double(), weight.double(), bias.double())
    assert (packing.pack(weight, bias)(x) - expected).norm() < 5e-7 * expected.norm()
