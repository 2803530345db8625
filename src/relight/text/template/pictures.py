"""Carries a conversation's pictures through the fitting of its messages, and finds their places in the prompt.

Fitting joins and reorders strings. So in a message with pictures, a mark stands for each of them until the template is
called. Marks are random, so no text can forge one, and none reaches a prompt.
"""

import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from relight.core.errors import InvalidRequestError
from relight.text.parts import PicturePart, text_part
from relight.text.template.traits import IMAGE_PART, Message, TemplateTraits


class Rendered(NamedTuple):
    """A prompt that is cut where its pictures go."""

    pieces: list[str]  # the text before the first picture, and that after each one
    order: list[int]  # which picture follows each piece; they are numbered as the messages had them


class PictureMarks:
    """Puts marks in place of one conversation's pictures, and finds them again in its prompt."""

    def __init__(self) -> None:
        self.sources: list[object] = []
        self._border = uuid.uuid4().hex  # on both sides of a picture's number
        self._spelled = uuid.uuid4().hex  # for the placeholder, where somebody's text spells it
        self._order: list[int] = []

    def join(self, parts: list[str | PicturePart]) -> str:
        """Return a message's parts as one string, with a newline between two texts and a mark for each picture."""
        marked = []
        for part, before in zip(parts, [None, *parts], strict=False):
            if isinstance(part, PicturePart):
                marked.append(f"{self._border}{len(self.sources)}{self._border}")
                self.sources.append(part.source)
            else:
                marked += ["\n", part] if isinstance(before, str) else [part]
        return "".join(marked)

    def hide_placeholder(self, value: Any, placeholder: str) -> Any:
        """Return what a template will be given, with no string that spells the placeholder. `cut` puts that back."""
        if isinstance(value, str):
            return value.replace(placeholder, self._spelled)
        if isinstance(value, Mapping):
            return dict(self.hide_placeholder(item, placeholder) for item in value.items())
        if isinstance(value, list | tuple):
            return [self.hide_placeholder(item, placeholder) for item in value]
        return value

    def place(self, messages: list[Message], traits: TemplateTraits, wording: str) -> list[Message]:
        """Turn the marks of fitted messages into what the template takes for a picture.

        That is a part, if the template shows one in a message of this role. Otherwise it is the `wording` of a user's
        picture, as text, so a picture always stays where it was.
        """
        takes_parts = wording == traits.picture_wording
        placed, self._order = [], []
        for message in messages:
            sections = message["content"].split(self._border)
            self._order += map(int, sections[1::2])
            if len(sections) > 1 and takes_parts and traits.shows_pictures_of(message["role"]):
                parts = [IMAGE_PART if index % 2 else text_part(each) for index, each in enumerate(sections) if each]
                message = message | {"content": parts}
            elif len(sections) > 1:
                message = message | {"content": wording.join(sections[::2])}
            placed.append(message)
        return placed

    def cut(self, prompt: str, placeholder: str) -> Rendered:
        """Cut what the template has made of the messages that were placed last."""
        pieces = [piece.replace(self._spelled, placeholder) for piece in prompt.split(placeholder)]
        if len(pieces) - 1 != len(self.sources) or len(self._order) != len(self.sources):
            message = f"the chat template writes {len(pieces) - 1} images, and the messages have {len(self.sources)}"
            raise InvalidRequestError(message, "messages")
        return Rendered(pieces, self._order)
