"""The KV cache's blocks: who holds them, and how one is found again by the hash of its tokens."""

import hashlib
import itertools
from array import array
from collections import OrderedDict
from collections.abc import Callable

SCRATCH_BLOCK = 0  # takes the writes of padding, and is never handed out


def block_key(parent: bytes, tokens: list[int]) -> bytes:
    """Names a block's KV by all that determines it: the key of the block before, and the tokens in this one."""
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


def root_key(salt: bytes, rope_length: int) -> bytes:
    # Another hash function than the blocks', so that no salt can pose as a prefix.
    return hashlib.blake2s(salt, person=rope_length.to_bytes(8)).digest()


class BlockPool:
    """Blocks 1 to `num_blocks`. Each is held, or idle and still findable, or blank."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.draft_fill = [0] * (num_blocks + 1)  # how many of a block's first tokens have a draft model's KV too
        self._holders = [0] * (num_blocks + 1)
        self._blank = list(range(num_blocks, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._index: dict[bytes, int] = {}
        self._keys: dict[int, list[bytes]] = {}  # a block published when partly filled gains a key when it is full

    @property
    def num_blank(self) -> int:
        return len(self._blank)

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def num_held(self) -> int:
        return self.num_blocks - self.num_free

    def grow(self, num_blocks: int) -> None:
        if num_blocks > self.num_blocks:
            self._blank += range(num_blocks, self.num_blocks, -1)
            self._holders += [0] * (num_blocks - self.num_blocks)
            self.draft_fill += [0] * (num_blocks - self.num_blocks)
            self.num_blocks = num_blocks

    def keys(self, block: int) -> list[bytes]:
        return self._keys[block]

    def next_evicted(self, count: int) -> list[int]:
        return list(itertools.islice(self._idle, count))

    def find(self, keys: list[bytes]) -> list[int]:
        """The blocks of the longest run of `keys`, from the first, that is in the cache."""
        found = []
        for key in keys:
            if (block := self._index.get(key)) is None:
                break
            found.append(block)
        return found

    def cost(self, shared: list[int], num_new: int) -> int:
        """How many free blocks `acquire` takes."""
        return num_new + sum(block in self._idle for block in shared)

    def acquire(
        self, shared: list[int], num_new: int, before_evicting: Callable[[int], None] = lambda _: None
    ) -> list[int] | None:
        """Hold `shared` and `num_new` private blocks, and return them in that order; or hold nothing."""
        if self.cost(shared, num_new) > self.num_free:
            return None
        for block in shared:
            self._idle.pop(block, None)
        # The blocks that are written first are those that have been idle longest, and so are saved already.
        blocks = shared + [self._blank.pop() for _ in range(min(num_new, len(self._blank)))]
        for block in self.next_evicted(len(shared) + num_new - len(blocks)):
            before_evicting(block)
            self.forget(block)
            blocks.append(self._blank.pop())
        for block in blocks:
            self._holders[block] += 1
        for block in blocks[len(shared) :]:
            self.draft_fill[block] = 0
        return blocks

    def release(self, blocks: list[int]) -> None:
        # Last block first: the end of a sequence is evicted before its beginning, without which it cannot be found.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._keys:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def publish(self, key: bytes, block: int) -> None:
        """Make a held block findable. The step that computed the tokens of `key` must have succeeded."""
        if key not in self._index:
            self._index[key] = block
            self._keys.setdefault(block, []).append(key)

    def touch(self, block: int) -> None:
        if block in self._idle:
            self._idle.move_to_end(block)

    def forget(self, block: int) -> None:
        """Make a block blank, if it is idle."""
        if block in self._idle:
            del self._idle[block]
            for key in self._keys.pop(block):
                del self._index[key]
            self._blank.append(block)
