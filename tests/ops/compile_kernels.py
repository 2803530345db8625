"""Compiles every kernel for a card that need not be present, and prints the shared memory that each one takes.

A script, because a process that has defined the kernels for the interpreter cannot compile them.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from relight.ops import kernels
from relight.ops.kernels import prefill
from tests.support.paging import paged_case

capability, card_memory = int(sys.argv[1]), int(sys.argv[2])
shared = {}


def compile_instead_of_running(kernel, *args, grid, warmup, **options):
    signature, constants, aligned = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, args, strict=True)):
        signature[parameter.name] = "constexpr" if parameter.is_constexpr else mangle_type(value)
        if parameter.is_constexpr:
            constants[parameter.name] = value
        elif isinstance(value, torch.Tensor):
            aligned[(index,)] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    shared[kernel.__name__] = max(shared.get(kernel.__name__, 0), compiled.metadata.shared)


JITFunction.run = compile_instead_of_running
prefill.shared_memory = lambda device: card_memory

for dtype, dim in (torch.bfloat16, 128), (torch.float16, 256), (torch.float32, 64):
    shape = {"heads": 8, "kv_heads": 2, "dim": dim, "block_size": 64}
    q, cache, layout = paged_case([(1, 9), (5, 9)], dtype=dtype, device="cpu", **shape)
    kernels.attention(q, cache, layout, 1.0)

x, floats, integers = torch.zeros(6, 128256, dtype=torch.bfloat16), torch.zeros(6), torch.zeros(6, dtype=torch.int32)
kernels.rope_and_store(torch.zeros(6, 12, dim), floats, floats, cache, integers)
kernels.rms_norm(x[:, :4096], x, x, 1e-5)
kernels.silu_gate(x)
kernels.find_cutoffs(x, floats, integers, floats, floats)
kernels.sample(x, x, floats, floats, integers)
print(json.dumps(shared))
