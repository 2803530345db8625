"""Reads a message's content, which is a string or a list of parts, each a text or a picture."""

import reprlib
from collections.abc import Mapping
from typing import NamedTuple

from relight.core import checks
from relight.core.errors import InvalidRequestError

# For each type of part that holds a picture: the key that has it.
PICTURE_KEYS = {"image_url": "image_url", "input_image": "image_url", "image_pil": "image_pil"}
REFUSED_PARTS = {
    **dict.fromkeys(("video", "video_url", "video_embeds"), "video is not supported"),
    **dict.fromkeys(("audio", "audio_url", "input_audio", "audio_embeds"), "audio is not supported"),
    "image_embeds": "an image is given as a picture, and not as embeddings",
}


class PicturePart(NamedTuple):
    source: object  # a URL, or whatever else the caller gave for the picture


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def read_parts(name: str, content: object) -> list[str | PicturePart]:
    if isinstance(content, str):
        return [content]
    return [_read_part(name, part) for part in checks.items(name, content)]


def picture_key(part: object) -> str | None:
    """Return the key that has a part's picture, or None if the part is of another type."""
    return PICTURE_KEYS.get(_type_of(part) or "")


def picture_sources(messages: object) -> list[object]:
    return [_source(part) for part in _picture_parts(messages)]


def asks_for_detail(messages: object) -> bool:
    """Say whether any picture has a `detail` other than the default, in its part or beside its URL."""
    holders = (each for part in _picture_parts(messages) for each in (part, part.get("image_url")))
    return any(isinstance(each, Mapping) and each.get("detail") not in (None, "auto") for each in holders)


def without_pictures(messages: object) -> object:
    """Return checked messages with the word "image" in place of each part that is one."""
    if not picture_sources(messages):
        return messages
    emptied = []
    for message in checks.items("messages", messages):
        if isinstance(message, Mapping) and (parts := _sequence(message.get("content"))):
            message = {**message, "content": ["image" if picture_key(part) else part for part in parts]}
        emptied.append(message)
    return emptied


def _picture_parts(messages: object) -> list[Mapping[str, object]]:
    """List the pictures' parts in messages that have not been checked. Whatever is malformed is passed over."""
    contents = (message.get("content") for message in _sequence(messages) if isinstance(message, Mapping))
    parts = (part for content in contents for part in _sequence(content) if isinstance(part, Mapping))
    return [part for part in parts if picture_key(part)]


def _sequence(value: object) -> list[object] | tuple[object, ...]:
    return value if isinstance(value, list | tuple) else ()


def _type_of(part: object) -> str | None:
    kind = part.get("type") if isinstance(part, Mapping) else None
    return kind if isinstance(kind, str) else None


def _source(part: Mapping[str, object]) -> object:
    source = part.get(PICTURE_KEYS[str(part["type"])])
    return source.get("url") if isinstance(source, Mapping) else source


def _read_part(name: str, part: object) -> str | PicturePart:
    kind = _type_of(part)
    if kind in REFUSED_PARTS:
        raise InvalidRequestError(f"{name} has a part of type {kind}, and {REFUSED_PARTS[kind]}", name)
    if not isinstance(part, Mapping) or kind not in ("text", *PICTURE_KEYS):
        checks.refuse(name, 'a string, or parts of type "text" or "image_url"', part)
    if kind == "text":
        return checks.text(name, part.get("text"))
    if (source := _source(part)) is None:
        raise InvalidRequestError(f"{name} has a part with no image: {reprlib.repr(part)}", name)
    return PicturePart(source)
