"""One model's forward pass over chunks: as a CUDA graph if there is one, and otherwise kernel by kernel."""

import bisect
import itertools
from collections.abc import Iterator

import msgspec
import numpy as np
from torch import Tensor

from relight.core.lora import NO_SLOT, Adapter
from relight.engine.alternatives import Alternatives
from relight.engine.copies import pack, unpack, upload, word_offsets
from relight.engine.kv.store import KVStore
from relight.engine.runner.graphs import GraphKey, GraphLimits, Graphs, graph_offsets
from relight.engine.runner.images import ImagePlan, ImageRunner
from relight.engine.runner.inputs import InputBuilder, Packet
from relight.engine.runner.tables import Tables
from relight.engine.step import Chunk
from relight.models.base import CausalLM, ModelInput, ModelOutput
from relight.models.lora import LoRASlots

LOGIT_ROWS = 256  # anything shaped tokens by vocabulary is computed for this many tokens at a time


class HostInput(msgspec.Struct, array_like=True, gc=False):
    """All that a forward pass needs, as arrays on the host. It is the same for every rank."""

    packets: list[Packet]
    graph: GraphKey | None = None
    num_decodes: int = 0  # the tokens of all decodes, in a pass without a graph
    wanted: Packet | None = None  # if only each chunk's last token is wanted
    alternatives: Alternatives | None = None  # if any chunk may move back
    sharing: bool = False  # whether attention reads shared prefixes once
    images: ImagePlan | None = None
    adapters: dict[int, Adapter] = {}  # those of the pass, by their slots

    @property
    def num_tokens(self) -> int:
        return len(self.packets[0][0])


