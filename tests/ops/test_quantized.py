"""The quantized GEMMs and the MoE kernels against their references."""

import pytest
import torch

from relight.ops import reference
from relight.ops.weights import Fp8Weight, IntWeight, dequantize, pack_codes, slice_out_features
from tests.support.matrices import FP4_FORMS, FP8_FORMS, INT_FORMS, random_weight
from tests.support.tensors import DEVICE, TOLERANCE, every_dtype, every_half, on_hopper, randn

pytest.importorskip("triton")
from relight.ops import kernels
from relight.ops.kernels import device, fp8, gemm
from relight.ops.kernels.gemm import packed, table

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter, about NaN

TILES = sorted(
    {("int4", tile) for *_, tile in table.INT_QUANTIZED if tile}
    | {("nvfp4", tile) for *_, tile in table.INT_QUANTIZED if DEVICE == "cuda"}  # only its compiled layouts differ
    | {("fp8", tile) for *_, tile in table.FP8_PER_CHANNEL + table.PORTABLE}
    | {("fp8 blocks", tile) for *_, tile in table.FP8_BLOCKWISE if tile.kernel == "streamed"}
)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def as_run(weight):
    """Return the weight as the kernels treat it: an A100 has no FP8 GEMM, so its inputs are not quantized."""
    unsupported = isinstance(weight, Fp8Weight) and device.properties().capability in range(80, 89)
    return weight._replace(activations=False) if unsupported else weight


def assert_near(actual, expected, weight, num_gemms=1):
    assert actual.shape == expected.shape
    errors, size = (actual.float() - expected.float()).abs(), expected.float().abs()
    if getattr(as_run(weight), "activations", False):  # an input halfway between two FP8 values may go either way
        assert (errors.norm(dim=1) < 0.04 * num_gemms * size.norm(dim=1)).all()
        assert errors.norm() < 0.02 * num_gemms * size.norm()
    else:
        assert (errors <= 2 * TOLERANCE[actual.dtype] * (size + size.mean())).all()


@pytest.mark.parametrize("bits", [4, 8])
def test_packed_codes_stand_for_what_their_definition_says(bits):
    codes, order = torch.randint(2**bits, (3, 200), dtype=torch.uint8), torch.randperm(200)
    scale_zeros = torch.rand(5, 3, 2)
    dense = dequantize(IntWeight(pack_codes(codes, bits), scale_zeros, 48, order.int()), 200, torch.float32)
    for column in range(200):
        scales, zeros = scale_zeros[column // 48].T
        assert torch.equal(dense[:, order[column]], (codes[:, column] - zeros) * scales)


@every_dtype
@pytest.mark.parametrize("form", [*INT_FORMS, *FP8_FORMS, *FP4_FORMS])
def test_each_form_at_a_k_that_no_group_divides(dtype, form):
    weight, x = random_weight(form, 80, 304, dtype, DEVICE), randn(3, 304, dtype=dtype)
    for tested, bias, gated in (weight, randn(80, dtype=dtype), True), (slice_out_features(weight, 9, 42), None, False):
        assert_near(kernels.linear(x, tested, bias, gated), reference.linear(x, as_run(tested), bias, gated), tested)


@every_dtype
@pytest.mark.parametrize("form", [form for form in INT_FORMS if "ordered" not in form] + ["fp8", "fp8 blocks"])
def test_the_dequantization_kernels_equal_the_reference(dtype, form):
    weight = random_weight(form, 70, 300, dtype, DEVICE)
    dense = packed.dequantize(weight, 300, dtype) if form in INT_FORMS else fp8.dequantize(weight, dtype)
    assert torch.equal(dense, dequantize(weight, 300, dtype))


@every_dtype
@pytest.mark.parametrize("k", [40, packed.PERMUTE_BLOCK_K, 2 * packed.PERMUTE_BLOCK_K + 7])
def test_inputs_are_put_in_the_order_of_the_codes(dtype, k):
    x, order = randn(3, k, dtype=dtype), torch.randperm(k, dtype=torch.int32, device=DEVICE)
    assert torch.equal(packed.permute_columns(x, order), x[:, order])


@every_half
@pytest.mark.parametrize("form", ["int4 ordered", "fp8 weights", "mxfp4"])
def test_a_large_m(dtype, form):
    weight, x = random_weight(form, 32, 144, dtype, DEVICE), randn(600, 144, dtype=dtype)
    assert_near(kernels.linear(x, weight, None, True), reference.linear(x, weight, None, True), weight)


@every_half
@pytest.mark.parametrize(("form", "tile"), TILES, ids=lambda x: "-".join(map(str, x)) if isinstance(x, tuple) else x)
def test_each_tile_where_it_overhangs_every_edge(dtype, form, tile):
    if DEVICE == "cuda" and device.properties().capability != 90 and tile not in [each for *_, each in table.PORTABLE]:
        pytest.skip("this tile is for compute capability 9.0")
    k = tile.block_k * (8 if tile.split_k else 1) + 48
    weight, x = random_weight(form, tile.block_n + 16, k, dtype, DEVICE), randn(tile.block_m + 3, k, dtype=dtype)
    expected = reference.linear(x, as_run(weight), None, True)
    for _ in range(1 + tile.split_k):  # split-K must leave its counters ready for the next GEMM
        assert_near(gemm.run_gemm(x, weight, None, True, tile), expected, weight)


@every_half
@pytest.mark.parametrize("k", [256, 768, 2304], ids=["half a dot", "most of a dot", "more than a dot"])
@pytest.mark.parametrize("gated", [False, True])
def test_one_token_with_scales_by_block(dtype, k, gated):
    weight, x, bias = (
        random_weight("fp8 blocks", 44, k, dtype, DEVICE),
        randn(1, k, dtype=dtype),
        randn(44, dtype=dtype),
    )
    assert_near(kernels.linear(x, weight, bias, gated), reference.linear(x, as_run(weight), bias, gated), weight)


@every_half
def test_one_tokens_experts_with_scales_by_block(dtype):
    check_experts(dtype, "fp8 blocks", 1, 4, 2, hidden=256, intermediate=256)


@every_half
@pytest.mark.parametrize(
    ("form", "tokens", "num_experts", "top_k"),
    [
        ("dense", 1, 8, 2),
        ("dense", 70, 3, 2),
        ("int4", 9, 6, 3),
        ("int4 ordered", 5, 4, 2),
        ("fp8 blocks", 9, 4, 2),
        ("mxfp4", 1, 8, 4),
        ("nvfp4", 70, 3, 2),
    ],
)
def test_experts(dtype, form, tokens, num_experts, top_k):
    check_experts(dtype, form, tokens, num_experts, top_k, hidden=144, intermediate=48)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["dense", "int4", "fp8", "fp8 blocks", "mxfp4", "nvfp4"])
