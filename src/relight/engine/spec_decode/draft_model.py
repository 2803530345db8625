"""The scheduler's side of a draft model, whose passes `runner/draft_runner.py` makes.

The draft model's KV is in cache groups that lag: a sequence holds their blocks like any others, but nothing is computed
until drafts are wanted. So the model may be far behind, and `Block.num_written` says how far it has come in each block.
"""

from weakref import WeakKeyDictionary

from relight.engine.kv.groups import CacheConfig
from relight.engine.kv.pool import Block
from relight.engine.scheduler.sequence import Sequence
from relight.engine.spec_decode.passes import DraftPasses
from relight.engine.spec_decode.proposer import DeviceProposer, Wish
from relight.engine.step import Chunk, Result, Step


class DraftModelProposer(DeviceProposer):
    """Counts KV as written once its step is scheduled, so that sequences which share blocks do not each compute them.

    That is the one write to a shared block. It is harmless, since it follows from the tokens that all of them share.
    """

    def __init__(self, config: CacheConfig, passes: DraftPasses, cost: float) -> None:
        super().__init__(passes, cost)
        self._block_size = config.block_size
        self._groups = [number for number, group in enumerate(config.groups) if group.policy.lags]
        # For each sequence, a placement and how many of its first blocks are known to be full in it.
        self._num_full: WeakKeyDictionary[Sequence, tuple[int, int]] = WeakKeyDictionary()
        self._written_in_step: list[Block] = []

    def propose(self, wishes: list[Wish], step: Step, budget: int) -> list[Wish]:
        """Have the draft model catch up first. It is up to date for a chunk whose drafts it has made."""
        ready, spare, self._written_in_step = [], budget, []
        for wish in wishes:
            sequence, chunk, _ = wish
            if chunk.drafts:
                ready.append(wish)
            elif not chunk.slack:
                needed = chunk.end - 1  # the first pass takes the chunk's last token
                start = min(self._first_missing(sequence), needed)
                end = min(needed, start + spare)
                if start < end:
                    step.draft_chunks.append(sequence.make_chunk(start, end, samples=False))
                    self._written_in_step += self._mark_written(sequence, start, end)
                    spare -= end - start
                if end == needed:
                    ready.append(wish)
        step.draft_chunks.sort(key=lambda chunk: chunk.end - chunk.start)
        return super().propose(ready, step, budget)

    def note_result(self, sequence: Sequence, chunk: Chunk, result: Result) -> None:
        super().note_result(sequence, chunk, result)
        newest = len(sequence.tokens) + len(result.after_drafts)  # which the next first pass may write again
        self._mark_written(sequence, len(sequence.tokens) - 1, newest)

    def undo_step(self) -> None:
        for block in self._written_in_step:
            block.num_written = 0

    def _first_missing(self, sequence: Sequence) -> int:
        """Return the first position of a sequence that lacks the draft model's KV."""
        size, lists = self._block_size, [sequence.kv.groups[group] for group in self._groups]
        placement, index = self._num_full.get(sequence, (0, 0))
        if placement != sequence.placement:
            index = 0
        while (num_written := min(held[index].num_written for held in lists)) == size and index + 1 < lists[0].end:
            index += 1
        self._num_full[sequence] = sequence.placement, index
        return index * size + num_written

    def _mark_written(self, sequence: Sequence, start: int, end: int) -> list[Block]:
        """Note that these positions have their KV, and return the blocks that they lie in."""
        size, marked = self._block_size, []
        for group in self._groups:
            for index, block in sequence.kv.groups[group].between(start // size, -(-end // size)):
                block.num_written = max(block.num_written, min(end - index * size, size))
                marked.append(block)
        return marked
