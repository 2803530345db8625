"""Runs the draft model. Its tokens stay on the device, so a whole round is queued before the first of them is known."""

from collections.abc import Callable

from torch import Tensor

from relight.engine.copies import Fence, download
from relight.engine.runner.forward import Forward, sampled_rows
from relight.engine.runner.tables import Tables
from relight.engine.sampling.sampler import Sampler
from relight.engine.step import Chunk, Step
from relight.models.base import CausalLM


class DraftRunner:
    def __init__(self, model: CausalLM, cache: Tensor, tables: Tables, sampler: Sampler, target_vocab: int) -> None:
        self.forward = Forward(model, cache, tables)
        self._tables = tables
        self._sampler = sampler
        self._target_vocab = target_vocab

    def launch(self, step: Step) -> Callable[[], None]:
        """Returns a function that waits for the drafts, and puts them in the step's chunks."""
        drafted = [chunk for chunk in step.chunks if chunk.drafts]
        self._draft(step.catch_up)
        for depth in range(1, max((len(chunk.drafts) for chunk in drafted), default=0)):
            self._draft([chunk.at(depth) for chunk in drafted if len(chunk.drafts) > depth])
        tokens, fence = download(self._tables.sampled), Fence(self._tables.sampled.device)

        def fill_in() -> None:
            fence.wait()
            by_row = tokens.numpy().reshape(-1, self._tables.num_rows).T
            for chunk in drafted:
                chunk.drafts = by_row[chunk.sequence.row, : len(chunk.drafts)].tolist()

        return fill_in

    def _draft(self, chunks: list[Chunk]) -> None:
        feed, ends = self.forward.feed(chunks)
        for hidden, sampling in sampled_rows(chunks, self.forward.run(feed), ends):
            self._sampler.guess(self.forward.score(hidden)[:, : self._target_vocab].contiguous(), sampling)
