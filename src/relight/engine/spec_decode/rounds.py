"""Adds drafts to a step's decodes, which makes it a *round*, and asks for the drafts of the next.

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
from relight.engine.spec_decode.proposer import Proposer, Wish
from relight.engine.step import Chunk, Result, Step


class Rounds(Speculation):
    """Rounds overlap like plain steps: the next is scheduled as if all drafts stand, and the device corrects it.

    Drafts take only what a step leaves of its budget, and blocks that the running sequences can spare.
    """

    def __init__(
        self,
        proposer: Proposer,
        cache: KVCacheManager,
        max_drafts: int,
        *,
        length: DraftLength | None,  # without it, drafts are as long as they may be
        max_length: int = MAX_POSITIONS,  # of a sequence that gets drafts
        max_load: int | None = None,  # the most decodes in a step that gets drafts
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__()
        self._proposer, self._cache, self._length = proposer, cache, length
        self._max_drafts, self._max_length, self._max_load = max_drafts, max_length, max_load
        self._clock = clock
        self._committed_at = 0.0
        self._granted: dict[int, int] = {}  # by row: the drafts that its next chunk can have

    def extend(self, step: Step, placed: Mapping[int, Sequence], spare: int, budget: int) -> None:
        for admission in step.admitted:
            self._granted.pop(admission.row, None)
            if self._length:
                self._length.note_admission(admission.row)
        sampling = [chunk for chunk in step.chunks if chunk.samples]
        share = max(spare // max(len(sampling), 1), 1)
        if self._granted and self._length and self._length.is_too_busy(step.num_tokens - len(sampling)):
            self._granted.clear()
        if self._granted:
            self._add_drafts(sampling, placed, spare, share)
        is_crowded = self._max_load and len(sampling) > self._max_load
        wishes = self._list_wishes(step, sampling, placed, share) if sampling and spare and not is_crowded else []
        self._granted.update((chunk.row, count) for _, chunk, count in self._proposer.propose(wishes, step, budget))

    def verify(self, sequence: Sequence, chunk: Chunk, result: Result) -> list[Result] | None:
        """Return the results that stand, or None if one of them is an error that drafts may have caused.

        The KV of a wrong draft may not be finite, which spoils the tokens before it too. So an error counts only once
        it has come without drafts.
        """
        results = [result]
        for following in result.after_drafts:
            if results[-1].token in sequence.sampling.stop_ids:
                break
            results.append(following)
        num_accepted = len(results) - 1
        if chunk.drafts:
            if any(each.failure for each in results):
                sequence.may_draft = False
                return None
            self.counts.drafts += 1
            self.counts.draft_tokens += len(chunk.drafts)
            self.counts.accepted_tokens += num_accepted
            if self._length:
                self._length.note_verdict(chunk.row, num_accepted, len(chunk.drafts))
        if chunk.num_proposed:
            self._proposer.note_result(sequence, chunk, result)
        return results

    def note_commit(self, step: Step) -> None:
        """Time a step that only decodes. It follows straight upon another, so the time between commits is its own."""
        now = self._clock()
        if self._length:
            is_timed = _only_decodes(step) and now > self._committed_at
            self._length.note_step(step, now - self._committed_at if is_timed else None)
        self._committed_at = now

    def undo_step(self) -> None:
        self._proposer.undo_step()

    def _add_drafts(self, chunks: list[Chunk], placed: Mapping[int, Sequence], spare: int, share: int) -> None:
        for chunk in chunks:
            sequence, granted = placed[chunk.placement], self._granted.pop(chunk.row, 0)
            count = min(granted, share, spare, self._drafted_end(sequence) - chunk.end)
            if count > 0:
                count = min(count, self._cache.take_for_drafts(sequence.kv, chunk.end + count) - chunk.end)
            if count > 0:
                sequence.add_drafts(chunk, *self._proposer.drafts(sequence, chunk, count))
                spare -= len(chunk.drafts)

    def _list_wishes(self, step: Step, chunks: list[Chunk], placed: Mapping[int, Sequence], share: int) -> list[Wish]:
        counts = [self._max_drafts] * len(chunks)
        if self._length:
            counts = self._length.choose([chunk.row for chunk in chunks], step.num_tokens, timed=_only_decodes(step))
        wishes = []
        for chunk, wanted in zip(chunks, counts, strict=True):
            if wanted:
                sequence = placed[chunk.placement]
                count = min(wanted, share, self._drafted_end(sequence) - chunk.known_end - 1)
                if count > 0 and (count := self._make_room(sequence, chunk, count)):
                    wishes.append(Wish(sequence, chunk, count))
        return wishes

    def _make_room(self, sequence: Sequence, chunk: Chunk, count: int) -> int:
        """Take the blocks that the proposer writes to. Return for how many of `count` drafts there is room."""
        reach, limit = self._proposer.reach, min(sequence.retunes_after, self._max_length)
        room = min(self._cache.take_spare_blocks(sequence.kv, min(chunk.end + reach(count), limit)), limit) - chunk.end
        return next((each for each in range(count, 0, -1) if reach(each) <= room), 0)

    def _drafted_end(self, sequence: Sequence) -> int:
        """Return the position up to which a sequence can take drafts. Its last token is never fed back."""
        return min(sequence.max_len - 1, sequence.retunes_after, self._max_length) if sequence.may_draft else 0


def _only_decodes(step: Step) -> bool:
    decodes = (chunk.samples and chunk.end - chunk.start == 1 + len(chunk.drafts) for chunk in step.chunks)
    return bool(step.chunks) and not step.admitted and all(decodes)
