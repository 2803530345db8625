"""Declares the content blocks of an Anthropic message. Those that the model reads in place have `as_content`.

An agent's history only grows, so one refused block would end its conversation. A block is refused only if it holds
something that the model cannot read, and whose loss would change the answer.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from relight.server.anthropic.tools import Tool
from relight.server.body import Items, JsonObject
from relight.server.by_type import ByType
from relight.server.encoding import Json
from relight.server.field_rules import Noticed, Refused, harmless
from relight.server.history import (
    Content,
    image_content,
    joined,
    json_text,
    prefixed,
    tool_call,
    tool_result,
    without_fields,
)
from relight.server.toolbox import Toolbox

REFUSED_SOURCES = dict.fromkeys(("base64", "url", "file"), "a document is read only as text that the request holds")
NO_CITATIONS = Noticed("replies have no citations", ({"enabled": False}, {}))
TOOLSET = Noticed("a past call is shown under its tool's name alone")
STATUS_LABELS = {"completed": "", "failed": "Error: ", "running": "Still running: "}


def content_of(content: str | list[Any], toolbox: Toolbox) -> Content:
    return content if isinstance(content, str) else joined(block.as_content(toolbox) for block in content)


class BaseBlock(JsonObject):
    PREFIX: ClassVar = "messages.content."
    RULES: ClassVar = harmless("cache_control")


class Text(BaseBlock):
    RULES: ClassVar = BaseBlock.RULES | harmless("citations", "parsed_output")

    type: Literal["text"]
    text: str = ""

    def as_content(self, toolbox: Toolbox) -> Content:
        return self.text


class Base64Source(JsonObject):
    PREFIX: ClassVar = "messages.content.source."
    RULES: ClassVar = harmless("media_type")  # An image's own bytes say what format it has.

    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class UrlSource(JsonObject):
    PREFIX: ClassVar = "messages.content.source."

    type: Literal["url"]
    url: str


class Image(BaseBlock):
    RULES: ClassVar = BaseBlock.RULES | {
        "transformations": {"oversized_image": Refused("the model's processor resizes every image", ("downsize",))}
    }

    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, ByType({"file": "an image is given in base64, or by its URL"})]

    def as_content(self, toolbox: Toolbox) -> Content:
        return image_content(self.source.url)


class TextSource(JsonObject):
    PREFIX: ClassVar = "messages.content.source."
    RULES: ClassVar = harmless("media_type")

    type: Literal["text"]
    data: str


class ContentSource(JsonObject):
    PREFIX: ClassVar = "messages.content.source."

    type: Literal["content"]
    content: str | Items[Annotated[Text | Image, ByType()]]


class Document(BaseBlock):
    RULES: ClassVar = BaseBlock.RULES | {"citations": NO_CITATIONS}

    type: Literal["document"]
    source: Annotated[TextSource | ContentSource, ByType(REFUSED_SOURCES)]
    title: str = ""
    context: str = ""

    def as_content(self, toolbox: Toolbox) -> Content:
        content = self.source.data if isinstance(self.source, TextSource) else self.source.content
        return _with_headings({"Document": self.title, "Context": self.context}, content_of(content, toolbox))


class SearchResult(BaseBlock):
    RULES: ClassVar = Document.RULES

    type: Literal["search_result"]
    source: str = ""
    title: str = ""
    content: Items[Text] = []  # noqa: RUF012

    def as_content(self, toolbox: Toolbox) -> Content:
        return _with_headings({"Search result": self.title, "Source": self.source}, content_of(self.content, toolbox))


def _with_headings(headings: dict[str, str], content: Content) -> Content:
    return prefixed("".join(f"{label}: {value}\n" for label, value in headings.items() if value), content)


class ToolReference(BaseBlock):
    """A tool that a search has found. A deferred one is described to the model here."""

    type: Literal["tool_reference"]
    tool_name: str

    def as_content(self, toolbox: Toolbox) -> Content:
        return toolbox.add_by_name([self.tool_name])


class ChangedTool(JsonObject):
    PREFIX: ClassVar = "messages.content.tool."
    RULES: ClassVar = harmless("server_name")

    type: Literal["tool_reference", "tool_definition", "mcp_tool_reference", "mcp_toolset_reference"]
    name: str = ""
    definition: Tool | None = None


class ToolChange(BaseBlock):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool

    def as_content(self, toolbox: Toolbox) -> Content:
        if self.tool.type.startswith("mcp_"):  # Those tools are hosted, so the model never had them.
            return ""
        if self.type == "tool_removal":
            return toolbox.remove([self.tool.name])
        if self.tool.definition:
            return toolbox.add([declared.function for declared in self.tool.definition.declared()])
        return toolbox.add_by_name([self.tool.name])


class Compaction(BaseBlock):
    RULES: ClassVar = BaseBlock.RULES | harmless("encrypted_content", "signature")

    type: Literal["compaction"]
    content: str = ""
    tool_changes: Items[ToolChange] = []  # noqa: RUF012

    def as_content(self, toolbox: Toolbox) -> Content:
        summary = self.content and f"Summary of the conversation so far:\n{self.content}"
        return joined(filter(None, [summary, content_of(self.tool_changes, toolbox)]))


class OpaqueBlock(BaseModel):
    """A block about a tool that this server does not have. The model is shown all of its fields, as JSON."""

    model_config = ConfigDict(extra="allow")

    type: Literal["browser_state", "container_upload", "mcp_tool_listing"]

    def as_content(self, toolbox: Toolbox) -> Content:
        return f"{self.type}: {json_text(without_fields(self.model_extra or {}, 'cache_control'))}"


class Unshown(BaseModel):
    """A block that Anthropic's own models are not shown as text either."""

    type: Literal["redacted_thinking", "fallback"]


