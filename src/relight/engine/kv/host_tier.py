"""The host tier's books: which evicted blocks have a copy in host memory, and the copies that keep that true.

A place there is called a slot. Whatever finds no slot is computed again when it is next needed.
"""

from collections import Counter

from relight.engine.kv.pool import BlockPool
from relight.engine.step import Copy, Step


class HostTier:
    """A slot is findable from the moment that its copy is ordered, since the device makes copies in order."""

    def __init__(self, device: BlockPool, blocks_per_step: int) -> None:
        self.pool = BlockPool(0)  # grows as memory is taken
        self.num_restored = 0  # blocks
        self._device = device
        self._blocks_per_step = blocks_per_step
        self._looked_ahead = False  # since blocks were last taken

    @property
    def slots_wanted(self) -> int:
        """None until evictions are near, and from then on a few steps' worth beyond those in use."""
        headroom = 3 * self._blocks_per_step
        return self.pool.num_blocks - self.pool.num_blank + headroom if self._device.num_blank < headroom else 0

    def acquire(self, shared: list[int], num_new: int, slots: list[int], copies: list[Copy]) -> list[int] | None:
        """`BlockPool.acquire` on the device. It saves what it evicts, and fills the first new blocks from `slots`."""

        def save(block: int) -> None:
            if slot := self._reserve(block):
                copies.append(Copy("save", block, slot))

        self.pool.acquire(slots, 0)
        blocks = self._device.acquire(shared, num_new, before_evicting=save)
        self.pool.release(slots)
        if blocks:
            self._looked_ahead = False
            for slot, block in zip(slots, blocks[len(shared) :], strict=False):
                copies.append(Copy("restore", slot, block))
                self._device.draft_fill[block] = self.pool.draft_fill[slot]
            self.num_restored += len(slots)
        return blocks

    def order_copies(self, step: Step, copies: list[Copy], block_size: int) -> None:
        """Give a step its copies. A long prompt takes all its blocks at once, and need not wait until all are saved."""
        if copies:
            written = {target for kind, _, target in copies if kind != "save"}
            written.update(block for pull in step.pulls for block in pull.targets)
            for chunk in step.chunks:
                written.update(chunk.sequence.blocks[chunk.start // block_size : -(-chunk.end // block_size)])
            uses = Counter(target if kind == "save" else source for kind, source, target in copies if kind != "clone")
            for copy in copies:
                if copy.kind == "save" and copy.source not in written and uses[copy.target] == 1:
                    step.saves_ahead.append((copy.source, copy.target))
                else:
                    step.copies.append(copy)
        step.saves_ahead += self._save_ahead()

    def _save_ahead(self) -> list[tuple[int, int]]:
        """Blocks that the next step may evict, and slots for them. Saved now, they will not make that step wait."""
        if self._looked_ahead:
            return []
        self._looked_ahead = True
        count = min(2 * self._blocks_per_step, self.pool.num_blocks // 3) - self._device.num_blank
        return [(block, slot) for block in self._device.next_evicted(max(count, 0)) if (slot := self._reserve(block))]

    def undo(self, step: Step) -> None:
        saves = [(source, target) for kind, source, target in step.copies if kind == "save"]
        for _, slot in saves + step.saves_ahead:
            self.pool.forget(slot)

    def _reserve(self, block: int) -> int | None:
        """A slot to save the block to, unless it is saved already or there is none."""
        keys = self._device.keys(block)
        if len(saved := self.pool.find(keys)) == len(keys):
            self.pool.touch(saved[-1])
            return None
        if not (slots := self.pool.acquire([], 1)):
            return None
        for key in keys:
            self.pool.publish(key, slots[0])
        self.pool.draft_fill[slots[0]] = self._device.draft_fill[block]
        self.pool.release(slots)
        return slots[0]
