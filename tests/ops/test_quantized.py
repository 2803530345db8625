"""The products with quantized matrices and with experts, against their references."""

import pytest
import torch

from relight.ops import reference
from relight.ops.weights import Fp8Weight, IntWeight, dequantize, pack_codes, slice_out_features
from tests.support.matrices import FLOATS, INTEGERS, random_matrix
from tests.support.tensors import DEVICE, TOLERANCE, every_dtype, every_half, on_hopper, randn

pytest.importorskip("triton")
from relight.ops import kernels
from relight.ops.kernels import card, fp8, gemm
from relight.ops.kernels.gemm import integers, table

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter, about NaN

TILES = sorted(
    {("int4", tile) for *_, tile in table.INTEGERS if tile}
    | {("fp8", tile) for *_, tile in table.FLOATS + table.ROUTED}
    | {("fp8 blocks", tile) for *_, tile in table.BLOCKS}
)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def as_run(matrix):
    """An A100 has no products in 8 bits."""
    lacking = isinstance(matrix, Fp8Weight) and card.describe().capability in range(80, 89)
    return matrix._replace(activations=False) if lacking else matrix


def assert_near(actual, expected, matrix, products=1):
    assert actual.shape == expected.shape
    errors, size = (actual.float() - expected.float()).abs(), expected.float().abs()
    if getattr(as_run(matrix), "activations", False):  # an input halfway between two 8-bit floats may go either way
        assert (errors.norm(dim=1) < 0.04 * products * size.norm(dim=1)).all()
        assert errors.norm() < 0.02 * products * size.norm()
    else:
        assert (errors <= 2 * TOLERANCE[actual.dtype] * (size + size.mean())).all()


@pytest.mark.parametrize("bits", [4, 8])
def test_packed_codes_stand_for_what_their_definition_says(bits):
    codes, order = torch.randint(2**bits, (3, 200), dtype=torch.uint8), torch.randperm(200)
    steps = torch.rand(5, 3, 2)
    weight = dequantize(IntWeight(pack_codes(codes, bits), steps, 48, order.int()), 200, torch.float32)
    for column in range(200):
        scales, zeros = steps[column // 48].T
        assert torch.equal(weight[:, order[column]], (codes[:, column] - zeros) * scales)


@every_dtype
@pytest.mark.parametrize("form", [*INTEGERS, *FLOATS])
def test_each_form_at_a_depth_that_no_group_divides(dtype, form):
    matrix, x = random_matrix(form, 80, 304, dtype, DEVICE), randn(3, 304, dtype=dtype)
    for own, bias, gated in (matrix, randn(80, dtype=dtype), True), (slice_out_features(matrix, 9, 42), None, False):
        assert_near(kernels.linear(x, own, bias, gated), reference.linear(x, as_run(own), bias, gated), own)


@every_dtype
@pytest.mark.parametrize("form", [form for form in INTEGERS if "ordered" not in form] + ["fp8", "fp8 blocks"])
def test_an_expanded_matrix_is_exactly_its_weights(dtype, form):
    matrix = random_matrix(form, 70, 300, dtype, DEVICE)
    expanded = integers.expand(matrix, 300) if form in INTEGERS else fp8.expand(matrix, dtype)
    assert torch.equal(expanded, dequantize(matrix, 300, dtype))


@every_dtype
@pytest.mark.parametrize("depth", [40, integers.ORDER_TILE, 2 * integers.ORDER_TILE + 7])
def test_inputs_are_put_in_the_order_of_the_codes(dtype, depth):
    x, order = randn(3, depth, dtype=dtype), torch.randperm(depth, dtype=torch.int32, device=DEVICE)
    assert torch.equal(integers.reorder(x, order), x[:, order])


@every_half
@pytest.mark.parametrize("form", ["int4 ordered", "fp8 weights"])
def test_many_rows(dtype, form):
    matrix, x = random_matrix(form, 32, 144, dtype, DEVICE), randn(600, 144, dtype=dtype)
    assert_near(kernels.linear(x, matrix, None, True), reference.linear(x, matrix, None, True), matrix)


@every_half
@pytest.mark.parametrize(("form", "tile"), TILES, ids=lambda x: "-".join(map(str, x)) if isinstance(x, tuple) else x)
def test_each_tile_where_it_overhangs_every_edge(dtype, form, tile):
    if DEVICE == "cuda" and card.describe().capability != 90 and tile not in [each for *_, each in table.ROUTED]:
        pytest.skip("this tile is for compute capability 9.0")
    depth = tile.depth * tile.splits + 48
    matrix, x = random_matrix(form, tile.lines + 16, depth, dtype, DEVICE), randn(tile.rows + 3, depth, dtype=dtype)
    expected = reference.linear(x, as_run(matrix), None, True)
    for _ in range(1 + (tile.splits > 1)):  # the parts' counters are ready for the next product
        assert_near(gemm.multiply(x, matrix, None, True, tile), expected, matrix)


@every_half
@pytest.mark.parametrize(
    ("form", "tokens", "count", "top_k"),
    [("dense", 1, 8, 2), ("dense", 70, 3, 2), ("int4", 9, 6, 3), ("int4 ordered", 5, 4, 2), ("fp8 blocks", 9, 4, 2)],
)
def test_experts(dtype, form, tokens, count, top_k):
    check_experts(dtype, form, tokens, count, top_k, hidden=144, width=48)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["dense", "int4", "fp8"])
def test_the_experts_of_a_large_model(form):
    for tokens in 1, 200, 1000, 5000:
        check_experts(torch.bfloat16, form, tokens, 128, 8, hidden=1024, width=768)


def test_experts_in_float32():
    check_experts(torch.float32, "dense", 5, 4, 2, hidden=40, width=24)


def check_experts(dtype, form, tokens, count, top_k, hidden, width):
    shapes = (2 * width, hidden), (hidden, width)
    stacks = [random_matrix(form, count * lines, depth, dtype, DEVICE, [count]) for lines, depth in shapes]
    x, logits, renormalize = randn(tokens, hidden, dtype=dtype), randn(tokens, count, dtype=dtype), count % 4 == 0
    expected = reference.experts(x, logits, *map(as_run, stacks), top_k, renormalize)
    assert_near(kernels.experts(x, logits, *stacks, top_k, renormalize), expected, stacks[0], products=2)


def test_a_token_that_is_not_finite_spoils_no_other():
    """Each expert's order is looked up, which fails for one that does not exist."""
    stacks = [random_matrix("int4 ordered", 12 * lines, 32, torch.float16, DEVICE, [12]) for lines in (64, 32)]
    x, logits = randn(4, 32, dtype=torch.float16), randn(4, 12, dtype=torch.float16)
    clean = kernels.experts(x, logits, *stacks, 3, True)
    logits[1], logits[2, 3] = torch.nan, torch.inf
    spoiled = kernels.experts(x, logits, *stacks, 3, True)
    assert spoiled[1:3].isnan().all()
    assert torch.equal(spoiled[::3], clean[::3])


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("form", ["int4", "int8", "fp8", "fp8 blocks"])
def test_half_of_the_widest_matrices_of_qwen2_72b(form):
    for lines, depth, gated in (2 * 14784, 8192, True), (8192, 14784, False):
        matrix, x = random_matrix(form, lines, depth, torch.bfloat16, DEVICE), randn(2000, depth, dtype=torch.bfloat16)
        expected = reference.linear(x, matrix, None, gated)
        for rows in 1, 40, 2000:
            assert_near(kernels.linear(x[:rows], matrix, None, gated), expected[:rows], matrix)
