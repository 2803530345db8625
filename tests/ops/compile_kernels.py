"""Compiles every kernel for a GPU that need not be present, and prints the shared memory that each one takes.

It is a script, because a process that has defined the kernels for the interpreter cannot compile them.
"""

import itertools
import json
import re
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import JITFunction, mangle_type

from relight.core.model import Recurrent
from relight.ops import kernels
from relight.ops.kernels import device, gemm
from relight.ops.kernels.gemm import table
from relight.ops.kernels.gemm.tile_scheduler import ExpertRouting
from relight.ops.layout import KVCache
from relight.ops.settings import Angles, ClampedSwiGLU, ExpertOptions, HeadNorms, SandwichNorms, Scoring
from relight.ops.weights import FP8, LoRAWeights
from tests.support.delta_rule import DeltaCase, Run
from tests.support.matrices import random_weight
from tests.support.paging import PagedCase

capability, shared_memory = int(sys.argv[1]), int(sys.argv[2])
shared = {}


def check_registers(sass):
    """Assert that the QK and PV WGMMAs of the Hopper kernel share no operand registers.

    ptxas has been seen to put a tile's probabilities in the registers of the queries, which the next tile still needs.
    """
    wgmmas = re.findall(r"HGMMA\S+ R\d+, (R\d+|)(?:, )?gdesc\[\w+\](\.tnspB|)", sass)
    runs = [{operand for operand, _ in run} for _, run in itertools.groupby(wgmmas, key=lambda each: each[1])]
    assert len(runs) == 4  # QK and PV in each of two warp groups
    assert not runs[0] & runs[1]
    assert not runs[2] & runs[3]


def check_waits(name, sass):
    """Assert that the wait after a WGMMA with an operand in registers leaves none running; see `gemm/dot.py`."""
    waits = re.findall(r"HGMMA\S+ R\d+, R\d+,.*?WARPGROUP.DEPBAR.LE gsb0, (\w+)", sass, re.S)
    assert set(waits) <= {"0x0"}, name


def check_order_of_sums(name, ir):
    """Assert that each step of a dot takes consecutive input features or keys, as it does in every other tile."""
    widths = re.findall(r"xb?f16, #ttg.dot_op<[^>]*kWidth = (\d+)", ir)
    assert set(widths) <= {"2"}, name


def compile_instead_of_running(kernel, *args, grid, warmup, **options):
    signature, constants, aligned = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = args[index] if index < len(args) else options.pop(parameter.name)
        constant = parameter.is_constexpr or value is None
        signature[parameter.name] = "constexpr" if constant else mangle_type(value)
        if constant:
            constants[parameter.name] = value
        elif isinstance(value, torch.Tensor) or (isinstance(value, int) and value % 16 == 0):
            aligned[(index,)] = [["tt.divisibility", 16]]
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    name = f"{kernel.__module__.rpartition('.')[2]}.{kernel.__name__}"
    if name.startswith("hopper."):
        check_registers(compiled.asm["sass"])
    elif "wgmma" in compiled.asm["ptx"]:
        check_waits(name, compiled.asm["sass"])
    if capability == 90 and name.endswith(("gemm_kernel", "prefix_kernel", "attention_kernel", "shrink_kernel")):
        check_order_of_sums(name, compiled.asm["ttgir"])
    if name.startswith("gemv."):  # Only WGMMA adds FP8 products as the other tiles do.
        assert "mma.sync" not in compiled.asm["ptx"]
    shared[name] = max(shared.get(name, 0), compiled.metadata.shared)


JITFunction.run = compile_instead_of_running
device.properties = lambda: device.DeviceProperties(capability, num_sms=100, shared_memory_per_sm=shared_memory)

if "--every-tile" in sys.argv:  # of the GEMMs with quantized weights and 16-bit inputs, and no other kernel
    routing = ExpertRouting(torch.zeros(14, dtype=torch.int32), num_experts=2, num_rows=6, rows_per_input=1)
    forms = {"mxfp4": torch.bfloat16, "nvfp4": torch.float16, "int4": torch.bfloat16, "int8": torch.bfloat16}
    for form, dtype in (forms | {"fp8 weights": torch.bfloat16}).items():
        inputs, weight = torch.zeros(6, 2880, dtype=dtype), random_weight(form, 256, 2880, dtype, "cpu")
        for entries, rows in (
            (table.INT_QUANTIZED if form in forms else table.PORTABLE, None),
            (table.PORTABLE, routing),
        ):
            for tile in {tile for *_, tile in entries}:
                gemm.run_gemm(inputs, weight, None, False, tile, rows)
    print(json.dumps(shared))
    sys.exit()

for dtype, dim in (torch.bfloat16, 128), (torch.bfloat16, 64), (torch.float16, 256), (torch.float32, 64):
    case = PagedCase([(1, 9), (20, 20)], heads=8, kv_heads=2, dim=dim, block_size=64, dtype=dtype, device="cpu")
    case.attend(kernels)
    case.attend(kernels, tuned_tokens=5)
