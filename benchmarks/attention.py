"""Times Relight's attention and FlashInfer's on the same cache: `python -m benchmarks.attention`.

It needs the `flashinfer` extra, and nvcc for FlashInfer's first run. Planning is left out of the times on both sides.
"""

import random
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from benchmarks.timing import Stopwatch
from relight.ops import kernels
from relight.ops.layout import AttentionMetadata, KVCache
from relight.ops.settings import Scoring

HEADS, KV_HEADS, DIM, BLOCK = 32, 8, 128, 64  # as in Llama 3.1 8B
LAYERS = 8  # each with a cache of its own, so that no run finds the last one's in the L2 cache
Attend = Callable[[KVCache], Tensor]


def decodes(count: int, tokens: int = 1) -> list[tuple[int, int]]:
    rng = random.Random(count)
    return [(tokens, rng.randint(100, 1700)) for _ in range(count)]


# Each sequence is (query length, sequence length).
STEPS = {
    "decode, 1 x 1,024": [(1, 1024)],
    "decode, 1 x 32,000": [(1, 32000)],
    "decode, 32 x 100 to 1,700": decodes(32),
    "decode, 256 x 100 to 1,700": decodes(256),
    "verify 5, 1 x 1,024": [(5, 1024)],
    "verify 5, 1 x 32,000": [(5, 32000)],
    "verify 5, 32 x 100 to 1,700": decodes(32, 5),
    "mixed, 64 decodes and 512 new": [*decodes(64), (512, 512)],
    "mixed, 128 decodes and 2,048 on 6,144": [*decodes(128), (2048, 8192)],
    "prefill, 16 x 512": [(512, 512)] * 16,
    "prefill, 2 x 4,096": [(4096, 4096)] * 2,
    "prefill, 8,192 on 24,576": [(8192, 32768)],
}


class Step:
    """One step's random queries, and a paged cache for each layer with its blocks shuffled."""

    def __init__(self, sequences: list[tuple[int, int]], dim: int = DIM) -> None:
        self.query_lens, self.seq_lens = np.array(sequences).T
        self.num_blocks = -(-self.seq_lens // BLOCK)
        self.blocks = torch.randperm(int(self.num_blocks.sum()), dtype=torch.int32, device="cuda") + 1
        self.q = torch.randn(int(self.query_lens.sum()), HEADS, dim, dtype=torch.bfloat16, device="cuda")
        shape = LAYERS, 2, len(self.blocks) + 1, KV_HEADS, BLOCK, dim
        self.caches = [KVCache(*layer) for layer in self.q.new_empty(shape).normal_()]

    def relight(self) -> Attend:
        """Plan the step for Relight's kernels, and return a function that runs one layer."""
        table = torch.nn.utils.rnn.pad_sequence(self.blocks.split(self.num_blocks.tolist()), batch_first=True)
        plan = kernels.plan_attention(np.arange(len(table)), self.query_lens, self.seq_lens, HEADS, self.caches[0])
        num_decodes = int(self.query_lens[self.query_lens <= kernels.DECODE_TOKENS].sum())
        metadata = AttentionMetadata(table, torch.from_numpy(plan).cuda(), num_decodes)
        return lambda cache: kernels.attention(self.q, cache, metadata, Scoring(self.q.shape[2] ** -0.5))

    def flashinfer(self, backend: str) -> Attend:
        """Plan the step for FlashInfer, and return a function that runs one layer.

        As in vLLM, single tokens take the decode wrapper on tensor cores, and the rest take the prefill wrapper.
        """
        import flashinfer

        def indptr(sizes: np.ndarray) -> Tensor:
            return torch.tensor([0, *sizes.cumsum()], dtype=torch.int32)

        def pages(part: slice) -> tuple[Tensor, Tensor, Tensor]:
            last_page_lens = torch.tensor((self.seq_lens[part] - 1) % BLOCK + 1, dtype=torch.int32)
            indices = torch.cat(self.blocks.split(self.num_blocks.tolist())[part])
            return indptr(self.num_blocks[part]), indices, last_page_lens

        num_decodes = int((self.query_lens == 1).sum())
        shape = (HEADS, KV_HEADS, DIM, BLOCK)
        calls = []
        workspaces = torch.zeros(2, 2**28, dtype=torch.uint8, device="cuda")
        if num_decodes:
            decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                workspaces[0],
                "HND",
                use_tensor_cores=True,
                backend="fa2" if num_decodes < len(self.query_lens) else backend,
            )
            decode.plan(*pages(slice(num_decodes)), *shape, q_data_type=self.q.dtype)
            calls.append((decode, slice(num_decodes)))
        if num_decodes < len(self.query_lens):
            prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspaces[1], "HND", backend=backend)
            prefills = slice(num_decodes, None)
            prefill.plan(
                indptr(self.query_lens[prefills]), *pages(prefills), *shape, causal=True, q_data_type=self.q.dtype
            )
            calls.append((prefill, prefills))
        out = torch.empty_like(self.q)

        def attend(cache: KVCache) -> Tensor:
            for wrapper, tokens in calls:
                wrapper.run(self.q[tokens], tuple(cache), out=out[tokens])
            return out

        return attend

    def time(self, attend: Attend, stopwatch: Stopwatch) -> float:
        """Return the microseconds that `attend` takes for one layer."""
        return stopwatch.microseconds(lambda: [attend(cache) for cache in self.caches], warm_seconds=0.3) / LAYERS


def main() -> None:
    stopwatch = Stopwatch()
    print(f"Microseconds for one layer, in bfloat16 on {torch.cuda.get_device_name()}")
    print(f"{'':<40}{'relight':>10}{'fa2':>10}{'fa3':>10}")
    for name, sequences in STEPS.items():
        step = Step(sequences)
        ours, *theirs = step.relight(), step.flashinfer("fa2"), step.flashinfer("fa3")
        for other in theirs:
            torch.testing.assert_close(ours(step.caches[0]), other(step.caches[0]), atol=0.02, rtol=0.02)
        print(f"{name:<40}" + "".join(f"{step.time(each, stopwatch):>10,.1f}" for each in (ours, *theirs)), flush=True)


if __name__ == "__main__":
    main()
