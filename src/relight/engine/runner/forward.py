"""One model's forward pass over chunks: as a graph if there is one, and otherwise kernel by kernel."""

import itertools
from collections.abc import Iterator

import msgspec
import numpy as np
from torch import Tensor

from relight.engine.copies import upload
from relight.engine.runner.graphs import Graphs, Kind
from relight.engine.runner.inputs import Inputs
from relight.engine.runner.tables import Tables
from relight.engine.step import Chunk
from relight.models.base import CausalLM, ModelOutput

LOGIT_ROWS = 256  # anything shaped rows by vocabulary is computed this many rows at a time


class Feed(msgspec.Struct, array_like=True, gc=False):
    """All that a pass needs, on the host. It is the same for every rank."""

    arrays: list[np.ndarray]
    graph: Kind | None = None
    num_decodes: int = 0
    ends: list[np.ndarray] | None = None  # if only each chunk's last token is wanted


class Forward:
    def __init__(self, model: CausalLM, cache: Tensor, tables: Tables) -> None:
        self.model = model
        self.inputs = Inputs(model, cache, tables)
        self._device = cache.device
        self._graphs: Graphs | None = None

    def capture_graphs(self, *, sequences: int, tokens_each: int, tokens: int) -> int:
        """Every kernel must have run before. Returns the number of graphs."""
        self._graphs = Graphs(self.model, self.inputs, sequences=sequences, tokens_each=tokens_each, tokens=tokens)
        return len(self._graphs)

    def feed(self, chunks: list[Chunk], *, every_token: bool = False) -> tuple[Feed, list[int]]:
        """For the hidden states of each chunk's last token at least; and where each chunk's will end among them."""
        counts = [chunk.end - chunk.start for chunk in chunks]
        ends, few = list(itertools.accumulate(counts)), self.model.ops.DECODE_TOKENS
        if self._graphs and (kind := self._graphs.choose(ends[-1], mixed=counts[-1] > few)):
            return Feed(self.inputs.arrays(chunks, pad_to=kind[0]), kind), ends
        feed = Feed(self.inputs.arrays(chunks), num_decodes=sum(count for count in counts if count <= few))
        if every_token or feed.num_decodes == ends[-1]:
            return feed, ends
        feed.ends = self.inputs.end_arrays(chunks)
        return feed, list(range(1, len(chunks) + 1))

    def run(self, feed: Feed) -> Tensor:
        if self._graphs and feed.graph:
            return self._graphs.replay(feed.graph, feed.arrays)
        sent, ends = upload(self._device, *feed.arrays), upload(self._device, *feed.ends) if feed.ends else None
        output: ModelOutput = self.model(self.inputs.batch(sent, feed.num_decodes, ends))
        return output.hidden_states

    def score(self, hidden: Tensor) -> Tensor:
        """The logits of rank 0's `hidden`. The ranks beside it have parts of the head, and call this too."""
        return self.model.logits(self.model.groups.tensor_parallel.broadcast(hidden))


def sampled_rows(chunks: list[Chunk], hidden: Tensor, ends: list[int]) -> Iterator[tuple[Tensor, list[Chunk]]]:
    """In parts: a row for each token that is to be sampled, and a chunk that ends before that token."""
    sampling: list[Chunk] = []
    rows: list[int] = []
    for chunk, end in zip(chunks, ends, strict=True):
        if len(rows) + len(chunk.drafts) >= LOGIT_ROWS:  # the sampler takes a sequence's rows together
            yield _take(hidden, rows), sampling
            sampling, rows = [], []
        if chunk.drafts and chunk.end - chunk.start > 1:
            sampling += map(chunk.at, range(chunk.end - chunk.start))
            rows += range(end - (chunk.end - chunk.start), end)
        elif chunk.samples:
            sampling.append(chunk)
            rows.append(end - 1)
    if rows:
        yield _take(hidden, rows), sampling


def _take(hidden: Tensor, rows: list[int]) -> Tensor:
    if rows[-1] - rows[0] < len(rows):
        return hidden[rows[0] : rows[-1] + 1]
    return hidden[upload(hidden.device, np.array(rows))[0]]
