"""A sequence whose prompt has images. Its chunks name them, and some models need each image in one chunk."""

import bisect
import itertools

from relight.core.images import VisionSpec
from relight.core.record import Record
from relight.core.rope import Rope
from relight.engine.scheduler.sequence import Sequence
from relight.engine.step import Chunk, ChunkImages, Step


class ImageSequence(Sequence):
    """Where an image's tokens see each other in both directions, their KV depends on the later ones.

    So no chunk ends within such an image. One may start there, since the keys cover all of the image by its hash.
    """

    __slots__ = ("_after_all", "_ends", "_needs_whole_images", "_rope_shifts", "_starts")

    def __init__(self, record: Record, block_size: int, rope: Rope | None, vision: VisionSpec) -> None:
        super().__init__(record, block_size, rope)
        spans = record.images
        self._starts, self._ends = [span.start for span in spans], [span.end for span in spans]
        self._needs_whole_images = bool(vision.bidirectional_layers)
        shifts = (span.image.rope_shift if vision.mrope_axes else 0 for span in spans)
        self._rope_shifts = list(itertools.accumulate(shifts, initial=0))  # after so many images
        self._after_all = ChunkImages((), self._rope_shifts[-1], record.salt)

    @property
    def first_cut(self) -> int:
        index = self._find_uncuttable(self.num_scheduled + 1)
        return self.num_scheduled + 1 if index is None else self._ends[index]

    def last_cut(self, end: int) -> int:
        index = self._find_uncuttable(end)
        return end if index is None else max(self._starts[index], self.num_scheduled)

    def closes_step(self, step: Step, max_tokens: int) -> bool:
        """Close a step whose distinct images have more tokens than its budget, unless they are one image.

        A sequence that resumes within an image takes little budget, but all of the image may have to be encoded. Many
        of those in one step would stall all streams, and could outlast the step's timeout.
        """
        spans = (span for chunk in step.chunks if chunk.images for span in chunk.images.spans)
        sizes = {span.image.hash: span.image.num_tokens for span in spans}
        return len(sizes) > 1 and sum(sizes.values()) > max_tokens

    def make_chunk(self, start: int, end: int, samples: bool) -> Chunk:
        chunk = super().make_chunk(start, end, samples)
        if start >= self._ends[-1]:
            chunk.images = self._after_all
        else:
            first, last = bisect.bisect_right(self._ends, start), bisect.bisect_left(self._starts, end)
            chunk.images = ChunkImages(self._spans[first:last], self._rope_shifts[last], self._salt)
        return chunk

    def _find_uncuttable(self, end: int) -> int | None:
        """Return the index of the image that forbids a chunk to end at position `end`, if one does."""
        index = bisect.bisect_left(self._starts, end) - 1
        return index if self._needs_whole_images and index >= 0 and end < self._ends[index] else None
