"""Declares the content parts of a Responses item. Each is shown to the model as an image, or as its `text`."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import PrivateAttr, model_validator

from relight.server.body import Items, JsonObject
from relight.server.by_type import ByType
from relight.server.field_rules import Refused, harmless, refuse_field
from relight.server.history import Content, image_content, joined
from relight.server.openai.text_files import ONLY_TEXT_FILES, file_text
from relight.server.shared_rules import ENCRYPTED, IMAGE_DETAIL, NO_AUDIO, NO_VIDEO

REFUSED_PARTS = {"input_audio": NO_AUDIO, "encrypted_content": ENCRYPTED}
REFUSED_PARTS |= dict.fromkeys(("input_video", "input_video_reference"), NO_VIDEO)


class TextPart(JsonObject):
    PREFIX: ClassVar = "input.content."
    RULES: ClassVar = harmless("annotations", "logprobs", "parsed", "prompt_cache_breakpoint")

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class RefusalPart(JsonObject):
    PREFIX: ClassVar = "input.content."

    type: Literal["refusal"]
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


class FilePart(JsonObject):
    PREFIX: ClassVar = "input.content."
    RULES: ClassVar = {
        **harmless("detail", "prompt_cache_breakpoint"),
        **dict.fromkeys(("file_id", "file_url"), Refused("a file is read only from its file_data")),
    }

    type: Literal["input_file"]
    filename: str | None = None
    file_data: str | None = None
    _text: str = PrivateAttr("")

    @model_validator(mode="after")
    def _read(self) -> Self:
        text = file_text(self.filename, self.file_data)
        if text is None:
            refuse_field(("file_data",), ONLY_TEXT_FILES)
        self._text = text
        return self

    @property
    def text(self) -> str:
        return self._text


class ImagePart(JsonObject):
    PREFIX: ClassVar = "input.content."
    RULES: ClassVar = {
        **harmless("prompt_cache_breakpoint", "uuid"),
        "detail": IMAGE_DETAIL,
        "file_id": Refused("an image is read only from its image_url"),
    }

    type: Literal["input_image", "computer_screenshot"]
    image_url: str | None = None

    @model_validator(mode="after")
    def _check_url(self) -> Self:
        if self.image_url is None:
            refuse_field(("image_url",), "Field required, because an image is read only from its image_url")
        return self


TextParts = Items[Annotated[TextPart | RefusalPart | FilePart, ByType(REFUSED_PARTS)]]
Parts = Items[Annotated[TextPart | RefusalPart | FilePart | ImagePart, ByType(REFUSED_PARTS)]]


def text_of(content: str | TextParts) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def content_of(content: str | Parts) -> Content:
    if isinstance(content, str):
        return content
    return joined(image_content(part.image_url or "") if isinstance(part, ImagePart) else part.text for part in content)
