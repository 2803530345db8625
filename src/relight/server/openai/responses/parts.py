"""Declares the content parts of a Responses item. Each has a `text`, which is what the model is shown."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import PrivateAttr, model_validator

from relight.server.body import Items, JsonObject
from relight.server.by_type import ByType
from relight.server.field_rules import Refused, harmless, refuse_field
from relight.server.openai.text_files import ONLY_TEXT_FILES, file_text
from relight.server.shared_rules import ENCRYPTED, TEXT_ONLY

REFUSED_PARTS = dict.fromkeys(("input_image", "input_audio", "input_video_reference"), TEXT_ONLY)
REFUSED_PARTS["encrypted_content"] = ENCRYPTED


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
        **dict.fromkeys(("file_id", "file_url"), Refused("the server neither stores nor fetches files")),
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


Parts = Items[Annotated[TextPart | RefusalPart | FilePart, ByType(REFUSED_PARTS)]]
