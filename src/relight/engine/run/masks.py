"""Structured output: which tokens each sequence's grammar allows next.

A mask depends on the token before, which the step before may still be sampling. So the masks are made last, once this
step's forward pass is queued: the host waits for that token and computes them while the device works.
"""

import contextlib
import functools
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from torch import Tensor

from relight.core.grammar import DEAD_END, Vocabulary, compile_grammar, problem
from relight.engine.run.edits import LARGEST_SCORE
from relight.engine.run.transfer import Fence, upload
from relight.engine.schedule.sequence import Sequence
from relight.engine.schedule.step import Chunk

GRAMMARS_KEPT = 32


@dataclass(slots=True)
class Place:
    """Where a running sequence stands in its grammar."""

    matcher: LLMatcher
    length: int  # of the sequence as far as that has taken it
    newest: tuple[Fence, np.ndarray, int] | None = None  # when, and where, the token that was sampled last lands


class Masks:
    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._places: dict[int, Place] = {}  # by row
        with contextlib.suppress(ValueError):  # then the door lets no grammar in
            if vocabulary:
                self._words = -(-vocabulary.size // 32)
                self._compiled = functools.lru_cache(GRAMMARS_KEPT)(
                    functools.partial(compile_grammar, vocabulary.load())
                )

    @functools.cached_property
    def _threads(self) -> LLExecutor:
        return LLExecutor()

    def admit(self, sequence: Sequence) -> None:
        self._places.pop(sequence.row, None)

    def apply(self, scores: Tensor, chunks: list[Chunk], constrained: list[int]) -> dict[int, str]:
        """Mask these rows of `scores`, in place. Returns the rows whose grammar has failed, and why."""
        words, problems = self._allowed([chunks[index] for index in constrained])
        indices, sent, bits = upload(scores.device, np.array(constrained), words.ravel(), 1 << np.arange(8))
        banned = (sent.view(torch.uint8)[:, None] & bits.to(torch.uint8) == 0).view(len(words), -1)
        # A token that another rule has banned is still a last resort, for that may be all that the grammar allows.
        kept = scores[indices].clamp_(min=-LARGEST_SCORE)
        scores[indices] = kept.masked_fill_(banned[:, : scores.shape[1]], -torch.inf)
        return {constrained[row]: f"{DEAD_END}: {why}" for row, why in problems.items()}

    def expect(self, tokens: Tensor, fence: Fence, chunks: list[Chunk], constrained: list[int]) -> None:
        """The tokens just sampled are on the host once `fence` is passed."""
        landing = tokens.numpy()  # the same memory, and far quicker to index
        for index in constrained:
            if place := self._places.get(chunks[index].sequence.row):
                place.newest = fence, landing, index

    def _allowed(self, chunks: list[Chunk]) -> tuple[np.ndarray, dict[int, str]]:
        """A row of bits for each chunk. Past a draft that the grammar forbids, no sample stands, and any will do."""
        words, problems, ahead = np.empty((len(chunks), self._words), np.int32), {}, Counter[int]()
        words[[row for row, chunk in enumerate(chunks) if chunk.drafts]] = -1
        matchers = {row: self._catch_up(chunk) for row, chunk in enumerate(chunks) if not chunk.drafts}
        while matchers:  # for all sequences at once, one draft further each time
            fill_next_token_bitmask_par(self._threads, [(matcher, row) for row, matcher in matchers.items()], words)
            masked, matchers = matchers, {}
            for row, matcher in masked.items():
                drafts = chunks[row + 1].drafts if row + 1 < len(chunks) else []
                if why := problem(matcher):
                    problems[row] = why
                elif drafts and words[row, drafts[-1] // 32] >> drafts[-1] % 32 & 1:
                    matcher.consume_token(drafts[-1])
                    matchers[row + 1] = matcher
                    ahead[chunks[row].sequence.row] += 1
        for table_row, count in ahead.items():
            if not self._places[table_row].matcher.rollback(count):  # then it starts over from the record
                del self._places[table_row]
        return words, problems

    def _catch_up(self, chunk: Chunk) -> LLMatcher:
        sequence = chunk.sequence
        if (place := self._places.get(sequence.row)) is None:
            matcher = self._compiled(sequence.sampling.grammar).deep_copy()
            place = self._places[sequence.row] = Place(matcher, sequence.prompt_len)
        new = sequence.tokens[place.length :]
        if place.newest and chunk.end > len(sequence.tokens):
            fence, landing, index = place.newest
            fence.wait()
            new.append(landing.item(index))
        place.matcher.consume_tokens(new)
        place.length = chunk.end
        return place.matcher