def test_the_experts_of_a_large_model(form):
    for tokens in 1, 200, 1000, 5000:
        check_experts(torch.bfloat16, form, tokens, 128, 8, hidden=1024, intermediate=768)


def test_experts_in_float32():
    check_experts(torch.float32, "dense", 5, 4, 2, hidden=40, intermediate=24)


def check_experts(dtype, form, tokens, num_experts, top_k, hidden, intermediate):
    shapes = (2 * intermediate, hidden), (hidden, intermediate)
    weights = [random_weight(form, num_experts * n, k, dtype, DEVICE, [num_experts]) for n, k in shapes]
    x, logits = randn(tokens, hidden, dtype=dtype), randn(tokens, num_experts, dtype=dtype)
    renormalize = num_experts % 4 == 0
    expected = reference.experts(x, logits, *map(as_run, weights), top_k, renormalize)
    assert_near(kernels.experts(x, logits, *weights, top_k, renormalize), expected, weights[0], num_gemms=2)


def test_a_token_that_is_not_finite_spoils_no_other():
    """Each expert's order is looked up, which fails for one that does not exist."""
    weights = [random_weight("int4 ordered", 12 * n, 32, torch.float16, DEVICE, [12]) for n in (64, 32)]
    x, logits = randn(4, 32, dtype=torch.float16), randn(4, 12, dtype=torch.float16)
    clean = kernels.experts(x, logits, *weights, 3, True)
    logits[1], logits[2, 3] = torch.nan, torch.inf
    spoiled = kernels.experts(x, logits, *weights, 3, True)
    assert spoiled[1:3].isnan().all()
    assert torch.equal(spoiled[::3], clean[::3])


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("form", ["int4", "int8", "fp8", "fp8 blocks", "nvfp4"])
def test_half_of_the_widest_weights_of_qwen2_72b(form):
    for n, k, gated in (2 * 14784, 8192, True), (8192, 14784, False):
        weight, x = random_weight(form, n, k, torch.bfloat16, DEVICE), randn(2000, k, dtype=torch.bfloat16)
        expected = reference.linear(x, weight, None, gated)
        for m in 1, 40, 2000:
            assert_near(kernels.linear(x[:m], weight, None, gated), expected[:m], weight)
