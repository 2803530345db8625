"""The books of a draft model, whose work `run/draft_model.py` does.

It has a cache of its own with the same blocks, and computes nothing until drafts are wanted. So it may be far behind,
and `BlockPool.draft_fill` says for each block how many of its first tokens have the draft's KV.
"""

from relight.engine.kv.pool import BlockPool
from relight.engine.scheduler.sequence import Sequence
from relight.engine.step import Chunk, Step, on_device


class DraftModelProposer:
    """KV counts as valid once its step is scheduled, so sequences that share blocks do not each compute them.

    That is the one write to a shared block. It is harmless, since it follows from the tokens that all of them share.
    """

    def __init__(self, pool: BlockPool, block_size: int, cost: float) -> None:
        self.cost = cost
        self._fill = pool.draft_fill
        self._block_size = block_size

    def may_propose(self, sequence: Sequence) -> bool:
        return True

    def propose(self, wanted: dict[Sequence, int], step: Step, budget: int) -> list[list[int]]:
        drafts = []
        for sequence, count in wanted.items():
            known = len(sequence.tokens)
            start = min(self._first_missing(sequence), known - 1)  # the first draft comes from the last token's logits
            end = min(known, start + budget)
            if start < end:
                step.catch_up.append(Chunk(sequence, sequence.epoch, start, end, samples=end == known))
                self._mark(sequence, start, end)
                budget -= end - start
            drafts.append([on_device(depth) for depth in range(count)] if end == known else [])
        step.catch_up.sort(key=lambda chunk: chunk.end - chunk.start)
        return drafts

    def keep(self, chunk: Chunk, num_accepted: int) -> None:
        # The last draft was never fed back.
        self._mark(chunk.sequence, chunk.start, chunk.start + min(1 + num_accepted, len(chunk.drafts)))

    def undo(self, step: Step) -> None:
        for chunk in step.catch_up:
            for block in chunk.sequence.blocks[chunk.start // self._block_size :]:
                self._fill[block] = 0

    def _first_missing(self, sequence: Sequence) -> int:
        size, blocks = self._block_size, sequence.blocks
        index = sequence.draft_blocks
        while index < len(blocks) - 1 and self._fill[blocks[index]] == size:
            index += 1
        sequence.draft_blocks = index
        return index * size + self._fill[blocks[index]]

    def _mark(self, sequence: Sequence, start: int, end: int) -> None:
        size = self._block_size
        for index in range(start // size, -(-end // size)):
            block = sequence.blocks[index]
            self._fill[block] = max(self._fill[block], min(end - index * size, size))