wide = PagedCase([(1, 9), (20, 20)], heads=32, kv_heads=4, dim=512, block_size=64, dtype=torch.bfloat16, device="cpu")
wide.attend(kernels)
case = PagedCase([(1, 9), (20, 20)], heads=71, kv_heads=1, dim=64, block_size=64, dtype=torch.bfloat16, device="cpu")
case.attend(kernels, window=5, cap=2.0, slopes=torch.zeros(71), sinks=torch.zeros(71))
case = PagedCase([(8, 9)], heads=8, kv_heads=2, dim=128, block_size=64, dtype=torch.bfloat16, device="cpu")
case.attend(kernels, hides_first_key=True)
case.attend(kernels, window=5, bidirectional_tokens=8)
for dim, sequences in (16, [(1, 9)]), (128, [(1, 9), (20, 20)]):
    case = PagedCase(sequences, heads=8, kv_heads=2, dim=dim, block_size=64, dtype=torch.bfloat16, device="cpu")
    case.cache = KVCache(*(part.to(FP8) for part in case.cache))
    case.attend(kernels, cache_scales=torch.ones(2))
plain = PagedCase([(1, 9)], heads=8, kv_heads=2, dim=128, block_size=64, dtype=torch.bfloat16, device="cpu")
for each, tuned_tokens in (plain, 1), (plain, 5), (case, 1):
    kernels.attention(each.q[:1], each.cache, each.metadata(kernels, each.chunks[:1], tuned_tokens, []), Scoring(0.2))

recurrent = DeltaCase(Recurrent(2, 128, 3, 128, 4), [20], torch.bfloat16, "cpu", segment_bytes=4096)
for length in 1, 20:
    kernels.gated_delta_rule(*recurrent.arguments(kernels, [Run(0, 0, length)]))
*_, states, runs = recurrent.arguments(kernels, [Run(0, 0, 4)])
kernels.shift_tokens(torch.zeros(4, 5120).bfloat16(), states._replace(spec=Recurrent(1, 0, 1, 5120, 2)), runs)

x, floats, integers = torch.zeros(6, 128256, dtype=torch.bfloat16), torch.zeros(6), torch.zeros(6, dtype=torch.int32)
angles, norms = Angles(*torch.zeros(2, 6, 48), floats), HeadNorms(x, x, 1e-5, values=True)
kernels.rope_and_store(*x.new_zeros(6, 1536).split([1024, 256, 256], 1), angles, case.cache, integers, norms, floats)
kernels.rope_and_store(*x.new_zeros(6, 512).split([0, 256, 256], 1), angles, case.cache, integers, norms)
kernels.norm(x[:, :4096], x, x, x, 1e-5, "layer")
of_patches = KVCache(*x.new_zeros(2, 6, 16, 1, 72))  # as in Qwen's towers
kernels.rope_and_store(*x.new_zeros(6, 3456).chunk(3, 1), Angles(*torch.zeros(2, 6, 36)), of_patches, integers)
kernels.sandwich_norm([x, x], x[:, :2816], SandwichNorms(1e-6, x, [x] * 3, [x] * 2, x))
kernels.activate(x, "gelu", True)
lora = LoRAWeights(x.new_zeros(2, 32, 2, 512), x.new_zeros(2, 32, 1024), integers, integers)
for tokens, width, gate in (6, 1024, "silu"), (2000, 1024, None), (6, 289, None):
    plan = torch.from_numpy(kernels.plan_lora(np.zeros(tokens, np.int64), 2))
    kernels.add_lora(x.new_zeros(tokens, 512), x.new_zeros(tokens, width), lora, plan, gate)
plan = torch.from_numpy(kernels.plan_encoder_attention(np.array([6])))
for dtype, head_dim in (torch.float16, 64), (torch.bfloat16, 26), (torch.float32, 64):
    kernels.encoder_attention(*torch.zeros(6, 3, 16, head_dim, dtype=dtype).unbind(1), plan, 0.125)
kernels.sigmoid_gate(x, x[:, :1], x)
kernels.find_cutoffs(x, floats, integers, floats, floats)
kernels.sample(x, x, floats, floats, integers, (integers, integers))
kernels.verify_drafts(integers.view(3, 2), integers, integers, integers)
kernels.checksum_spans(integers.new_zeros(2, 4, 8, 4, 1024), integers.long(), integers.long())
square = x.new_zeros(512, 512)
packed_cases = ("int4", 4), ("int8 by 32", 512), ("mxfp4", 4), ("mxfp4", 1)
for form, tokens in *packed_cases, ("fp8 blocks", 512), ("fp8 blocks", 100), ("fp8 blocks", 1), ("fp8 weights", 512):
    weights = (random_weight(form, n, 512, x.dtype, "cpu") for n in (2048, 1024))
    kernels.experts(square[:tokens], square[:tokens, :2], *weights, 2, True)
options = ExpertOptions(ClampedSwiGLU(1.702, 7.0), x, x, logit_scale=0.5, expert_scales=x)
kernels.experts(square[:4], square[:4, :2], x.new_zeros(2048, 512), x.new_zeros(1024, 512), 2, True, options)
packed_cases = ("int4", 1), ("int4", 2000), ("int4 by 50", 300), ("int4 ordered", 512), ("nvfp4", 1), ("nvfp4", 2000)
for form, m in *packed_cases, ("fp8", 1), ("fp8", 2000), ("fp8 blocks", 2000), ("fp8 weights", 2000):
    kernels.linear(x.new_zeros(m, 512), random_weight(form, 512, 512, x.dtype, "cpu"), None, False)
if capability == 90:
    for entries, gated in (table.PLAIN + table.UNALIGNED, False), (table.GATED + table.UNALIGNED, True):
        for tile in {tile for *_, tile in entries if tile}:
            gemm.run_gemm(square, square, square[0] if gated else None, gated, tile)
    for *_, tile in table.NARROW:
        gemm.run_gemm(x.new_zeros(6, 2048), x.new_zeros(257, 2048), None, False, tile)
print(json.dumps(shared))
