"""Runs a pooling model's steps: the same pass as any, and then the pooling head in place of the sampler."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from relight.engine.copies import Fence, download, upload
from relight.engine.runner.draft_runner import Proposal
from relight.engine.runner.pending_step import PendingStep
from relight.engine.runner.runner import PreparedPass, Runner
from relight.engine.step import Chunk, Result, Step
from relight.models.pooler import Pooler, Segments

NOT_FINITE = "the model's output is not finite for this input; in float16, try --dtype bfloat16"


@dataclass
class PendingVectors(PendingStep):
    vectors: Tensor  # [chunks, size], on the host

    @functools.cached_property
    def _results(self) -> list[Result]:
        self.wait()
        vectors = self.vectors.numpy()
        pairs = zip(vectors, np.isfinite(vectors).all(1).tolist(), strict=True)
        return [Result(pooled=row.tobytes()) if is_finite else Result(error=NOT_FINITE) for row, is_finite in pairs]


class PoolingRunner(Runner):
    """Each chunk gets the vector of its prompt so far, and all of a step's come to the host in one copy."""

    @functools.cached_property
    def _pooler(self) -> Pooler:
        assert self.model.pooler is not None
        return self.model.pooler

    @functools.cached_property
    def _carried(self) -> Tensor:
        shape = len(self._pooler.spec.modes), self.shard.tables.num_rows, self.model.output_size
        return torch.zeros(shape, device=self.model.device)

    def _wants_every_token(self, chunks: list[Chunk]) -> bool:
        return self._pooler.spec.reads_every_token

    def _run(self, step: Step, prepared: PreparedPass | None, proposal: Proposal | None) -> PendingStep:
        hidden, ends = self._run_model(step, prepared)
        vectors = self._pooler(self._pool(hidden, step.chunks, ends)) if step.chunks else torch.empty(0, 0)
        return PendingVectors(step.chunks, [], {}, None, vectors=download(vectors), fence=Fence(hidden.device))

    def _pool(self, hidden: Tensor, chunks: list[Chunk], ends: list[int]) -> Tensor:
        if not self._pooler.spec.reads_every_token:
            [last_rows] = upload(hidden.device, np.array(ends) - 1)
            return hidden[last_rows].float()
        offsets = np.array([0, *ends])
        shifts = np.array([chunk.start for chunk in chunks]) - offsets[:-1]
        positions = np.arange(ends[-1]) + shifts.repeat(np.diff(offsets))
        sent = upload(hidden.device, offsets, positions, np.array([chunk.row for chunk in chunks]))
        return self._pooler.pool(hidden, Segments(sent[0], sent[1], sent[2], self._carried))
