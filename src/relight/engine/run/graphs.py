"""CUDA graphs of the model's forward pass, for steps in which every sequence has one token."""

import bisect

import torch
from torch import Tensor

from relight.engine.run.inputs import Inputs
from relight.engine.schedule.step import Chunk
from relight.models.layers import CausalLM


def graph_sizes(max_num_seqs: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, 1024, 32)]
    return [size for size in sizes if size < max_num_seqs] + [min(max_num_seqs, 1024)]


class DecodeGraphs:
    def __init__(self, model: CausalLM, inputs: Inputs, sizes: list[int]) -> None:
        self.sizes = sizes
        self._inputs = inputs
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        # The graphs share one pool of memory, so each one's output holds only until the next replay. The largest is
        # captured first, and the others fit in what it freed.
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for size in reversed(sizes):
                sent = inputs.send([], pad_to=size)
                model(inputs.batch(sent, size))  # compiles and loads the kernels, which a capture must not do
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool)
                self._graphs[size] = graph, model(inputs.batch(sent, size))
                graph.capture_end()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # what the side stream cached is of no use to the main one

    def replay(self, chunks: list[Chunk]) -> Tensor:
        size = self.sizes[bisect.bisect_left(self.sizes, len(chunks))]
        self._inputs.send(chunks, pad_to=size)
        graph, hidden = self._graphs[size]
        graph.replay()
        return hidden
