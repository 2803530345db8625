"""Declares the content blocks of an Anthropic message. Those that the model reads as text have `as_text`.

An agent's history only grows, so one refused block would end its conversation. A block is refused only if it holds
something that the model cannot read, and whose loss would change the answer.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from relight.server.anthropic.tools import Tool
from relight.server.body import Items, JsonObject
from relight.server.by_type import ByType
from relight.server.encoding import Json
from relight.server.field_rules import Noticed, harmless
from relight.server.history import json_text, tool_call, tool_result, without_fields
from relight.server.shared_rules import TEXT_ONLY
from relight.server.toolbox import Toolbox

REFUSED_BLOCKS = {"image": TEXT_ONLY}
REFUSED_SOURCES = dict.fromkeys(("base64", "url", "file"), "a document is read only as text that the request holds")
NO_CITATIONS = Noticed("replies have no citations", ({"enabled": False}, {}))
TOOLSET = Noticed("a past call is shown under its tool's name alone")
STATUS_LABELS = {"completed": "", "failed": "Error: ", "running": "Still running: "}


def text_of(content: str | list[Any], toolbox: Toolbox) -> str:
    """Return content as one string, with a newline between the texts of its blocks."""
    return content if isinstance(content, str) else "\n".join(block.as_text(toolbox) for block in content)


class BaseBlock(JsonObject):
    PREFIX: ClassVar = "messages.content."
    RULES: ClassVar = harmless("cache_control")


class Text(BaseBlock):
    RULES: ClassVar = BaseBlock.RULES | harmless("citations", "parsed_output")

    type: Literal["text"]
    text: str = ""

    def as_text(self, toolbox: Toolbox) -> str:
        return self.text


class TextSource(JsonObject):
    PREFIX: ClassVar = "messages.content.source."
    RULES: ClassVar = harmless("media_type")

    type: Literal["text"]
    data: str


class ContentSource(JsonObject):
    PREFIX: ClassVar = "messages.content.source."

    type: Literal["content"]
    content: str | Items[Annotated[Text, ByType(REFUSED_BLOCKS)]]


class Document(BaseBlock):
    RULES: ClassVar = BaseBlock.RULES | {"citations": NO_CITATIONS}

    type: Literal["document"]
    source: Annotated[TextSource | ContentSource, ByType(REFUSED_SOURCES)]
    title: str = ""
    context: str = ""

    def as_text(self, toolbox: Toolbox) -> str:
        text = self.source.data if isinstance(self.source, TextSource) else text_of(self.source.content, toolbox)
        return _with_headings({"Document": self.title, "Context": self.context}, text)


class SearchResult(BaseBlock):
    RULES: ClassVar = Document.RULES

    type: Literal["search_result"]
    source: str = ""
    title: str = ""
    content: Items[Text] = []  # noqa: RUF012

    def as_text(self, toolbox: Toolbox) -> str:
        return _with_headings({"Search result": self.title, "Source": self.source}, text_of(self.content, toolbox))


def _with_headings(headings: dict[str, str], text: str) -> str:
    return "".join(f"{label}: {value}\n" for label, value in headings.items() if value) + text


class ToolReference(BaseBlock):
    """A tool that a search has found. A deferred one is described to the model here."""

    type: Literal["tool_reference"]
    tool_name: str

    def as_text(self, toolbox: Toolbox) -> str:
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

    def as_text(self, toolbox: Toolbox) -> str:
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

    def as_text(self, toolbox: Toolbox) -> str:
        summary = self.content and f"Summary of the conversation so far:\n{self.content}"
        return "\n".join(filter(None, [summary, text_of(self.tool_changes, toolbox)]))


class Record(BaseModel):
    """A block about a tool that this server does not have. The model is shown all of its fields, as JSON."""

    model_config = ConfigDict(extra="allow")

    type: Literal["browser_state", "container_upload", "mcp_tool_listing"]

    def as_text(self, toolbox: Toolbox) -> str:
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


ResultBlock = Annotated[Text | Document | SearchResult | ToolReference | Record, ByType(REFUSED_BLOCKS)]


class ToolResult(BaseBlock):
    RULES: ClassVar = BaseBlock.RULES | {"toolset_name": TOOLSET}

    type: Literal["tool_result", "mcp_tool_result"]
    tool_use_id: str = ""
    content: str | Items[ResultBlock] = ""
    is_error: bool = False
    status: Literal["running", "completed", "failed"] = "completed"

    def as_tool_message(self, toolbox: Toolbox) -> Json:
        label = STATUS_LABELS["failed" if self.is_error else self.status]
        return tool_result(self.tool_use_id, label + text_of(self.content, toolbox))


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
    Text | Document | SearchResult | ToolReference | ToolChange | Compaction | Record | Unshown | Thinking | ToolUse
    | ToolResult | HostedResult,
    ByType(REFUSED_BLOCKS),
]  # fmt: skip
