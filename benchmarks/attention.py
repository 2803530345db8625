"""Times Relight's attention and FlashInfer's on the same cache: `python -m benchmarks.attention`.

It needs the `flashinfer` extra, and nvcc for FlashInfer's first run. Planning is left out of the times on both sides.
`--shared` times decodes behind shared prefixes, beside FlashInfer's cascade.
"""

import argparse
import random
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from benchmarks.timing import Stopwatch
from relight.ops import kernels
from relight.ops.layout import AttentionMetadata, KVCache, SharedPrefix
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

# The prefixes at each level, as (how many, tokens in each); then the decodes, as (how many, tokens of its own in each).
SHARED_STEPS = {
    "agents, 64 x 384 on 16,384": [(1, 16384), (64, 384)],
    "samples, 256 x 192 on 4 x 1,984": [(4, 1984), (256, 192)],
    "nested, 128 x 300 on 8 x 4,096 on 8,192": [(1, 8192), (8, 4096), (128, 300)],
    "few, 8 x 1,000 on 32,000": [(1, 32000), (8, 1000)],
}


def indptr(sizes: np.ndarray) -> Tensor:
    return torch.tensor([0, *sizes.cumsum()], dtype=torch.int32)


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


class SharedStep(Step):
    """Decodes behind levels of prefixes. Those of one level divide the sequences evenly, and fill whole blocks."""

    def __init__(self, levels: list[tuple[int, int]]) -> None:
        super().__init__([(0, length) for count, length in levels for _ in range(count)])
        self.levels, self.num_seqs = levels, levels[-1][0]
        self.q = torch.randn(self.num_seqs, HEADS, DIM, dtype=torch.bfloat16, device=self.blocks.device)
        parts = self.blocks.split([count * -(-length // BLOCK) for count, length in levels])
        self.level_blocks = [part.view(count, -1) for part, (count, _) in zip(parts, levels, strict=True)]

    def relight(self, sharing: bool = True) -> Attend:
        """Plan the step for Relight's kernels, which without `sharing` read the prefixes for each sequence."""
        table = torch.cat([each.repeat_interleave(self.num_seqs // len(each), 0) for each in self.level_blocks], 1)
        ones, seq_len = np.ones(self.num_seqs, np.int64), sum(length for _, length in self.levels)
        prefixes = self._list_prefixes(0, range(self.num_seqs)) if sharing else None
        plan = kernels.plan_attention(ones.cumsum() - 1, ones, ones * seq_len, HEADS, self.caches[0], prefixes=prefixes)
        states = torch.empty(kernels.PREFIX_STATE_FLOATS, device=table.device) if sharing else None
        metadata = AttentionMetadata(
            table, torch.from_numpy(plan).to(table.device), self.num_seqs, prefix_states=states
        )
        return lambda cache: kernels.attention(self.q, cache, metadata, Scoring(DIM**-0.5))

    def flashinfer(self, backend: str) -> Attend:
        """Plan the step for FlashInfer's cascade, and return a function that runs one layer."""
        import flashinfer

        workspace = torch.zeros(2**29, dtype=torch.uint8, device="cuda")
        wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(len(self.levels), workspace, "HND")
        # It has no argument for the backend, and on an H100 would take FA3, which is slow for decodes.
        wrapper._batch_prefill_wrappers = [
            flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=backend) for _ in self.levels
        ]
        wrapper.plan(
            [indptr(np.full(count, self.num_seqs // count)) for count, _ in self.levels],
            [indptr(np.full(len(blocks), blocks.shape[1])) for blocks in self.level_blocks],
            [blocks.flatten() for blocks in self.level_blocks],
            [torch.full([count], (length - 1) % BLOCK + 1, dtype=torch.int32) for count, length in self.levels],
            HEADS, KV_HEADS, DIM, BLOCK, q_data_type=self.q.dtype,
        )  # fmt: skip
        return lambda cache: wrapper.run(self.q, tuple(cache))

    def _list_prefixes(self, level: int, sequences: range) -> list[SharedPrefix]:
        size, length = self.num_seqs // self.levels[level][0], sum(each for _, each in self.levels[: level + 1])
        groups = [sequences[start : start + size] for start in range(0, len(sequences), size)]
        if level + 2 == len(self.levels):
            return [SharedPrefix(length, list(group), []) for group in groups]
        return [SharedPrefix(length, [], self._list_prefixes(level + 1, group)) for group in groups]


def print_row(name: str, step: Step, contenders: list[Attend], stopwatch: Stopwatch) -> None:
    ours, *theirs = (attend(step.caches[0]) for attend in contenders)
    tolerance = min(0.02, 0.05 * ours.abs().max().item())  # an average of many values is small
    for other in theirs:
        torch.testing.assert_close(ours, other, atol=tolerance, rtol=0.02)
    print(f"{name:<40}" + "".join(f"{step.time(each, stopwatch):>10,.1f}" for each in contenders), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", action="store_true")
    shared, stopwatch = parser.parse_args().shared, Stopwatch()
    print(f"Microseconds for one layer, in bfloat16 on {torch.cuda.get_device_name()}")
    if shared:
        print(f"{'':<40}{'relight':>10}{'unshared':>10}{'fa2':>10}{'fa3':>10}")
        for name, levels in SHARED_STEPS.items():
            each = SharedStep(levels)
            contenders = [each.relight(), each.relight(sharing=False), each.flashinfer("fa2"), each.flashinfer("fa3")]
            print_row(name, each, contenders, stopwatch)
    else:
        print(f"{'':<40}{'relight':>10}{'fa2':>10}{'fa3':>10}")
        for name, sequences in STEPS.items():
            step = Step(sequences)
            print_row(name, step, [step.relight(), step.flashinfer("fa2"), step.flashinfer("fa3")], stopwatch)


if __name__ == "__main__":
    main()
