"""Adds drafts to a step's decodes, which makes it a *round*, and sorts out which of its results stand.

The model samples after every drafted token with that position's own noise, just as it would have one step at a time.
Its tokens stand for as long as the drafts before them were those same tokens, so drafts decide only how many do.
"""

import time
from collections.abc import Callable, Mapping

from relight.core.rope import MAX_POSITIONS
from relight.engine.kv.manager import KVCacheManager
from relight.engine.scheduler.interfaces import Speculation
from relight.engine.scheduler.sequence import Sequence
from relight.engine.spec_decode.draft_length import DraftLength
from relight.engine.spec_decode.proposer import Proposer
from relight.engine.step import Chunk, Result, Step

NUM_POLLED = 16  # sequences that are asked whether a round is worth waiting for


class Rounds(Speculation):
    """A round is alone in flight: drafts follow from tokens that are known, and where it ends depends on its result.

    Drafts take what is left of a step's budget and of the cache, so they never make a sequence wait.
    """

    def __init__(
        self,
        proposer: Proposer,
        cache: KVCacheManager,
        max_drafts: int,
        *,
        adaptive: bool,
        max_length: int = MAX_POSITIONS,  # of a sequence that gets drafts
        max_load: int | None = None,  # the most decodes in a step that gets drafts
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__()
        self._proposer, self._cache = proposer, cache
        self._max_drafts, self._max_length, self._max_load = max_drafts, max_length, max_load
        self._length = DraftLength(max_drafts, proposer.cost) if adaptive else None
        self._clock = clock
        self._committed_at = 0.0
        self._num_in_flight = 0
        self._last, self._last_spare = Step(), 0  # the newest step, and what it left of its budget
        self._accepted = self._rejected = 0  # in the round that is being committed

    def must_wait(self, running: list[Sequence]) -> bool:
        return bool(self._num_in_flight) and (self._last.is_round or self.is_due(running))

    def is_due(self, running: list[Sequence]) -> bool:
        """Guess whether the next step will be a round, by taking it to be like the last."""
        if not (running and self._last_spare and self._choose_length(len(running), timed=_only_decodes(self._last))):
            return False
        polled = running[:: 1 + len(running) // NUM_POLLED]
        return any(self._max_for(sequence) > 0 and self._proposer.may_propose(sequence) for sequence in polled)

    def extend(self, step: Step, placed: Mapping[int, Sequence], spare: int, budget: int) -> None:
        self._last, self._last_spare = step, spare
        self._num_in_flight += 1
        if self._num_in_flight > 1:
            return
        decodes = {placed[chunk.placement]: chunk for chunk in step.chunks if _is_decode(chunk)}
        length = self._choose_length(len(decodes), timed=_only_decodes(step)) if decodes else 0
        if not length:
            return
        length, wanted = min(length, max(spare // len(decodes), 1)), {}
        for sequence, chunk in decodes.items():
            count = min(length, spare, self._max_for(sequence))
            count = min(count, self._cache.take_blocks(sequence.kv, chunk.end + count) - chunk.end)
            if count > 0:
                wanted[sequence] = count
                spare -= count
        for sequence, drafts in zip(wanted, self._proposer.propose(wanted, step, budget), strict=True):
            chunk = decodes[sequence]
            chunk.drafts = drafts
            chunk.tokens += drafts
            chunk.end += len(drafts)

    def verify(self, sequence: Sequence, chunk: Chunk, result: Result) -> list[Result] | None:
        """Return the results up to the first wrong draft, or None if one of them is an error.

        The KV of a wrong draft may not be finite, which spoils the tokens before it too. So an error counts only once
        it has come without drafts.
        """
        results = [result]
        for draft, following in result.after_drafts or ():
            if results[-1].token != draft:
                break
            results.append(following)
        if any(each.failure for each in results):
            sequence.may_draft = False
            return None
        num_accepted = len(results) - 1
        self._proposer.note_accepted(sequence, chunk, num_accepted)
        self.counts.drafts += 1
        self.counts.draft_tokens += len(chunk.drafts)
        self.counts.accepted_tokens += num_accepted
        self._accepted += num_accepted
        self._rejected += num_accepted < len(chunk.drafts)
        return results

    def note_commit(self, step: Step) -> None:
        """Time a step that only decodes. It follows straight upon another, so the time between commits is its own."""
        now, load = self._clock(), len(step.chunks)
        if self._length and _only_decodes(step) and now > self._committed_at:
            seconds, drafted = now - self._committed_at, step.num_tokens - load
            if step.is_round:
                caught_up = any(chunk.end - chunk.start > 2 for chunk in step.draft_chunks)
                self._length.note_round(load, seconds, drafted=drafted, accepted=self._accepted, caught_up=caught_up)
            else:
                self._length.note_plain(load, seconds)
        if self._length and (self._accepted or self._rejected):
            self._length.note_verdicts(self._accepted, self._rejected)
        self._committed_at, self._accepted, self._rejected = now, 0, 0
        self._num_in_flight -= 1

    def undo_step(self) -> None:
        if self._last.is_round:
            self._proposer.undo_round()
        self._num_in_flight -= 1

    def _choose_length(self, load: int, *, timed: bool) -> int:
        if self._max_load and load > self._max_load:
            return 0
        return self._length.choose(load, timed=timed) if self._length else self._max_drafts

    def _max_for(self, sequence: Sequence) -> int:
        """Return the most drafts that a sequence can take. Its last token is never fed back, so it is not drafted."""
        limit = min(sequence.max_len - 1, sequence.retunes_after, self._max_length)
        return limit - len(sequence.tokens) if sequence.may_draft else 0


def _is_decode(chunk: Chunk) -> bool:
    return chunk.samples and chunk.end - chunk.start == 1 + len(chunk.drafts)


def _only_decodes(step: Step) -> bool:
    return bool(step.chunks) and not step.admitted and all(map(_is_decode, step.chunks))
