"""One sequence's KV: the keys that name its blocks, and the blocks that it holds in each group."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from relight.core.images import ImageSpan
from relight.engine.kv.pool import Block

NO_TOKEN = b"\xff" * 4


def root_key(salt: bytes, rope_length: int) -> bytes:
    """Hash what determines a sequence's KV besides its tokens."""
    # This is another hash function than the blocks', so that no salt can pose as a prefix.
    return hashlib.blake2s(salt, person=rope_length.to_bytes(8)).digest()


def block_keys(parent: bytes, tokens: list[int], block_size: int) -> list[bytes]:
    """Name each block's KV by all that determines it: the key of the block before, and the tokens in this one."""
    words = array("I", tokens)
    data, size = words.tobytes(), block_size * words.itemsize
    return [parent := hashlib.sha256(parent + data[at : at + size]).digest() for at in range(0, len(data), size)]


def block_keys_with_images(
    parent: bytes, tokens: list[int], block_size: int, start: int, spans: Sequence[ImageSpan]
) -> list[bytes]:
    """Name blocks as `block_keys` does, and add each image's hash to the block in which the image begins.

    `start` is the position of the first of `tokens`.
    """
    added: dict[int, bytes] = defaultdict(bytes)
    for span in spans:
        if 0 <= span.start - start < len(tokens):
            index, offset = divmod(span.start - start, block_size)
            added[index] += NO_TOKEN + offset.to_bytes(4) + span.image.hash
    keys = []
    for index, first in enumerate(range(0, len(tokens), block_size)):
        content = array("I", tokens[first : first + block_size]).tobytes() + added[index]
        parent = hashlib.sha256(parent + content).digest()
        keys.append(parent)
    return keys


class BlockList:
    """The blocks that a sequence holds in one group, from index `first` up to index `end`."""

    __slots__ = ("blocks", "first")

    def __init__(self, first: int) -> None:
        self.first = first
        self.blocks: list[Block] = []

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)

    def __getitem__(self, index: int) -> Block:
        assert index >= self.first, "a block that was freed is not read again"
        return self.blocks[index - self.first]

    def between(self, start: int, stop: int) -> Iterator[tuple[int, Block]]:
        """Yield the held blocks whose indices are in this range, each after its index."""
        start = max(start, self.first)
        return enumerate(self.blocks[start - self.first : max(stop - self.first, 0)], start)


class State(NamedTuple):
    position: int
    block: Block


@dataclass(slots=True)
class SequenceStates:
    """What a sequence holds for the recurrent layers."""

    tail: Block
    resumed_at: int
    committed: State | None = None  # the newest that is known to be whole; there is none at position 0
    pending: list[State] = field(default_factory=list)  # those that steps in flight write or copy, in ascending order
    blank: Block | None = None  # for the next one
    in_reply: list[State] = field(default_factory=list)  # recent ones that it has published, and no longer holds
    shared: list[State] = field(default_factory=list)  # earlier ones that it still holds, for prompts that will come

    @property
    def newest(self) -> State | None:
        return self.pending[-1] if self.pending else self.committed

    @property
    def position(self) -> int:
        """The position of the state from which the next chunk starts."""
        return self.newest.position if self.newest else 0


class SequenceKV:
    """A sequence's blocks, and their keys, which are the same in all groups. `tokens` is its own list, which grows."""

    __slots__ = (
        "_keys", "_spans", "block_size", "blocks_end", "capacity", "groups", "num_committed", "num_summed",
        "prompt_len", "resume_points", "row", "states", "tokens",
    )  # fmt: skip

    def __init__(
        self, tokens: list[int], prompt_len: int, block_size: int, root: bytes, spans: Sequence[ImageSpan] = ()
    ) -> None:
        self.tokens = tokens
        self.prompt_len = prompt_len
        self.row = -1  # of the runner's tables, while it is placed
        self.groups: list[BlockList] = []  # one for each cache group, while it is placed
        self.states: SequenceStates | None = None  # while it is placed, if the model has recurrent layers
        self.blocks_end = 0  # the position up to which every group has blocks
        self.capacity = 0  # a position up to which its next chunk can go without taking anything more
        self.num_committed = 0  # tokens whose KV is known to be in its blocks; their full blocks are published
        self.num_summed = 0  # in a keeper's cache: tokens whose whole spans have been listed for their checksums
        self.resume_points = {prompt_len}  # positions from which other sequences are expected to go on
        self.block_size = block_size
        self._spans = spans
        self._keys = [root]  # and then those of the full blocks, as far as they have been needed

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > self.prompt_len

    def key(self, end: int) -> bytes:
        """Return the key of the block, full or not, whose last token is `tokens[end - 1]`."""
        keys, size = self._keys, self.block_size
        num_full, rest = divmod(end, size)
        if len(keys) <= num_full:
            keys += self._hash(keys[-1], (len(keys) - 1) * size, end - rest)
        return self._hash(keys[num_full], end - rest, end)[0] if rest else keys[num_full]

    def keys(self, end: int) -> list[bytes]:
        """Return a key for each block of `tokens[:end]`."""
        last = self.key(end)
        num_full, rest = divmod(end, self.block_size)
        full = self._keys[1 : num_full + 1]
        return [*full, last] if rest else full

    def _hash(self, parent: bytes, start: int, end: int) -> list[bytes]:
        if self._spans and start <= self._spans[-1].start:
            return block_keys_with_images(parent, self.tokens[start:end], self.block_size, start, self._spans)
        return block_keys(parent, self.tokens[start:end], self.block_size)
