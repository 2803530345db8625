"""M-RoPE's positions: an image takes fewer of them than it has tokens, so the text after it lags by a constant."""

import numpy as np

from relight.engine.step import Chunk


def rope_shifts(chunks: list[Chunk]) -> np.ndarray | None:
    """Return what M-RoPE adds to the position of each of the chunks' tokens, or None if they have no images.

    All tokens of an image get the position of its first.
    """
    if not any(chunk.images for chunk in chunks):
        return None
    counts = [chunk.end - chunk.start for chunk in chunks]
    shifts = np.repeat([chunk.images.rope_shift if chunk.images else 0 for chunk in chunks], counts)
    first = 0
    for chunk, count in zip(chunks, counts, strict=True):
        if chunk.images and chunk.images.spans:
            own, shift = shifts[first : first + count], chunk.images.rope_shift
            # A draft head's passes are made from a chunk, and lie after its images.
            for span in reversed([span for span in chunk.images.spans if span.end > chunk.start]):
                shift -= span.image.rope_shift
                within_image = np.arange(chunk.start, min(span.end, chunk.end)) - span.start
                own[: len(within_image)] = shift - within_image.clip(min=0)
        first += count
    return shifts
