"""The policies of the cache groups: which blocks a kind of layer needs, and for how long.

Positions count tokens, and indices count a sequence's blocks.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

RESUME_INTERVAL = 8192  # tokens between the points at which any long sequence stays resumable


class CachePolicy(Protocol):
    """What the cache manager asks of a kind of layer."""

    frees_blocks: ClassVar[bool]  # whether `first_needed` ever rises above 0
    lags: ClassVar[bool]  # whether a block may lack the KV of its tokens; `Block.num_written` then says what it has

    @property
    def name(self) -> str:
        """What `/status` and the metrics call the group."""

    def first_needed(self, position: int) -> int:
        """Return the index of the first block that the token at `position`, or any later one, reads."""

    def is_worth_keeping(self, index: int, resume_points: Iterable[int]) -> bool:
        """Say whether a block that its sequence has left behind is likely to be wanted again.

        `resume_points` are the positions from which other sequences are expected to go on.
        """

    def longest_hit(self, found: Sequence[object], max_position: int) -> int:
        """Return the last position up to `max_position` from which the group can resume.

        `found` has an entry for each block, which is None where that is not cached. The result is `max_position`
        itself, or else the start of a block.
        """

    def reserved_end(self, start: int, num_tokens: int) -> int:
        """Return the position up to which a sequence that resumes at `start` takes blocks when it is admitted."""

    def peak_blocks(self, length: int) -> int:
        """Return how many blocks must be there for a sequence to reach `length` tokens, wherever it resumes."""


@dataclass(frozen=True)
class FullAttention:
    """Keeps every block. A prompt takes all of its blocks at once, so it never runs out of room halfway."""

    block_size: int
    name: ClassVar[str] = "full_attention"
    frees_blocks: ClassVar[bool] = False
    lags: ClassVar[bool] = False

    def first_needed(self, position: int) -> int:
        return 0

    def is_worth_keeping(self, index: int, resume_points: Iterable[int]) -> bool:
        return True

    def longest_hit(self, found: Sequence[object], max_position: int) -> int:
        num_found = found.index(None) if None in found else len(found)
        return min(num_found * self.block_size, max_position)

    def reserved_end(self, start: int, num_tokens: int) -> int:
        return num_tokens

    def peak_blocks(self, length: int) -> int:
        return -(-length // self.block_size)


@dataclass(frozen=True)
class LaggingAttention(FullAttention):
    """Keeps every block for a model that fills them late or never, as a draft model does. It never limits a hit."""

    name: ClassVar[str] = "draft_model"
    lags: ClassVar[bool] = True

    def longest_hit(self, found: Sequence[object], max_position: int) -> int:
        return max_position


@dataclass(frozen=True)
class SlidingWindow:
    """Keeps the blocks that the next token's window reaches, and takes more for the chunk in hand."""

    block_size: int
    window: int  # the keys that a query sees, its own included
    min_chunk: int = 1  # the most tokens that a chunk may be forced to have, as by an image
    frees_blocks: ClassVar[bool] = True
    lags: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return f"sliding_window_{self.window}"

    def first_needed(self, position: int) -> int:
        # The newest computed token is kept whatever the window, so that its partly filled block can be published.
        return max(position - max(self.window - 1, 1), 0) // self.block_size

    def is_worth_keeping(self, index: int, resume_points: Iterable[int]) -> bool:
        """Keep a window at regular intervals, and two before each resume point.

        The second serves a prompt that differs near that point, as another question about the same document does.
        """
        start = index * self.block_size
        if self.first_needed((start // RESUME_INTERVAL + 1) * RESUME_INTERVAL) <= index:
            return True
        return any(self.first_needed(point - self.window) <= index and start < point for point in resume_points)

    def longest_hit(self, found: Sequence[object], max_position: int) -> int:
        position = max_position
        index = -(-position // self.block_size) - 1
        while index >= self.first_needed(position):
            if found[index] is None:
                position = index * self.block_size
            index -= 1
        return position

    def reserved_end(self, start: int, num_tokens: int) -> int:
        return min((self.first_needed(start) + self.peak_blocks(num_tokens)) * self.block_size, num_tokens)

    def peak_blocks(self, length: int) -> int:
        """Count a window behind the sequence and one ahead of it, so that even the longest has chunks of some size."""
        size = self.block_size
        needed = -(-(self.window - 1) // size) + -(-(self.min_chunk - 1) // size) + 1
        return min(-(-length // size), max(-(-2 * self.window // size) + 1, needed))
