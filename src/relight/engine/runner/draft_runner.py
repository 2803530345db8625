"""Runs the draft model. Its tokens stay on the device, so a whole round is queued before the first of them is known."""

from dataclasses import dataclass

from msgspec.structs import replace
from torch import Tensor

from relight.engine.copies import Fence, download
from relight.engine.kv.store import KVStore
from relight.engine.runner.forward import Forward, select_sampled
from relight.engine.runner.tables import Tables
from relight.engine.sampling.sampler import Sampler
from relight.engine.step import Chunk, Step
from relight.models.base import CausalLM


@dataclass
class PendingDrafts:
    """Drafted tokens on their way to the host."""

    tokens: Tensor  # [depths, rows]
    fence: Fence

    def fill_in(self, chunks: list[Chunk]) -> list[Chunk]:
        """Wait for the drafts, and return the chunks with those in place of their placeholders."""
        self.fence.wait()
        by_row, filled = self.tokens.numpy().T, []
        for chunk in chunks:
            drafts = by_row[chunk.row, : len(chunk.drafts)].tolist() if chunk.drafts else None
            filled.append(replace(chunk, tokens=chunk.tokens[:1] + drafts, drafts=drafts) if drafts else chunk)
        return filled


class DraftRunner:
    def __init__(self, model: CausalLM, store: KVStore, tables: Tables, sampler: Sampler, target_vocab: int) -> None:
        self.forward = Forward(model, store, tables, is_draft=True)
        self._tables = tables
        self._sampler = sampler
        self._target_vocab = target_vocab

    def launch(self, step: Step) -> PendingDrafts:
        """Queue the passes that make a round's drafts: one for the known tokens, and one for each further draft."""
        drafted = [chunk for chunk in step.chunks if chunk.drafts]
        self._draft(step.draft_chunks)
        for depth in range(1, max((len(chunk.drafts) for chunk in drafted), default=0)):
            self._draft([chunk.at(depth) for chunk in drafted if len(chunk.drafts) > depth])
        sampled = self._tables.sampled
        return PendingDrafts(download(sampled).view(-1, self._tables.num_rows), Fence(sampled.device))

    def _draft(self, chunks: list[Chunk]) -> None:
        host_input, ends = self.forward.prepare(chunks)
        for hidden, sampling in select_sampled(chunks, self.forward.run(host_input), ends):
            logits = self.forward.compute_logits(hidden)[:, : self._target_vocab].contiguous()
            self._sampler.sample_drafts(logits, sampling)
