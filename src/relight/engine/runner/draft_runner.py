"""Runs a draft model or a draft head, after the model's own pass and its verdict.

Its tokens stay on the device, so all of its passes, and the model's next, are queued before the first draft is known.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from relight.engine.alternatives import Alternatives
from relight.engine.copies import download, upload
from relight.engine.runner.commands import ComputeLogits, RunHead, WorkerChannel
from relight.engine.runner.forward import LOGIT_ROWS, Forward, HostInput
from relight.engine.runner.head_forward import HeadForward
from relight.engine.runner.tables import Tables
from relight.engine.sampling.sampler import Sampler
from relight.engine.spec_decode.passes import DraftPasses
from relight.engine.step import Chunk
from relight.models.heads.base import DraftHead


class DraftPass(NamedTuple):
    host_input: HostInput
    num_sequences: int  # the first so many of the step's `chunks`


class Proposal(NamedTuple):
    """All that the host makes of a step's drafting."""

    chunks: list[Chunk]  # those that want drafts, the ones that want the most first
    ends: list[int]  # where their hidden states end in the model's output
    passes: list[DraftPass]


class DraftRunner:
    """`peers` are the ranks that share the drafter, which only a head has."""

    def __init__(
        self, forward: Forward, tables: Tables, sampler: Sampler, target_vocab: int, peers: WorkerChannel
    ) -> None:
        self.forward = forward
        self.passes = DraftPasses.of(forward.model.spec, tables.max_drafts)
        self._tables, self._sampler = tables, sampler
        self._target_vocab = target_vocab
        self._peers = peers

    def prepare(self, chunks: list[Chunk], ends: list[int]) -> Proposal | None:
        """Make the inputs of the passes that a step's chunks ask for, once their own places are settled."""
        indices = [index for index, chunk in enumerate(chunks) if chunk.num_proposed]
        if not indices:
            return None
        indices.sort(key=lambda index: -chunks[index].num_proposed)
        proposing = [chunks[index] for index in indices]
        passes = [
            DraftPass(self.forward.prepare(each, every_token=True)[0], len(each))
            for each in self.passes.list_passes(proposing)
        ]
        return Proposal(proposing, [ends[index] for index in indices], passes)

    def launch(self, proposal: Proposal, target_hidden: Tensor) -> Tensor:
        """Queue the passes, which leave their drafts in `Tables.sampled`. Return a copy that is on its way."""
        forward, num_carried, max_count = self.forward, 0, proposal.chunks[0].num_proposed
        if isinstance(forward, HeadForward) and not self.passes.drafts_at_once:
            num_carried = self._carry_over(forward, proposal, target_hidden)
        for depth, (host_input, count) in enumerate(proposal.passes, 1):
            width = self.passes.max_tokens if depth == 1 else 1
            hidden = self._run(host_input, num_carried if depth == 1 else 0)[: count * width].view(count, width, -1)
            hidden = hidden[:, 1 : 1 + max_count] if self.passes.drafts_at_once else hidden[:, -1:]
            size = LOGIT_ROWS // hidden.shape[1]
            for first in range(0, count, size):
                part = hidden[first : first + size].transpose(0, 1).contiguous()
                self._sample(part, proposal.chunks[first : first + part.shape[1]], depth)
        return download(self._tables.sampled).view(-1, self._tables.num_rows)

    def _run(self, host_input: HostInput, num_carried: int) -> Tensor:
        if not isinstance(self.forward, HeadForward):
            return self.forward.run(host_input)
        self._peers.send(RunHead(host_input, num_carried))
        return self.forward.run_pass(host_input, num_carried)

    def _carry_over(self, forward: HeadForward, proposal: Proposal, target_hidden: Tensor) -> int:
        """Give the head the hidden state from which each sequence's newest token was sampled. Return their number."""
        lasts, chunks = np.array(proposal.ends) - 1, proposal.chunks
        [indices] = upload(target_hidden.device, lasts)
        if max_rejected := max(len(chunk.drafts) for chunk in chunks):
            rows, values = np.array([chunk.row for chunk in chunks]), lasts[:, None] - np.arange(1 + max_rejected)
            Alternatives(np.arange(len(chunks)), rows, values.ravel()).apply(indices, self._tables.rejected)
        torch.index_select(target_hidden, 0, indices, out=forward.carried[: len(chunks)])
        return len(chunks)

    def _sample(self, hidden: Tensor, chunks: list[Chunk], first_depth: int) -> None:
        """Sample the chunks' drafts from `first_depth` on. `hidden` is [drafts of each, chunks, features]."""
        head, depths = self.forward.model, range(first_depth, first_depth + len(hidden))
        self._peers.send(ComputeLogits(len(depths) * len(chunks), of_head=True))
        logits = self.forward.compute_logits(hidden.flatten(0, 1))[:, : self._target_vocab].contiguous()
        if not (isinstance(head, DraftHead) and head.rescores):
            self._sampler.sample_drafts(logits, chunks, depths)
            return
        [rows] = upload(hidden.device, np.array([chunk.row for chunk in chunks]))
        previous = self._tables.sampled.index_select(0, rows)
        for depth, own_logits, own_hidden in zip(depths, logits.split(len(chunks)), hidden, strict=True):
            scores = head.rescore(own_logits, own_hidden, previous)
            previous = self._sampler.sample_drafts(scores, chunks, range(depth, depth + 1))
