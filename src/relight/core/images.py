"""Images as plain data: what a processor makes of a picture, and where that lies in a prompt.

A *picture* is what a user sends. The checkpoint's processor turns it into one *image*, or into several if it cuts the
picture into tiles. The model's *tower* encodes each image alone, into one embedding for each token of its span.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from relight.core.errors import InvalidRequestError


class Image(msgspec.Struct, frozen=True, kw_only=True):
    """One input of the tower. Its values are a byte each, and the engine looks them up in `levels`."""

    hash: bytes  # of the whole picture as it was processed, and of this image's place in it
    rows: int  # of the grid of its tokens
    columns: int
    pixels: bytes  # uint8, in the order that the family's tower takes; a warm-up's made-up image has none
    levels: bytes  # float32, [3, 256]: each channel's values after the processor's rescaling and normalization

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns

    @property
    def rope_shift(self) -> int:
        """What it adds to the positions of later tokens with M-RoPE, where it takes as many as its longer side."""
        return max(self.rows, self.columns) - self.num_tokens

    def __repr__(self) -> str:
        return f"Image({self.hash.hex()}, {self.rows} x {self.columns} tokens)"


class Picture(NamedTuple):
    """A picture as a prompt has it."""

    images: tuple[Image, ...]
    pieces: list[str | int]  # text and token ids

    def text(self, spell: Callable[[int], str]) -> str:
        """Return what replaces the picture's placeholder in the text of a prompt. `spell` gives a token's text."""
        spelled = {piece: piece if isinstance(piece, str) else spell(piece) for piece in set(self.pieces)}
        return "".join(spelled[piece] for piece in self.pieces)


class ImageSpan(msgspec.Struct, frozen=True):
    """The consecutive tokens of a prompt that take an image's embeddings in place of their own."""

    start: int
    image: Image

    @property
    def end(self) -> int:
        return self.start + self.image.num_tokens


class VisionSpec(msgspec.Struct, frozen=True, kw_only=True):
    """How a model sees. A model that is served without its tower has none."""

    image_token: int  # the id of every token in a span
    placeholder: int  # the id that the chat template writes once for each picture
    max_image_tokens: int  # of one image. The memory is planned for it, so the front refuses a larger one.
    config: dict[str, Any]  # the checkpoint's whole configuration, which describes the tower and the projector
    processor: dict[str, Any]  # the image processor's settings, with `mm_processor_kwargs` applied
    num_deep_layers: int = 0  # the first layers, after each of which more of an image's features are added
    mrope_axes: tuple[int, ...] = ()  # with M-RoPE, what turns each frequency: 0 for time, 1 for rows, 2 for columns
    bidirectional_layers: tuple[int, ...] = ()  # the layers in which an image's tokens see each other both ways

    @property
    def min_chunk(self) -> int:
        """The most tokens that may have to be computed in one step, whatever its budget."""
        return self.max_image_tokens if self.bidirectional_layers else 1


def find_spans(prompt: Sequence[int], images: Iterable[Image], image_token: int) -> tuple[ImageSpan, ...]:
    """Give the prompt's image tokens to `images`, in order. Refuse a prompt whose tokens are not exactly theirs."""
    positions = (position for position, token in enumerate(prompt) if token == image_token)
    spans = []
    for image in images:
        own = list(itertools.islice(positions, image.num_tokens))
        if len(own) < image.num_tokens or own[-1] - own[0] >= len(own):
            raise InvalidRequestError(
                f"the prompt lacks a run of {image.num_tokens} image tokens for one of its images"
            )
        spans.append(ImageSpan(own[0], image))
    if next(positions, None) is not None:
        raise InvalidRequestError("the prompt has more image tokens than its images fill")
    return tuple(spans)
