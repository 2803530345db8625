"""The scheduler's side of a draft model, whose passes `runner/draft_runner.py` makes.

The draft model's KV is in cache groups that lag: a sequence holds their blocks like any others, but nothing is computed
until drafts are wanted. So the model may be far behind, and `Block.num_written` says how far it has come in each block.
"""

from weakref import WeakKeyDictionary

from relight.engine.kv.groups import CacheConfig
from relight.engine.kv.pool import Block
from relight.engine.scheduler.sequence import Sequence
from relight.engine.step import Chunk, Step, on_device


class DraftModelProposer:
    """Counts KV as written once its step is scheduled, so that sequences which share blocks do not each compute them.

    That is the one write to a shared block. It is harmless, since it follows from the tokens that all of them share.
    """

    def __init__(self, config: CacheConfig, cost: float) -> None:
        self.cost = cost
        self._block_size = config.block_size
        self._groups = [number for number, group in enumerate(config.groups) if group.policy.lags]
        # For each sequence, a placement and how many of its first blocks are known to be full in it.
        self._num_full: WeakKeyDictionary[Sequence, tuple[int, int]] = WeakKeyDictionary()
        self._written_in_round: list[Block] = []

    def may_propose(self, sequence: Sequence) -> bool:
        return True

    def propose(self, wanted: dict[Sequence, int], step: Step, budget: int) -> list[list[int]]:
        drafts, self._written_in_round = [], []
        for sequence, count in wanted.items():
            known = len(sequence.tokens)
            start = min(self._first_missing(sequence), known - 1)  # the first draft comes from the last token's logits
            end = min(known, start + budget)
            if start < end:
                step.draft_chunks.append(sequence.make_chunk(start, end, samples=end == known))
                self._written_in_round += self._mark_written(sequence, start, end)
                budget -= end - start
            drafts.append([on_device(depth) for depth in range(count)] if end == known else [])
        step.draft_chunks.sort(key=lambda chunk: chunk.end - chunk.start)
        return drafts

    def note_accepted(self, sequence: Sequence, chunk: Chunk, num_accepted: int) -> None:
        num_fed = min(1 + num_accepted, len(chunk.drafts))  # the last draft was never fed back
        self._mark_written(sequence, chunk.start, chunk.start + num_fed)

    def undo_round(self) -> None:
        for block in self._written_in_round:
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
