"""A segment's *checksum* is the sum of its 64-bit words and of its tag, which names the tokens, the layer and the head.

So a copy that matches its checksum is whole, and is the very KV that was asked for, whenever it was read.
"""

from collections.abc import Iterator

from torch import Tensor

PIECE_BYTES = 32 * 2**20  # segments are summed and copied this much at a time


def compute_checksums(words: Tensor, tags: Tensor) -> Tensor:
    """Return the checksum of each segment of `words`, [segments, words]."""
    return words.sum(1) + tags


def split_into_pieces(num_segments: int, segment_bytes: int) -> Iterator[slice]:
    each = max(PIECE_BYTES // segment_bytes, 1)
    return (slice(first, first + each) for first in range(0, num_segments, each))
