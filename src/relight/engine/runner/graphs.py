"""CUDA graphs of the model's forward pass, for steps so small that launching their kernels would outlast them."""

import bisect
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from relight.core.collector import collector_paused
from relight.engine.copies import pack, unpack, word_offsets
from relight.engine.runner.inputs import InputBuilder, Packet
from relight.engine.step import GRAPH_TOKENS
from relight.models.base import CausalLM, ModelInput
from relight.models.layers.experts import ExpertWeights
from relight.models.layers.linear import Linear
from relight.ops.weights import MAX_PACKED_M, Fp8Weight

DECODE_SIZES = [1, 2, 4, *range(8, 256, 8), *range(256, 1025, 32)]
MIXED_SIZES = [16, *range(32, 256, 32), *range(256, GRAPH_TOKENS + 1, 64)]
# Steps with shared prefixes or adapters have graphs of their own, and fewer, since each takes time to capture.
COARSE_DECODE_SIZES = [8, 16, 32, 48, 64, 96, *range(128, 512, 64), *range(512, 1025, 128)]
COARSE_MIXED_SIZES = [*range(64, 512, 64), *range(512, GRAPH_TOKENS + 1, 128)]
MAX_DRAFTED_SIZE = 512  # a larger round takes a mixed graph, which saves capturing more of them
PACKET_WORDS = 2**20  # several times what the largest graph's step can need


class GraphKey(NamedTuple):
    num_tokens: int
    is_mixed: bool  # whether it takes prefills beside decodes
    sharing: bool  # whether attention reads shared prefixes once
    adapted: bool  # whether the linear layers apply adapters


class GraphLimits(NamedTuple):
    """The largest steps that may come."""

    max_num_seqs: int
    max_tokens: int
    max_decode_tokens: int  # of one sequence, with its drafts
    has_prefills: bool = True


class Graphs:
    """A step is padded to the next size in tokens. Its graph has kernels only for the kinds of work that it has."""

    def __init__(
        self, compute: Callable[[ModelInput], Tensor], inputs: InputBuilder, limits: GraphLimits, device: torch.device
    ) -> None:
        with_drafts = min(limits.max_num_seqs * limits.max_decode_tokens, limits.max_tokens, MAX_DRAFTED_SIZE)
        max_decoded = max(limits.max_num_seqs, with_drafts)
        self._sizes: dict[tuple[bool, bool, bool], list[int]] = {}  # by the rest of a `GraphKey`
        for sharing, adapted in itertools.product({False, inputs.planner.can_share}, {False, inputs.max_loras > 0}):
            decode_sizes = COARSE_DECODE_SIZES if sharing or adapted else DECODE_SIZES
            mixed_sizes = _up_to(COARSE_MIXED_SIZES if sharing or adapted else MIXED_SIZES, max(limits.max_tokens, 2))
            self._sizes[False, sharing, adapted] = _up_to(decode_sizes, max_decoded)
            self._sizes[True, sharing, adapted] = mixed_sizes if limits.has_prefills else []
        self._graphs: dict[GraphKey, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        max_packets = len(inputs.make_packets([], prefixes=[] if inputs.planner.can_share else None))
        self._words = torch.zeros(max_packets * PACKET_WORDS, dtype=torch.int32, device=device)
        self._buffers = self._words.split(PACKET_WORDS)
        # The graphs share one pool of memory, so each one's output holds only until the next replay. The largest is
        # captured first, and the others fit in what it freed.
        keys = [GraphKey(size, *kind) for kind, sizes in self._sizes.items() for size in sizes]
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        torch.cuda.synchronize()
        # Garbage may own a graph or pinned memory, and freeing either in the middle of a capture breaks it.
        with torch.cuda.stream(stream), collector_paused():
            for key in sorted(keys, reverse=True):
                packets = inputs.make_packets([], key.num_tokens, [] if key.sharing else None, key.adapted)
                self.send(packets)
                pairs = zip(self._buffers, packets, strict=False)
                sent = [array for buffer, packet in pairs for array in unpack(buffer, *packet)]
                num_decodes = min(key.num_tokens - key.is_mixed, max_decoded)
                if not self._graphs:  # cuBLAS sets itself up for a stream, which a capture forbids.
                    compute(inputs.model_input(sent, num_decodes, sharing=key.sharing))
                graph = torch.cuda.CUDAGraph()
                # NCCL's watchdog goes on asking the driver, from a thread of its own.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                self._graphs[key] = graph, compute(inputs.model_input(sent, num_decodes, sharing=key.sharing))
                graph.capture_end()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # what the side stream cached is of no use to the main one

    def __len__(self) -> int:
        return len(self._graphs)

    def choose(self, num_tokens: int, *, is_mixed: bool, sharing: bool, adapted: bool) -> GraphKey | None:
        """Return the graph for a step, or None if the step is too large for any."""
        is_mixed = is_mixed or num_tokens > self._sizes[False, sharing, adapted][-1]
        sizes = self._sizes[is_mixed, sharing, adapted]
        index = bisect.bisect_left(sizes, num_tokens)
        return GraphKey(sizes[index], is_mixed, sharing, adapted) if index < len(sizes) else None

    def send(self, packets: list[Packet]) -> Tensor:
        """Copy a pass's arrays to where every graph reads them, and return that memory."""
        for buffer, packet in zip(self._buffers, packets, strict=False):
            host = pack(buffer.device, *packet)
            buffer[: host.numel()].copy_(host, non_blocking=True)
        return self._words

    def replay(self, key: GraphKey) -> Tensor:
        """Queue a graph, and return the hidden states of all of its tokens, with the padding last."""
        graph, hidden = self._graphs[key]
        graph.replay()
        return hidden


def max_graph_tokens(model: CausalLM) -> int:
    """Return the size of a model's largest mixed graph.

    Beyond `MAX_PACKED_M` rows, a GEMM with 16-bit inputs dequantizes its whole weight. The graphs' pool would keep that
    memory for good, and the plan has no room for it.
    """
    layers = [each for each in model.modules() if isinstance(each, Linear) and not isinstance(each, ExpertWeights)]
    pieces = [piece for layer in layers if layer.quantized for piece in layer.pieces]
    return GRAPH_TOKENS if all(isinstance(each, Fp8Weight) and each.activations for each in pieces) else MAX_PACKED_M


def _up_to(sizes: list[int], largest: int) -> list[int]:
    return [size for size in sizes[:-1] if size < largest] + [min(largest, sizes[-1])]


def graph_offsets(packets: list[Packet]) -> list[int]:
    """Return where each array of these packets lies in the tensor that `Graphs.send` returns."""
    return [number * PACKET_WORDS + at for number, packet in enumerate(packets) for at in word_offsets(packet)[:-1]]
