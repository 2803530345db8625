"""FP4 weights hold their checkpoints' numbers exactly, and the kernels unpack them exactly."""

import re
from types import SimpleNamespace

import pytest
import torch

from relight.ops import reference
from relight.ops.weights import FP8, dequantize, pack_fp4
from tests.support.matrices import random_weight
from tests.support.quantized import E2M1
from tests.support.tensors import DEVICE, assert_close, every_dtype, randn

pytest.importorskip("triton")
import triton
import triton.language as tl

from relight.ops import kernels
from relight.ops.kernels import device
from relight.ops.kernels.gemm import packed, unpack
from relight.ops.kernels.gemm.unpack import fp4_scale

SCALES = {
    16: torch.arange(127, dtype=torch.uint8).view(FP8).float(),  # all of NVFP4's
    32: torch.arange(-20.0, 5.0).exp2(),  # the widest range of MXFP4's that one output feature keeps
}


def every_code_with_every_scale(group):
    """Return a packed weight and its numbers. Over the output features, every column has every code."""
    scales = SCALES[group].expand(16, -1)
    codes = (torch.arange(16)[:, None] + torch.arange(scales.shape[1] * group) * 7 // 3) % 16
    return pack_fp4(codes.byte(), scales, group), E2M1[codes] * scales.repeat_interleave(group, 1)


@pytest.mark.parametrize("group", SCALES)
def test_packing_loses_nothing(group):
    weight, expected = every_code_with_every_scale(group)
    assert torch.equal(dequantize(weight, expected.shape[1], torch.float32), expected)


def test_only_a_group_far_below_the_largest_weights_of_its_output_feature_becomes_zeros():
    exponents = torch.tensor([[100.0, 76, 75], [-100, -124, -127], [120, 0, -24], [-127, -127, -127]])
    codes = torch.full((4, 96), 7, dtype=torch.uint8)
    codes[2, :32] = 8  # zeros, whose scale does not count
    dense = dequantize(pack_fp4(codes, exponents.exp2(), 32), 96, torch.float32)
    kept = torch.tensor([[1, 1, 0], [1, 1, 0], [0, 1, 1], [1, 1, 1]])
    assert torch.equal(dense[:, ::32], 6 * exponents.exp2() * kept)


@every_dtype
@pytest.mark.parametrize("group", SCALES)
def test_the_kernels_unpack_exactly(dtype, group):
    weight, expected = every_code_with_every_scale(group)
    on_device = weight._make([*(part.to(DEVICE) for part in weight[:3]), group])
    dense = packed.dequantize(on_device, expected.shape[1], dtype).cpu()
    assert torch.equal(dense.float() * weight.channel_scales[:, None], expected)


def run_ptx(ptx, words):
    """Compute what `unpack`'s PTX makes of int16 words, which Triton's interpreter cannot."""
    instructions = {
        "shl.b32": lambda a, b: a << b & 0xFFFFFFFF,
        "shr.u32": lambda a, b: a >> b,
        "and.b32": lambda a, b: a & b,
        "lop3.b32": lambda a, b, c, table: {0xEA: a & b | c}[table],
    }
    registers = {"$1": words.view(torch.uint32).long()}
    for statement in ptx.strip("{}").split(";")[1:-1]:
        name, target, *sources = re.split("[ ,]+", statement.strip())
        registers[target] = instructions[name](*(registers[x] if x in registers else int(x, 0) for x in sources))
    return registers["$0"].to(torch.uint32).view(torch.int16)


@triton.jit
def _scale_bits_kernel(words, out, DTYPE: tl.constexpr):
    for byte in tl.static_range(4):
        scale = fp4_scale(tl.load(words + tl.program_id(0)), byte, DTYPE)
        tl.store(out + 4 * tl.program_id(0) + byte, scale.to(tl.int16, bitcast=True))


@pytest.mark.parametrize(("dtype", "triton_dtype"), [(torch.float16, tl.float16), (torch.bfloat16, tl.bfloat16)])
@pytest.mark.parametrize("group", SCALES)
def test_the_instructions_for_16_bits_unpack_exactly(dtype, triton_dtype, group):
    weight, expected = every_code_with_every_scale(group)
    fields = [run_ptx(unpack.fp4_field_ptx(field, triton_dtype), weight.codes) for field in range(4)]
    tiny = torch.cat(fields, 2).transpose(0, 1).flatten(1)[:, : expected.shape[1]].view(dtype)
    words = weight.scales[:, 0].flatten().view(torch.int32).to(DEVICE)  # the output features have the same scales
    scales = words.new_empty(4 * len(words), dtype=torch.int16)
    _scale_bits_kernel[(len(words),)](words, scales, triton_dtype)
    products = tiny * scales.cpu().view(dtype).repeat_interleave(group)[: expected.shape[1]]
    assert torch.equal(products.float() * weight.channel_scales[:, None], expected)


def test_a_large_m_on_a_gpu_without_measured_tiles(monkeypatch):
    l40 = device.DeviceProperties(capability=89, num_sms=4, shared_memory_per_sm=99 * 1024)
    monkeypatch.setattr(kernels.gemm.choice, "device", SimpleNamespace(properties=lambda: l40))
    weight, x = random_weight("nvfp4", 32, 144, torch.float16, DEVICE), randn(600, 144, dtype=torch.float16)
    assert_close(kernels.linear(x, weight, None, False), reference.linear(x, weight, None, False), torch.float16)