class Thinking(BaseBlock):
    RULES: ClassVar = BaseBlock.RULES | harmless("signature")

    type: Literal["thinking"]
    thinking: str = ""


class ToolUse(BaseBlock):
    RULES: ClassVar = {**BaseBlock.RULES, **harmless("caller"), "toolset_name": TOOLSET}

    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str = ""
    name: str = ""
    server_name: str = ""
    input: Json = Field(default_factory=dict)  # A plain default would be deep-copied for every block.

    def as_tool_call(self) -> Json:
        return tool_call(self.id, f"{self.server_name}__{self.name}" if self.server_name else self.name, self.input)


ResultBlock = Annotated[Text | Image | Document | SearchResult | ToolReference | OpaqueBlock, ByType()]


class ToolResult(BaseBlock):
    RULES: ClassVar = BaseBlock.RULES | {"toolset_name": TOOLSET}

    type: Literal["tool_result", "mcp_tool_result"]
    tool_use_id: str = ""
    content: str | Items[ResultBlock] = ""
    is_error: bool = False
    status: Literal["running", "completed", "failed"] = "completed"

    def as_tool_message(self, toolbox: Toolbox) -> Json:
        label = STATUS_LABELS["failed" if self.is_error else self.status]
        return tool_result(self.tool_use_id, prefixed(label, content_of(self.content, toolbox)))


class HostedResult(BaseBlock):
    """The result of a tool that a provider ran. The model is shown its content as JSON."""

    RULES: ClassVar = BaseBlock.RULES | harmless("caller")

    type: Literal[
        "web_search_tool_result", "web_fetch_tool_result", "code_execution_tool_result", "advisor_tool_result",
        "bash_code_execution_tool_result", "text_editor_code_execution_tool_result", "tool_search_tool_result",
    ]  # fmt: skip
    tool_use_id: str = ""
    content: Any = None

    def as_tool_message(self, toolbox: Toolbox) -> Json:
        return tool_result(self.tool_use_id, json_text(_readable(self.content)))


def _readable(value: object) -> object:
    """Return JSON in which a short note stands for each encrypted or binary value."""
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64":
        return "(binary data that cannot be shown)"
    fields = without_fields(value, "cache_control")
    return {name: "(encrypted)" if name.startswith("encrypted_") else _readable(each) for name, each in fields.items()}


Block = Annotated[
    Text | Image | Document | SearchResult | ToolReference | ToolChange | Compaction | OpaqueBlock | Unshown | Thinking
    | ToolUse | ToolResult | HostedResult,
    ByType(),
]  # fmt: skip
