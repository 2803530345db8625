"""The host tier's index: which evicted blocks have a copy in host memory, and the copies that keep that true.

A block that finds no room there is computed again when it is next needed.
"""

from collections import Counter
from collections.abc import Iterable

from relight.engine.kv.groups import CacheConfig
from relight.engine.kv.headers import Headers
from relight.engine.kv.pool import Block, BlockPool
from relight.engine.step import Copy, KVOps


class HostTier:
    """Decides which blocks are saved in host memory.

    A host block is findable from the moment that its copy is ordered, since the device makes copies in order.
    """

    def __init__(self, config: CacheConfig, device: BlockPool, max_step_tokens: int, headers: Headers | None) -> None:
        self.pool = BlockPool(config, 0, headers.host if headers else None, on_host=True)  # It grows with the memory.
        self._config, self._headers = config, headers
        self._device = device
        self._pages_per_step = self._count_filled(max_step_tokens)
        self._latest_saves: list[Block] = []  # those of the newest step, which may yet fail
        self._next_saves: list[Block] = []

    @property
    def num_pages_wanted(self) -> int:
        """The pages to have: 0 until evictions are near, and from then on a few steps' worth beyond those in use."""
        headroom = 3 * self._pages_per_step
        return self.pool.num_pages - self.pool.num_blank + headroom if self._device.num_blank < headroom else 0

    def save(self, block: Block) -> list[Copy]:
        """Return the copies that save a device block: none if it is saved already, or if there is no room.

        A spare block takes only pages that are blank.
        """
        if not block.is_worth_saving:
            return []
        saved = list(filter(None, self.pool.find(block.group, block.keys)))
        if len(saved) == len(block.keys):
            self.pool.hold(saved[-1:])  # which renews its place in the queue for eviction
            self.pool.release(saved[-1:], keep=block.is_kept)
            return []
        if (self.pool.num_free if block.is_kept else self.pool.num_blank) < len(block.pages):
            return []
        copy = self.pool.allocate(block.group)
        copy.num_written, copy.is_shared = block.num_written, block.is_shared
        if self._headers:
            self._headers.host.copy_from(self._headers.device, block.pages[0], copy.pages[0])
        for key in block.keys:
            self.pool.publish(key, copy)
        self.pool.release([copy], keep=block.is_kept)
        self._next_saves.append(copy)
        return [Copy("save", *pair) for pair in zip(block.pages, copy.pages, strict=True)]

    def save_ahead(self, num_tokens: int) -> list[Copy]:
        """Return copies that save the blocks which later steps may evict, so that those will not wait for them.

        The copies run beside a step of `num_tokens`, and must not outlast it. So they stop at twice the pages that
        it fills, and when all sequences take a block at once, the steps that follow catch up.
        """
        num_pages = min(2 * self._pages_per_step, self.pool.num_pages // 3) - self._device.num_blank
        copies, max_copies = list[Copy](), 2 * self._count_filled(num_tokens)
        for block in self._device.next_evicted(num_pages):
            if len(copies) >= max_copies:
                break
            copies += self.save(block)
        return copies

    def end_step(self) -> None:
        """Note that the saves so far belong to the step that has just been scheduled."""
        self._latest_saves, self._next_saves = self._next_saves, []

    def undo_step(self) -> None:
        """Forget the saves of the newest step, which has failed."""
        for block in self._latest_saves:
            self.pool.evict(block)

    def _count_filled(self, num_tokens: int) -> int:
        """Count the pages that a step's tokens fill, as a prompt's do."""
        config = self._config
        return -(-num_tokens // config.block_size) * config.pages_per_block + config.pages_for_states


def defer_saves(ops: KVOps, written: Iterable[int]) -> None:
    """Let the saves that nothing in a step depends on run beside it. `written` has the pages that the step fills.

    A long prompt takes all of its blocks at once, and need not wait until all that it evicts is saved.
    """
    written = {*written, *(copy.target for copy in ops.copies if copy.kind != "save")}
    host_uses = Counter(copy.target for copy in ops.copies if copy.kind == "save")
    host_uses.update(copy.source for copy in ops.copies if copy.kind == "restore")
    copies, ops.copies = ops.copies, []
    for copy in copies:
        is_independent = copy.kind == "save" and copy.source not in written and host_uses[copy.target] == 1
        (ops.saves_ahead if is_independent else ops.copies).append(copy)
