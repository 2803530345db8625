"""CUDA graphs of the model's forward pass, for steps so small that launching their kernels would outlast them."""

import bisect
import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relight.core.collector import collector_paused
from relight.engine.copies import pack, unpack
from relight.engine.runner.inputs import Inputs
from relight.engine.step import GRAPH_TOKENS
from relight.models.base import CausalLM
from relight.models.layers.attention import PagedAttention

DECODE_SIZES = [1, 2, 4, *range(8, 256, 8), *range(256, 1025, 32)]
MIXED_SIZES = [16, *range(32, 256, 32), *range(256, GRAPH_TOKENS + 1, 64)]
INPUT_WORDS = 2**20  # several times what the largest graph's step can need

Kind = tuple[int, bool]  # a graph's tokens, and whether it takes more than decodes


def _up_to(sizes: list[int], most: int) -> list[int]:
    return [size for size in sizes[:-1] if size < most] + [min(most, sizes[-1])]


@contextlib.contextmanager
def _capturing(model: CausalLM, pool: Any, *, in_two: bool) -> Iterator[list[torch.cuda.CUDAGraph]]:
    """A graph starts only once all of it is launched, at a microsecond for each kernel, and before a round the device
    is idle. So `in_two` makes the first layers a graph of their own, which runs while the rest is launched.
    """
    parts: list[torch.cuda.CUDAGraph] = []

    def begin_part(*_: object) -> None:
        if parts:
            parts[-1].capture_end()
        parts.append(torch.cuda.CUDAGraph())
        parts[-1].capture_begin(pool, capture_error_mode="thread_local")  # NCCL's watchdog goes on asking the driver

    layers = [module for module in model.modules() if isinstance(module, PagedAttention)]
    begin_part()
    with layers[len(layers) // 8].register_forward_pre_hook(begin_part) if in_two else contextlib.nullcontext():
        yield parts
    parts[-1].capture_end()


class Graphs:
    """A step is padded to the next size in tokens. Steps of decodes alone have graphs that launch no prefill kernel."""

    def __init__(self, model: CausalLM, inputs: Inputs, *, sequences: int, tokens_each: int, tokens: int) -> None:
        # Drafts get no larger graphs than there are without them, since the largest decides what all of them take.
        decoded = max(sequences, min(sequences * tokens_each, tokens, MIXED_SIZES[-1]))
        self._sizes = {False: _up_to(DECODE_SIZES, decoded), True: _up_to(MIXED_SIZES, max(tokens, 2))}
        self._graphs: dict[Kind, tuple[list[torch.cuda.CUDAGraph], Tensor]] = {}
        self._buffer = torch.zeros(INPUT_WORDS, dtype=torch.int32, device=model.device)
        # The graphs share one pool of memory, so each one's output holds only until the next replay. The largest is
        # captured first, and the others fit in what it freed.
        kinds = sorted(((size, mixed) for mixed, sizes in self._sizes.items() for size in sizes), reverse=True)
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        torch.cuda.synchronize()
        # Garbage may own a graph or pinned memory, and freeing either in the middle of a capture breaks it.
        with torch.cuda.stream(stream), collector_paused():
            for size, mixed in kinds:
                self._send(arrays := inputs.arrays([], size))
                sent, decodes = unpack(self._buffer, *arrays), min(size - mixed, decoded)
                if not self._graphs:
                    model(inputs.batch(sent, decodes))  # cuBLAS sets itself up for a stream, which a capture forbids
                with _capturing(model, pool, in_two=tokens_each > 1) as parts:
                    self._graphs[size, mixed] = parts, model(inputs.batch(sent, decodes)).hidden_states
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # what the side stream cached is of no use to the main one

    def __len__(self) -> int:
        return len(self._graphs)

    def choose(self, num_tokens: int, *, mixed: bool) -> Kind | None:
        """The graph for a step, if that is small enough."""
        mixed = mixed or num_tokens > self._sizes[False][-1]
        sizes = self._sizes[mixed]
        return (sizes[bisect.bisect_left(sizes, num_tokens)], mixed) if num_tokens <= sizes[-1] else None

    def replay(self, kind: Kind, arrays: list[NDArray[np.int32]]) -> Tensor:
        """The hidden states of all tokens, padding last."""
        self._send(arrays)
        parts, hidden = self._graphs[kind]
        for part in parts:
            part.replay()
        return hidden

    def _send(self, arrays: list[NDArray[np.int32]]) -> None:
        host = pack(self._buffer.device, *arrays)
        self._buffer[: host.numel()].copy_(host, non_blocking=True)
