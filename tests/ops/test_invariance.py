"""With a weight of any form, a row gets the same bits among any number of rows."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from relight.models.warm_up import GEMM_ROWS
from tests.support.matrices import FP8_FORMS, random_weight
from tests.support.tensors import DEVICE, on_hopper, randn

pytest.importorskip("triton")
from triton.runtime import interpreter

from relight.ops import kernels
from relight.ops.kernels import device, gemm, moe
from relight.ops.kernels.gemm import tuned
from tests.ops import test_attention

FORMS = [
    "int4",
    "int4 ordered",
    "int4 by 50",
    "int8",
    *FP8_FORMS,
    "nvfp4",
    pytest.param("mxfp4", marks=pytest.mark.gpu),
]
EXPERT_FORMS = ["dense", "int4", "int4 ordered", "int8", *FP8_FORMS, "nvfp4", "mxfp4"]
# N, K, gated and bias. They have 8 uneven segments, 2 segments, and a K that ends inside every tile.
LAYERS = [(4608, 3584, False, True), (16384, 2048, True, False), (1792, 4880, True, True)]
# For the warp-specialized kernel: outputs that end inside a tile and inside a slab, and a K shorter than its pipeline.
# One token takes less than a dot of the first two, and several dots of the last.
BLOCKWISE_LAYERS = [(2 * 2120, 256, True, True), (8200, 1024, False, False), (1000, 5120, False, True)]
# The same for the dense routers and gates of the mixtures and the hybrids, and for layers of Falcon, OPT and Gemma.
OTHER_FAMILIES = [
    *((n, k, False, False) for n, k in [(8, 4096), (128, 2048), (257, 2048), (1, 2048), (64, 2048), (96, 5120)]),
    (32, 2880, False, True),
    (80, 6144, True, True),
    (64, 8192, False, False),
    *((n, k, False, False) for n, k in [(4672, 4544), (4544, 18176), (18432, 2304), (1152, 6912)]),
    *((n, k, False, True) for n, k in [(16384, 4096), (768, 3072)]),
]
MANY_COUNTS = sorted({1, 3, 700, 1500, 4096, 4099, *GEMM_ROWS, *(rows + 1 for rows in GEMM_ROWS)})


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def counts_that_differ(compute, counts):
    """List the numbers of last rows whose results differ from what they are among the most. `compute` takes a slice."""
    whole = compute(slice(-counts[-1], None))
    assert whole.isfinite().all()
    assert whole.any()
    return [count for count in counts[:-1] if not torch.equal(compute(slice(-count, None)), whole[-count:])]


def check_linear(form, dtype, counts, n, k, gated, biased):
    weight, x = random_weight(form, n, k, dtype, DEVICE), randn(counts[-1], k, dtype=dtype)
    bias = randn(n, dtype=dtype) if biased else None
    assert counts_that_differ(lambda rows: kernels.linear(x[rows].clone(), weight, bias, gated), counts) == []


def check_experts(form, dtype, counts, num_experts, hidden, intermediate):
    shapes = (2 * intermediate, hidden), (hidden, intermediate)
    weights = [random_weight(form, num_experts * n, k, dtype, DEVICE, [num_experts]) for n, k in shapes]
    x, logits = randn(counts[-1], hidden, dtype=dtype), randn(counts[-1], num_experts, dtype=dtype)

    def compute(rows):
        return kernels.experts(x[rows].clone(), logits[rows].clone(), *weights, 2, True)

    assert counts_that_differ(compute, counts) == []


def accumulate(a, b, acc):
    """Return `acc + a @ b` as tensor cores do, 16 products at a time, but with so few bits that any order shows."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    for start in range(0, a.shape[-1], 16):
        acc = (acc + a[..., start : start + 16] @ b[..., start : start + 16, :]).astype(np.float32)
        acc = (acc.view(np.int32) & -(2**10)).view(np.float32)
    return acc


