"""Turns a picture, as people have it, into the upright RGB picture that a viewer would show on white."""

import contextlib
import io
import itertools
import re
import struct
import threading
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from relight.core.errors import brief
from relight.front.inputs.pictures.errors import PictureError

FORMATS = "JPEG", "PNG", "WEBP", "GIF"
MAX_SIDE = 2**16 - 1  # as in JPEG and GIF; a row takes memory of its own, however short it is
JPEG_START, MAX_SEGMENTS = b"\xff\xd8", 100
# However few bytes it has, a scan takes a pass over all pixels, and Pillow copies all EXIF data so far for a segment.
COSTLY_SEGMENTS = {
    "scans": re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]"),  # the marker, and the length for 1 to 4 components
    "segments of EXIF data": re.compile(rb"\xff\xe1..Exif\0\0", re.S),
}
SIXTEEN_BIT_GRAYS = "I;16", "I;16L", "I;16B", "I"
# By EXIF orientation. `ImageOps.exif_transpose` also rewrites all other tags, and fails on one of a wrong type.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Content = bytes | Image.Image  # a file's bytes, or a caller's own object

# Pillow reads an object's file at its first use, which is not safe in two threads. Prompts may share an object.
_reading_object = threading.Lock()


def count_pixels(content: Content, max_pixels: int) -> int:
    """Return a picture's size from its header, or refuse the picture for that. No pixel is decoded."""
    if isinstance(content, bytes) and content.startswith(JPEG_START):
        _check_segments(content)
    with _opened(content) as picture:
        width, height = picture.size
    if not 0 < min(width, height) <= max(width, height) <= MAX_SIDE:
        raise PictureError(f"has {width} x {height} pixels, and each side must have from 1 to {MAX_SIDE}")
    if width * height > max_pixels:
        raise PictureError(
            f"has {width} x {height} pixels, and the limit is {max_pixels} in all; --max-image-pixels raises it"
        )
    return width * height


def decode(content: Content) -> Image.Image:
    """Return a new picture. Of an animation, it is the first frame."""
    with _opened(content) as opened:
        with _reading_object if opened is content else contextlib.nullcontext():
            picture = _upright(opened)
        if picture.mode in SIXTEEN_BIT_GRAYS:
            picture = _in_eight_bits(picture)
        if not picture.has_transparency_data:
            return picture if picture.mode == "RGB" else picture.convert("RGB")
        picture, white = picture.convert("RGBA"), Image.new("RGB", picture.size, "white")
        white.paste(picture, mask=picture)
        return white


def _check_segments(jpeg: bytes) -> None:
    for name, header in COSTLY_SEGMENTS.items():
        if next(itertools.islice(header.finditer(jpeg), MAX_SEGMENTS, None), None):
            raise PictureError(f"is a JPEG file with over the limit of {MAX_SEGMENTS} {name}")


def _upright(picture: Image.Image) -> Image.Image:
    picture.load()
    try:
        turn = TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # A viewer shows a picture with unreadable EXIF data as it lies.
        turn = None
    return picture.copy() if turn is None else picture.transpose(turn)


def _in_eight_bits(picture: Image.Image) -> Image.Image:
    """Scale the grays, which `convert` would clip. One of them may be transparent."""
    values = np.asarray(picture)
    grays = (values.clip(0, 2**16 - 1) >> 8).astype(np.uint8)
    if "transparency" in picture.info:
        grays[values == picture.info["transparency"]] = 255
    return Image.fromarray(grays)


@contextlib.contextmanager
def _opened(content: Content) -> Iterator[Image.Image]:
    """Open a picture, and word whatever Pillow raises while it is open."""
    try:
        if isinstance(content, bytes):
            with contextlib.closing(Image.open(io.BytesIO(content), formats=FORMATS)) as picture:
                yield picture
        else:
            yield content
    except UnidentifiedImageError:
        raise PictureError("is not a JPEG, PNG, WebP or GIF file, or its start is damaged") from None
    except Image.DecompressionBombError as error:
        raise PictureError(f"has too many pixels: {brief(error)}") from None
    except MemoryError:
        raise PictureError("takes more memory to decode than is free") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise PictureError(f"is truncated or damaged: {brief(error)}") from None
