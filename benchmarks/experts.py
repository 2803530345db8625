"""Times a layer's experts beside torch's grouped GEMM and published times: `python -m benchmarks.experts`.

Relight's time runs from the router's logits to the weighted sum. torch's has only the two GEMMs and the gate, in
bfloat16 and on rows that are already sorted by expert. The published times are NVIDIA's for the best Triton kernels on
an H100 SXM, from `aiconfigurator-core`. Routing is uniform.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.timing import Stopwatch
from relight.ops import kernels
from relight.ops.settings import ClampedSwiGLU, ExpertOptions
from tests.support.matrices import random_weight

TOKENS = 1, 16, 256, 4096
ROUTINGS = 8  # each is timed in turn, so that no run finds the last one's experts in the L2 cache
DEVICE, DTYPE = "cuda", torch.bfloat16


class Layer(NamedTuple):
    form: str  # as `random_weight` names it
    num_experts: int
    top_k: int
    hidden_size: int
    expert_size: int
    options: ExpertOptions
    published: tuple[int, ...]  # microseconds, for each of `TOKENS`


LAYERS = {
    "qwen3.6-35b-a3b": Layer("fp8 blocks", 256, 8, 2048, 512, ExpertOptions("silu"), (24, 128, 275, 678)),
    "gemma4-26b-a4b": Layer("dense", 128, 8, 2816, 704, ExpertOptions("gelu_tanh"), (53, 275, 563, 1237)),
    "gpt-oss-20b": Layer("mxfp4", 32, 4, 2880, 2880, ExpertOptions(ClampedSwiGLU(1.702, 7.0)), (60, 197, 370, 1681)),
}


def time_layer(layer: Layer, stopwatch: Stopwatch) -> None:
    shapes = (2 * layer.expert_size, layer.hidden_size), (layer.hidden_size, layer.expert_size)
    weights = [random_weight(layer.form, layer.num_experts * n, k, DTYPE, DEVICE) for n, k in shapes]
    gate_up, down = (random_weight("dense", layer.num_experts * n, k, DTYPE, DEVICE).view(-1, n, k) for n, k in shapes)

    def time_relight(x: Tensor, logits: Tensor) -> float:
        return stopwatch.microseconds(
            lambda: [kernels.experts(x, each, *weights, layer.top_k, True, layer.options) for each in logits], 0.2
        )

    def time_torch(x: Tensor, logits: Tensor) -> float:
        rows, chosen = x.repeat(layer.top_k, 1), logits.topk(layer.top_k).indices.flatten(1)
        ends = [each.bincount(minlength=layer.num_experts).cumsum(0).int() for each in chosen]

        def run(offsets: Tensor) -> Tensor:
            gated = kernels.activate(F.grouped_mm(rows, gate_up.mT, offs=offsets), "silu", True)
            return F.grouped_mm(gated, down.mT, offs=offsets)

        return stopwatch.microseconds(lambda: [run(each) for each in ends], 0.2)

    for num_tokens, published in zip(TOKENS, layer.published, strict=True):
        x = torch.randn(num_tokens, layer.hidden_size, dtype=DTYPE, device=DEVICE)
        logits = torch.randn(ROUTINGS, num_tokens, layer.num_experts, dtype=DTYPE, device=DEVICE)
        ours, theirs = time_relight(x, logits) / ROUTINGS, time_torch(x, logits) / ROUTINGS
        print(f"{num_tokens:>20,}{ours:>12,.1f}{theirs:>12,.1f}{published:>12,}", flush=True)


@torch.inference_mode()
def main() -> None:
    stopwatch = Stopwatch()
    print(f"Microseconds for one layer, on {torch.cuda.get_device_name()}")
    for name, layer in LAYERS.items():
        print(f"{name:<20}{'relight':>12}{'torch':>12}{'published':>12}")
        time_layer(layer, stopwatch)


if __name__ == "__main__":
    main()
