"""A pool of equal pages, from which every cache group takes its blocks, and the index that finds a block by its key."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator

from relight.engine.kv.groups import CacheConfig
from relight.engine.kv.headers import HeaderTable

SCRATCH_PAGE = 0  # takes the writes of padding, and is never handed out
# A block's standing, for the next engine. Between these two lie the blocks that are kept, in the order of eviction.
SPARE, HELD = 0, 2**62
FORGOTTEN = -1  # the standing of a page whose block the next engine is not to adopt


class Block:
    """The KV of up to `block_size` tokens in every layer of one group, or else a recurrent state or a tail.

    It keeps its pages until it is evicted.
    """

    __slots__ = (
        "group", "is_kept", "is_shared", "is_worth_saving", "keys", "num_holders", "num_summed", "num_written",
        "on_host", "open_at", "pages", "serial", "was_held",
    )  # fmt: skip

    def __init__(self, group: int, pages: tuple[int, ...], on_host: bool = False) -> None:
        self.group = group
        self.pages = pages
        self.on_host = on_host
        self.num_holders = 1
        self.is_kept = False  # whether any holder has expected it to be wanted again
        self.is_worth_saving = True  # whether it is copied to the host tier before it is evicted
        self.is_shared = False  # of a state: whether it ends a prefix that several prompts have
        self.keys: list[bytes] = []  # one that was published when partly filled gains another when it is full
        self.num_written = 0  # in a group that lags: how many of its first tokens have their KV
        self.serial = 0  # in a keeper's cache: names its content in checksums and headers, once it has any
        self.num_summed = 0  # how many of its first tokens have their final checksums
        self.open_at = 0  # if an earlier engine left it partly filled: where in it a sequence may go on
        self.was_held = False  # whether a sequence of an earlier engine held it, and none has taken it since


class BlockPool:
    """Pages 1 to `num_pages`. Each is blank, or belongs to a block that is held, or to one that is idle and findable.

    Idle blocks of all groups are evicted in one order, so memory moves between the groups with the load. The *spare*
    ones go first, which no holder asked to keep. Otherwise all that a long prompt's windows leave behind would push
    every other prefix out.
    """

    def __init__(
        self, config: CacheConfig, num_pages: int, headers: HeaderTable | None = None, *, on_host: bool = False
    ) -> None:
        self.num_pages = num_pages
        self.on_host = on_host
        self.pages_per_block = [*(group.pages_per_block for group in config.groups), *config.recurrent]
        self._standing = headers.standing if headers else dict[int, int]()  # by a block's first page
        self._clock = itertools.count(1)
        self._blank = list(range(num_pages, SCRATCH_PAGE, -1))
        self._spare: OrderedDict[Block, None] = OrderedDict()  # these two have the idle blocks, the oldest first
        self._kept: OrderedDict[Block, None] = OrderedDict()
        self._num_idle_pages = 0
        self._num_blocks = [0] * len(self.pages_per_block)  # these two are by group
        self._num_idle_blocks = [0] * len(self.pages_per_block)
        self._index: list[dict[bytes, Block]] = [{} for _ in self.pages_per_block]

    @property
    def num_blank(self) -> int:
        return len(self._blank)

    @property
    def num_free(self) -> int:
        return len(self._blank) + self._num_idle_pages

    @property
    def num_held(self) -> int:
        return self.num_pages - self.num_free

    def count_pages(self, group: int) -> tuple[int, int]:
        """Count the pages of a group's blocks that are held, and of those that are idle."""
        num_idle, size = self._num_idle_blocks[group], self.pages_per_block[group]
        return (self._num_blocks[group] - num_idle) * size, num_idle * size

    def grow(self, num_pages: int) -> None:
        if num_pages > self.num_pages:
            self._blank += range(num_pages, self.num_pages, -1)
            self.num_pages = num_pages

    def adopt(self, found: list[tuple[Block, list[bytes], bool]]) -> None:
        """Take in an earlier engine's blocks, each with its keys and whether it is kept, in the order of eviction."""
        assert self.num_blank == self.num_pages, "only a pool that has never been used can adopt blocks"
        taken = {page for block, _, _ in found for page in block.pages}
        self._blank = [page for page in self._blank if page not in taken]
        for block, keys, _ in reversed(found):  # Where several have one key, it goes to the one that will stay longest.
            self._num_blocks[block.group] += 1
            for key in keys:
                self.publish(key, block)
        for keep in False, True:
            self.release((block for block, _, is_kept in found if is_kept == keep), keep=keep)

    def find(self, group: int, keys: list[bytes]) -> list[Block | None]:
        return list(map(self._index[group].get, keys))

    def next_evicted(self, num_pages: int) -> Iterator[Block]:
        """Yield the idle blocks that would be evicted to make `num_pages` more pages blank."""
        for block in itertools.chain(self._spare, self._kept):
            if num_pages <= 0:
                return
            num_pages -= len(block.pages)
            yield block

    def allocate(self, group: int, before_evicting: Callable[[Block], None] = lambda _: None) -> Block:
        """Return a new block with one holder. The caller has checked that there are enough free pages."""
        count = self.pages_per_block[group]
        while len(self._blank) < count:
            victim = next(iter(self._spare or self._kept))
            before_evicting(victim)
            self.evict(victim)
        pages = tuple(self._blank.pop() for _ in range(count))
        self._standing[pages[0]] = HELD
        self._num_blocks[group] += 1
        return Block(group, pages, self.on_host)

    def hold(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if not block.num_holders:
                self._leave_queue(block)
                self._standing[block.pages[0]] = HELD
            block.num_holders += 1

    def release(self, blocks: Iterable[Block], *, keep: bool = True) -> None:
        """Let go of blocks. Those that become idle will be evicted in this order."""
        for block in blocks:
            block.num_holders -= 1
            block.is_kept |= keep
            if block.num_holders:
                continue
            self._standing[block.pages[0]] = next(self._clock) if block.keys and block.is_kept else SPARE
            if block.keys:
                (self._kept if block.is_kept else self._spare)[block] = None
                self._num_idle_pages += len(block.pages)
                self._num_idle_blocks[block.group] += 1
            else:
                self._make_blank(block)

    def renew(self, block: Block) -> None:
        """Make an idle block that is kept the last to be evicted."""
        if block in self._kept:
            self._kept.move_to_end(block)
            self._standing[block.pages[0]] = next(self._clock)

    def publish(self, key: bytes, block: Block) -> None:
        """Make a held block findable. The step that computed the tokens of `key` must have succeeded."""
        index = self._index[block.group]
        if key in index and index[key] in self._spare:  # That one is about to go, and this one may be kept.
            self.evict(index[key])
        if key not in index:
            index[key] = block
            block.keys.append(key)

    def evict(self, block: Block) -> None:
        """Make a block's pages blank, if it is idle."""
        if block in self._spare or block in self._kept:
            self._leave_queue(block)
            self._standing[block.pages[0]] = SPARE
            for key in block.keys:
                del self._index[block.group][key]
            self._make_blank(block)

    def forget(self) -> None:
        """Evict every idle block, and keep the next engine from adopting what the blank pages still hold."""
        for block in [*self._spare, *self._kept]:
            self.evict(block)
        for page in self._blank:
            self._standing[page] = FORGOTTEN

    def _make_blank(self, block: Block) -> None:
        self._blank += block.pages
        self._num_blocks[block.group] -= 1

    def _leave_queue(self, block: Block) -> None:
        del (self._kept if block.is_kept else self._spare)[block]
        self._num_idle_pages -= len(block.pages)
        self._num_idle_blocks[block.group] -= 1
