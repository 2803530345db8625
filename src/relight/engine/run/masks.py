"""Structured output: which tokens each sequence's grammar allows next.

A mask depends on the token before, which the step before may still be sampling. So the masks are made last, once this
step's forward pass is queued: the host waits for that token and computes them while the device works.
"""

import contextlib
import functools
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
    pending: tuple[Fence, Tensor, int] | None = None  # the token that it has yet to take: when, and where, it lands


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
        matchers = [self._catch_up(chunks[index]) for index in constrained]
        words = np.empty((len(matchers), self._words), np.int32)
        fill_next_token_bitmask_par(self._threads, [(matcher, row) for row, matcher in enumerate(matchers)], words)
        indices, sent, bits = upload(scores.device, np.array(constrained), words.ravel(), 1 << np.arange(8))
        banned = (sent.view(torch.uint8)[:, None] & bits.to(torch.uint8) == 0).view(len(words), -1)
        # A token that another rule has banned is still a last resort, for that may be all that the grammar allows.
        kept = scores[indices].clamp_(min=-LARGEST_SCORE)
        scores[indices] = kept.masked_fill_(banned[:, : scores.shape[1]], -torch.inf)
        problems = zip(constrained, map(problem, matchers), strict=True)
        return {index: f"{DEAD_END}: {why}" for index, why in problems if why}

    def expect(self, tokens: Tensor, fence: Fence, chunks: list[Chunk], constrained: list[int]) -> None:
        """The tokens just sampled are on the host once `fence` is passed."""
        for index in constrained:
            self._places[chunks[index].sequence.row].pending = fence, tokens, index

    def _catch_up(self, chunk: Chunk) -> LLMatcher:
        sequence = chunk.sequence
        if (place := self._places.get(sequence.row)) is None:  # newly admitted, so all of its tokens are known
            place = self._places[sequence.row] = Place(self._compiled(sequence.sampling.grammar).deep_copy())
            place.matcher.consume_tokens(sequence.tokens[sequence.prompt_len :])
        elif place.pending:
            fence, tokens, index = place.pending
            fence.wait()
            place.matcher.consume_token(int(tokens[index]))
        return place.matcher
