"""Turns a picture into the images that the model's tower takes, with the checkpoint's own image processor."""

import hashlib
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from relight.core.errors import InvalidRequestError, StartupError, brief
from relight.core.images import Image, Picture
from relight.core.model import ModelSpec
from relight.front.checkpoint.vision import find_tower

if TYPE_CHECKING:
    import PIL.Image


class PictureProcessor:
    """Wraps the checkpoint's image processor. Any number of threads may use it.

    The processor resizes and cuts a picture. Its rescaling and normalization depend on nothing but a value and its
    channel, so it applies them to a table of all values, and the pixels stay a byte each.
    """

    def __init__(self, spec: ModelSpec) -> None:
        assert spec.vision
        self._max_tokens = spec.vision.max_image_tokens
        self._config = find_tower(spec).CONFIG(spec.vision.config, spec.vision.processor)
        try:
            self._processor = find_processor(self._config.PROCESSOR).from_dict(dict(spec.vision.processor))
            self._levels = _levels(self._processor)
        except (ValueError, TypeError) as error:
            raise StartupError(
                f"cannot use the image processor of {spec.folder}: {brief(error)}; --language-model-only does without"
            ) from None

    def process(self, picture: "PIL.Image.Image") -> Picture:
        """Process an upright RGB picture that is within the limits on pixels, or refuse it."""
        size = f"{picture.width} x {picture.height} pixels"
        try:
            outputs = self._processor([picture], do_rescale=False, do_normalize=False, **self._config.CALL)
        except ValueError as error:
            raise InvalidRequestError(
                f"the model's image processor refuses an image of {size}: {brief(error)}"
            ) from None
        tiles = self._config.split(outputs)
        if (num_tokens := max(tile.rows * tile.columns for tile in tiles)) > self._max_tokens:
            raise InvalidRequestError(f"an image of {size} takes {num_tokens} tokens; the most is {self._max_tokens}")
        contents = [np.asarray(tile.pixels).astype(np.uint8, copy=False).tobytes() for tile in tiles]
        whole = hashlib.sha256(self._levels + repr([(tile.rows, tile.columns) for tile in tiles]).encode())
        for content in contents:
            whole.update(content)
        images = [
            Image(
                hash=hashlib.sha256(whole.digest() + number.to_bytes(4)).digest(),
                rows=tile.rows,
                columns=tile.columns,
                pixels=content,
                levels=self._levels,
            )
            for number, (tile, content) in enumerate(zip(tiles, contents, strict=True))
        ]
        return Picture(tuple(images), self._config.text(tiles, outputs))


def find_processor(name: str) -> Any:
    """Import a `VisionConfig.PROCESSOR` from its own module, since some releases hide it without torchvision."""
    package, _, kind = name.partition(".")
    return getattr(import_module(f"transformers.models.{package}.image_processing_pil_{package}"), kind)


def _levels(processor: Any) -> bytes:
    """Return the float32 value that the processor gives each byte in each channel, as `Image.levels` holds them."""
    values = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
    if processor.do_rescale:
        values = processor.rescale(values, processor.rescale_factor)
    if processor.do_normalize:
        values = processor.normalize(values, processor.image_mean, processor.image_std)
    return values.astype(np.float32).tobytes()
