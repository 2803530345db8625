"""Adds drafts to a step's decodes, and sorts out which of its results stand.

The model samples after every drafted token with that position's own noise, just as it would have one step at a time.
Its tokens stand for as long as the drafts before them were those same tokens, so drafts decide only how many do.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from relight.core.rope import MAX_POSITIONS
from relight.engine.scheduler.sequence import Sequence
from relight.engine.spec_decode.draft_length import DraftLength
from relight.engine.spec_decode.proposer import Proposer
from relight.engine.step import Chunk, Result, Step

POLLED = 16  # sequences that are asked whether the steps in flight should land


@dataclass
class Counts:
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0


class NoSpeculation:
    """What the scheduler asks at each point of a step, as an engine that drafts nothing answers."""

    def __init__(self) -> None:
        self.counts = Counts()

    def holds_back(self, running: list[Sequence]) -> bool:
        """Whether the steps in flight must land before the next is scheduled."""
        return False

    def is_due(self, running: list[Sequence]) -> bool:
        """Whether the next step is likely to be a round."""
        return False

    def extend(self, step: Step, spare: int, budget: int, make_room: Callable[[Sequence, int], int]) -> None:
        """`spare` is what the step leaves of its `budget`. `make_room` takes blocks, and says for how many tokens."""

    def verify(self, chunk: Chunk, result: Result) -> list[Result] | None:
        """The results that stand, or None if the chunk has to be computed again."""
        return [result]

    def note_landing(self, step: Step) -> None:
        """The step is committed."""

    def undo(self, step: Step) -> None:
        """The step has failed."""


class Rounds(NoSpeculation):
    """A round is alone in flight: drafts follow from tokens that are known, and where it ends depends on its result.

    Drafts take what is left of a step's budget and of the cache, so they never make a sequence wait.
    """

    def __init__(
        self,
        drafter: Proposer,
        most: int,
        *,
        adaptive: bool,
        longest: int = MAX_POSITIONS,  # sequence
        max_load: int | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__()
        self._drafter = drafter
        self._most, self._longest, self._max_load = most, longest, max_load
        self._length = DraftLength(most, drafter.cost) if adaptive else None
        self._clock = clock
        self._landed_at = 0.0
        self._num_in_flight = 0
        self._last, self._last_spare = Step(), 0  # the step before, and what it left of its budget
        self._accepted = self._rejected = 0  # in the round that is being committed

    def holds_back(self, running: list[Sequence]) -> bool:
        return bool(self._num_in_flight) and (self._last.is_round or self.is_due(running))

    def is_due(self, running: list[Sequence]) -> bool:
        """The next step is taken to be like the last."""
        if not (running and self._last_spare and self._choose(len(running), timed=_only_decodes(self._last))):
            return False
        polled = running[:: 1 + len(running) // POLLED]
        return any(self._room(sequence) > 0 and self._drafter.may_propose(sequence) for sequence in polled)

    def extend(self, step: Step, spare: int, budget: int, make_room: Callable[[Sequence, int], int]) -> None:
        self._last, self._last_spare = step, spare
        self._num_in_flight += 1
        if self._num_in_flight > 1:
            return
        decodes = {chunk.sequence: chunk for chunk in step.chunks if _is_decode(chunk)}
        if not (decodes and (length := self._choose(len(decodes), timed=_only_decodes(step)))):
            return
        length, wanted = min(length, max(spare // len(decodes), 1)), {}
        for sequence, chunk in decodes.items():
            count = min(length, spare, self._room(sequence))
            if count > 0 and (count := min(count, make_room(sequence, chunk.end + count) - chunk.end)):
                wanted[sequence] = count
                spare -= count
        for sequence, drafts in zip(wanted, self._drafter.propose(wanted, step, budget), strict=True):
            decodes[sequence].drafts = drafts
            decodes[sequence].end += len(drafts)

    def verify(self, chunk: Chunk, result: Result) -> list[Result] | None:
        """The KV of a wrong draft may not be finite, which spoils the tokens before it too. So an error counts only
        once it has come without drafts.
        """
        results, accepted = [result, *(result.after_drafts or ())], 0
        while accepted < len(chunk.drafts) and results[accepted].token == chunk.drafts[accepted]:
            accepted += 1
        if any(each.failure for each in results[: accepted + 1]):
            chunk.sequence.drafted = False
            return None
        self._drafter.keep(chunk, accepted)
        self.counts.drafts += 1
        self.counts.draft_tokens += len(chunk.drafts)
        self.counts.accepted_tokens += accepted
        self._accepted += accepted
        self._rejected += accepted < len(chunk.drafts)
        return results[: accepted + 1]

    def note_landing(self, step: Step) -> None:
        """A step that only decodes follows straight upon another, so the time between their landings is its own."""
        now, load = self._clock(), len(step.chunks)
        if self._length and _only_decodes(step) and now > self._landed_at:
            seconds, drafted = now - self._landed_at, step.num_tokens - load
            if step.is_round:
                caught_up = any(chunk.end - chunk.start > 2 for chunk in step.catch_up)
                self._length.note_round(load, seconds, drafted=drafted, accepted=self._accepted, caught_up=caught_up)
            else:
                self._length.note_plain(load, seconds)
        if self._length and (self._accepted or self._rejected):
            self._length.note_verdicts(self._accepted, self._rejected)
        self._landed_at, self._accepted, self._rejected = now, 0, 0
        self._num_in_flight -= 1

    def undo(self, step: Step) -> None:
        self._drafter.undo(step)
        self._num_in_flight -= 1

    def _choose(self, load: int, *, timed: bool) -> int:
        if self._max_load and load > self._max_load:
            return 0
        return self._length.choose(load, timed=timed) if self._length else self._most

    def _room(self, sequence: Sequence) -> int:
        """The last token of an output is sampled and never fed back, so it is not drafted."""
        limit = min(sequence.max_len - 1, sequence.retunes_after, self._longest)
        return limit - len(sequence.tokens) if sequence.drafted else 0


def _is_decode(chunk: Chunk) -> bool:
    return chunk.samples and chunk.end - chunk.start == 1 + len(chunk.drafts)


def _only_decodes(step: Step) -> bool:
    return bool(step.chunks) and not step.admitted and all(map(_is_decode, step.chunks))