@pytest.mark.skipif(DEVICE != "cpu", reason="needs Triton's interpreter")
class TestTheOrderOfSums:
    @pytest.fixture(autouse=True)
    def _tensor_cores(self, monkeypatch):
        """The interpreter and torch multiply with BLAS, whose order depends on the shapes."""

        def dot(builder, a, b, acc, *options):
            return interpreter.TensorHandle(accumulate(a.data, b.data, acc.data), acc.dtype.scalar)

        def cublas(x, weight, bias):
            out = torch.from_numpy(accumulate(x.numpy(), weight.numpy().T, 0))
            return (out if bias is None else out + bias).to(x.dtype)

        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
        monkeypatch.setattr(F, "linear", cublas)

    @pytest.mark.parametrize("form", FORMS)
    def test_a_linear_layer(self, form):
        """K has ten panels, of which the last is short, so the segments are uneven."""
        check_linear(form, torch.float16, [1, 9, 17, 33, 129, 513], 32, 1168, gated=True, biased=True)

    def test_one_token_with_scales_by_block(self):
        """It takes two dots, of which the second is short."""
        with mock.patch.object(gemm.gemv, "launch", wraps=gemm.gemv.launch) as launch:
            check_linear("fp8 blocks", torch.float16, [1, 2], 40, 2432, gated=True, biased=True)
            check_experts("fp8 blocks", torch.float16, [1, 2], num_experts=3, hidden=256, intermediate=256)
        assert launch.call_count == 3

    def test_a_narrow_dense_layer(self):
        check_linear("dense", torch.float16, [1, 17, 129, 1025], 17, 1168, gated=False, biased=True)

    @pytest.mark.parametrize(("n", "k"), [(16, 200), (16, 72), (9, 300)], ids=["2 segments", "1 segment", "unaligned"])
    def test_other_integer_matrices(self, n, k):
        check_linear("int4", torch.float16, [1, 129, 700], n, k, gated=False, biased=False)

    @pytest.mark.parametrize("form", ["int4", "fp8 weights by 32", "fp8 blocks"])
    def test_the_tiles_of_other_gpus(self, form, monkeypatch):
        l40 = device.DeviceProperties(capability=89, num_sms=4, shared_memory_per_sm=99 * 1024)
        # Only the choice of tiles sees that GPU, since the interpreter cannot run its inline PTX.
        monkeypatch.setattr(gemm.choice, "device", SimpleNamespace(properties=lambda: l40))
        check_linear(form, torch.float16, [1, 9, 33, 129], 16, 1168, gated=False, biased=False)

    @pytest.mark.parametrize("form", ["dense", "int4 ordered", "fp8", "fp8 blocks", "fp8 weights by 32", "mxfp4"])
    def test_experts(self, form):
        check_experts(form, torch.float16, [1, 9, 33], num_experts=2, hidden=272, intermediate=32)


@pytest.mark.gpu
@on_hopper
class TestOnHopper:
    @pytest.mark.parametrize("layer", LAYERS, ids=str)
    @pytest.mark.parametrize("form", FORMS)
    def test_a_linear_layer(self, form, layer):
        check_linear(form, torch.bfloat16, MANY_COUNTS, *layer)

    @pytest.mark.parametrize("layer", BLOCKWISE_LAYERS, ids=str)
    def test_uneven_layers_with_scales_by_block(self, layer):
        check_linear("fp8 blocks", torch.bfloat16, MANY_COUNTS, *layer)

    @pytest.mark.parametrize(("block_n", "num_warps"), [(8, 4), (32, 4), (32, 8)])
    def test_one_token_whose_last_dot_is_half_padding(self, block_n, num_warps):
        """In the first two tiles, ptxas has filled that padding with NaN."""
        weight, x = random_weight("fp8 blocks", 1024, 5120, None, DEVICE), randn(2, 5120, dtype=torch.bfloat16)
        tile = gemm.table.gemv_tile(1024, 5120)._replace(block_n=block_n, num_warps=num_warps)
        assert torch.equal(gemm.run_gemm(x[:1], weight, None, False, tile), kernels.linear(x, weight, None, False)[:1])

    @pytest.mark.parametrize("form", ["int4", "int8", "fp8 weights", "nvfp4"])
    def test_a_linear_layer_in_float16(self, form):
        check_linear(form, torch.float16, MANY_COUNTS, *LAYERS[0])

    @pytest.mark.parametrize("layer", OTHER_FAMILIES, ids=str)
    def test_the_dense_layers_of_other_families(self, layer):
        check_linear("dense", torch.bfloat16, sorted({*MANY_COUNTS, *range(193, 4096, 61)}), *layer)

    @pytest.mark.parametrize("form", EXPERT_FORMS)
    def test_experts(self, form):
        check_experts(form, torch.bfloat16, MANY_COUNTS, num_experts=16, hidden=2048, intermediate=768)

    @pytest.mark.parametrize("shape", [(9, 3, 64, 64), (24, 4, 256, 64)], ids=str)
    def test_an_fp8_cache_with_other_head_sizes(self, shape, monkeypatch):
        test_attention.test_a_query_gets_the_same_bits_however_it_is_computed(torch.bfloat16, shape, "fp8", monkeypatch)

    @pytest.mark.parametrize(
        "entry", tuned.read(tuned.FOLDER / "sm_90.json"), ids=lambda each: str((*each[0], each[1]))
    )
    def test_a_measured_tile_gives_the_bits_of_the_rules(self, entry, monkeypatch):
        (form, n, k, gated, num_experts), m = entry.matrix, entry.max_m or entry.min_m
        form = {"int": "mxfp4", "fp8_blockwise": "fp8 blocks", "w8a16": "fp8 weights"}.get(form, form)
        weight = random_weight(form, max(num_experts, 1) * n, k, torch.bfloat16, DEVICE)
        x, experts = randn(m, k, dtype=torch.bfloat16), torch.randint(max(num_experts, 1), [m], device=DEVICE).int()

        def compute():
            if num_experts:
                routing = moe._route(experts, num_experts, 1 if entry.min_m == 1 else m)._replace(rows_per_input=1)
                return gemm.grouped_gemm(x, weight, gated, routing)
            return kernels.linear(x, weight, None, gated)

        assert tuned.find(m, *entry.matrix) == entry.tile
        measured = compute()
        monkeypatch.setattr(tuned, "find", lambda *_: None)
        assert torch.equal(measured, compute())
