"""One model's forward pass over chunks: as a graph if there is one, and otherwise kernel by kernel."""

import itertools
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from relight.engine.run.graphs import Graphs
from relight.engine.run.inputs import Inputs
from relight.engine.run.tables import Tables
from relight.engine.run.transfer import upload
from relight.engine.schedule.step import Chunk
from relight.models.layers import CausalLM

LOGIT_ROWS = 256  # anything shaped rows by vocabulary is computed this many rows at a time


class Forward:
    def __init__(self, model: CausalLM, cache: Tensor, tables: Tables) -> None:
        self.model = model
        self.inputs = Inputs(model.ops, model.spec, cache, tables)
        self._graphs: Graphs | None = None

    def capture_graphs(self, *, sequences: int, tokens_each: int, tokens: int) -> int:
        """Every kernel must have run before. Returns the number of graphs."""
        self._graphs = Graphs(self.model, self.inputs, sequences=sequences, tokens_each=tokens_each, tokens=tokens)
        return len(self._graphs)

    def __call__(self, chunks: list[Chunk], *, every_token: bool = False) -> tuple[Tensor, list[int]]:
        """Hidden states, of each chunk's last token at least, and where each chunk's end among them."""
        counts = [chunk.end - chunk.start for chunk in chunks]
        ends, few = list(itertools.accumulate(counts)), self.model.ops.DECODE_TOKENS
        if self._graphs and (hidden := self._graphs.replay(chunks, ends[-1], mixed=counts[-1] > few)) is not None:
            return hidden, ends
        sent, num_decodes = self.inputs.send(chunks), sum(count for count in counts if count <= few)
        if every_token or num_decodes == ends[-1]:
            return self.model(self.inputs.batch(sent, num_decodes)), ends
        batch = self.inputs.batch(sent, num_decodes, self.inputs.send_ends(chunks))
        return self.model(batch), list(range(1, len(chunks) + 1))

    def logits(self, chunks: list[Chunk], hidden: Tensor, ends: list[int]) -> Iterator[tuple[Tensor, list[Chunk]]]:
        """In parts: a row for each token that is to be sampled, and a chunk that ends before that token."""
        sampling: list[Chunk] = []
        rows: list[int] = []
        for chunk, end in zip(chunks, ends, strict=True):
            if len(rows) + len(chunk.drafts) >= LOGIT_ROWS:  # the sampler takes a sequence's rows together
                yield self._logits(hidden, rows), sampling
                sampling, rows = [], []
            if chunk.drafts and chunk.end - chunk.start > 1:
                sampling += map(chunk.at, range(chunk.end - chunk.start))
                rows += range(end - (chunk.end - chunk.start), end)
            elif chunk.samples:
                sampling.append(chunk)
                rows.append(end - 1)
        if rows:
            yield self._logits(hidden, rows), sampling

    def _logits(self, hidden: Tensor, rows: list[int]) -> Tensor:
        if rows[-1] - rows[0] < len(rows):
            return self.model.logits(hidden[rows[0] : rows[-1] + 1])
        return self.model.logits(hidden[upload(hidden.device, np.array(rows))[0]])