class Forward:
    def __init__(
        self, model: CausalLM, store: KVStore, tables: Tables, slots: LoRASlots | None = None, *, is_draft: bool = False
    ) -> None:
        """A drafter has no `slots`, and so drafts without the sequences' adapters."""
        self.model, self._slots = model, slots
        head = model.spec.as_head
        takes_drafts = head.method == "dflash" if head else not is_draft
        decode_tokens = 1 + tables.max_drafts if takes_drafts else 1
        self.inputs = InputBuilder(
            model,
            store,
            tables,
            is_draft=is_draft,
            decode_tokens=decode_tokens,
            max_loras=slots.num_slots if slots else 0,
        )
        self._device, self._rejected = store.buffer.device, tables.rejected
        self._graphs: Graphs | None = None
        self.images = ImageRunner(model, self._device) if model.spec.vision and not head else None

    def capture_graphs(self, limits: GraphLimits) -> int:
        """Capture the graphs, and return how many there are. Every kernel must have run before."""
        self._graphs = Graphs(self._compute_with_adapters, self.inputs, limits, self._device)
        return len(self._graphs)

    def prepare(self, chunks: list[Chunk], *, every_token: bool = False) -> tuple[HostInput, list[int]]:
        """Make the input of a pass, and say where each chunk's hidden states will end in its output.

        The output has at least each chunk's last token, and with `every_token` all of them. Chunks that may move back
        need that. A pass with tokens of images always has them all, and takes no graph.
        """
        counts = [chunk.end - chunk.start for chunk in chunks]
        ends, max_decode = list(itertools.accumulate(counts)), self.model.ops.DECODE_TOKENS
        decodes = chunks[: bisect.bisect_right(counts, max_decode)]
        prefixes = self.inputs.planner.find_prefixes(decodes)
        is_mixed, sharing = len(decodes) < len(chunks), prefixes is not None
        images = self.images.plan(chunks, ends) if self.images else None
        adapted = self._slots is not None and any(chunk.lora_slot != NO_SLOT for chunk in chunks)
        graphs = None if images else self._graphs
        graph = graphs.choose(ends[-1], is_mixed=is_mixed, sharing=sharing, adapted=adapted) if graphs else None
        packets = self.inputs.make_packets(chunks, graph.num_tokens if graph else 0, prefixes, adapted)
        host_input = HostInput(packets, graph, sharing=sharing, images=images)
        if adapted:
            host_input.adapters = {chunk.lora_slot: chunk.adapter for chunk in chunks if chunk.adapter}
        if every_token and any(chunk.slack for chunk in chunks):
            arrays = list(itertools.chain.from_iterable(packets))
            offsets = graph_offsets(packets) if graph else word_offsets(arrays)
            host_input.alternatives = self.inputs.make_alternatives(chunks, arrays, offsets, sharing=sharing)
        if graph:
            return host_input, ends
        host_input.num_decodes = sum(counts[: len(decodes)])
        if every_token or images or not is_mixed:
            return host_input, ends
        host_input.wanted = self.inputs.make_wanted_packet(chunks, prefixes, adapted)
        return host_input, list(range(1, len(chunks) + 1))

    def prepare_sharing_warm_up(self) -> list[HostInput]:
        """Make the inputs of passes that compute nothing, and launch every kernel that shared prefixes may need."""
        planner = self.inputs.planner
        if not planner.can_share:
            return []
        sizes = [1, 2] if planner.tuned_tokens(2) > 1 else [1]
        return [HostInput(self.inputs.make_packets([], size, []), num_decodes=size, sharing=True) for size in sizes]

    def run(self, host_input: HostInput) -> Tensor:
        """Queue a forward pass, and return its hidden states."""
        self._load_adapters(host_input)
        if self._graphs and host_input.graph:
            self._correct(self._graphs.send(host_input.packets), host_input.alternatives)
            return self._graphs.replay(host_input.graph)
        arrays = list(itertools.chain.from_iterable(host_input.packets))
        words = pack(self._device, *arrays).to(self._device, non_blocking=True)
        self._correct(words, host_input.alternatives)
        sent_wanted = upload(self._device, *host_input.wanted) if host_input.wanted else None
        sent, sharing = unpack(words, *arrays), host_input.sharing
        inputs = self.inputs.model_input(sent, host_input.num_decodes, sent_wanted, sharing=sharing)
        if self.images and host_input.images:
            inputs = self.images.add_to(inputs, host_input.images)
        return self._compute_with_adapters(inputs)

    def compute(self, inputs: ModelInput) -> Tensor:
        """Launch the kernels of a pass, which is what a graph captures."""
        output: ModelOutput = self.model(inputs)
        return output.hidden_states

    def _load_adapters(self, host_input: HostInput) -> None:
        if self._slots:
            for slot, adapter in host_input.adapters.items():
                self._slots.load(slot, adapter)

    def _compute_with_adapters(self, inputs: ModelInput) -> Tensor:
        if not (self._slots and inputs.lora_plans):
            return self.compute(inputs)
        with self._slots.applied(inputs.lora_plans):
            return self.compute(inputs)

    def _correct(self, words: Tensor, alternatives: Alternatives | None) -> None:
        if alternatives:  # Only rank 0 has the verdicts.
            alternatives.apply(words, self.model.groups.tensor_parallel.broadcast(self._rejected))

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Return the logits of rank 0's `hidden`. Its tensor-parallel peers share the head, and call this too."""
        return self.model.logits(self.model.groups.tensor_parallel.broadcast(hidden))


def select_sampled(chunks: list[Chunk], hidden: Tensor, ends: list[int]) -> Iterator[tuple[Tensor, list[Chunk]]]:
    """Yield, in parts, the hidden states from which tokens are sampled, and for each a chunk that ends there."""
    if 0 < len(chunks) == ends[-1] <= LOGIT_ROWS and all(chunk.samples for chunk in chunks):
        yield hidden[: len(chunks)], chunks
        return
    sampling: list[Chunk] = []
    indices: list[int] = []
    for chunk, end in zip(chunks, ends, strict=True):
        if len(indices) + len(chunk.drafts) >= LOGIT_ROWS:  # the sampler takes a sequence's tokens together
            yield _select(hidden, indices), sampling
            sampling, indices = [], []
        if chunk.drafts:
            sampling += map(chunk.at, range(chunk.end - chunk.start))
            indices += range(end - (chunk.end - chunk.start), end)
        elif chunk.samples:
            sampling.append(chunk)
            indices.append(end - 1)
    if indices:
        yield _select(hidden, indices), sampling


def _select(hidden: Tensor, indices: list[int]) -> Tensor:
    if indices[-1] - indices[0] < len(indices):
        return hidden[indices[0] : indices[-1] + 1]
    return hidden[upload(hidden.device, np.array(indices))[0]]
