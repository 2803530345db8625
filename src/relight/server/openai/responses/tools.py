"""Declares the tools of a Responses request. Each one that the client runs is shown to the model as functions."""

from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, Field

from relight.server.body import Items, JsonObject
from relight.server.by_type import ByType
from relight.server.encoding import Json
from relight.server.field_rules import Refused, Rules
from relight.server.history import json_text
from relight.server.openai.custom_tools import custom_function
from relight.server.openai.responses.builtin_tools import BuiltinType, builtin_function
from relight.server.shared_rules import ALLOWED_CALLERS, NO_SCREEN_TOOLS, NO_VIDEO
from relight.server.toolbox import Declared, pass_over_hosted_tool

MAX_NAMESPACE_CHARS = 256  # Each of its functions repeats the name.
TOOL_RULES: Rules = {
    "allowed_callers": ALLOWED_CALLERS,
    "async": Refused("the model waits for the result of each call", (False,)),
}
REFUSED_TOOLS = dict.fromkeys(("computer", "computer_use", "computer_use_preview"), NO_SCREEN_TOOLS)
REFUSED_TOOLS["video_read"] = NO_VIDEO
HostedType = Literal[
    "web_search", "web_search_2025_08_26", "web_search_preview", "web_search_preview_2025_03_11", "file_search",
    "code_interpreter", "image_generation", "mcp", "programmatic_tool_calling", "clock",
]  # fmt: skip


def function_name(namespace: str | None, name: str) -> str:
    """Return the name by which the model knows a tool. A namespace is joined to it as in vLLM."""
    return f"{namespace}__{name}" if namespace else name


class Origin(NamedTuple):
    """The tool for which a function stands, as the client knows it."""

    type: str
    name: str
    namespace: str | None = None


class Offered(NamedTuple):
    declared: Declared
    origin: Origin


class FunctionTool(JsonObject):
    PREFIX: ClassVar = "tools."
    RULES: ClassVar = TOOL_RULES

    type: Literal["function"]
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    output_schema: Json | None = None
    defer_loading: bool | None = None

    def offered(self) -> list[Offered]:
        function = self.model_dump(exclude={"type", "defer_loading"}, exclude_none=True)
        return [Offered(Declared(function, bool(self.defer_loading)), Origin(self.type, self.name))]


class CustomFormat(JsonObject):
    PREFIX: ClassVar = "tools.format."

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(JsonObject):
    PREFIX: ClassVar = "tools."
    RULES: ClassVar = TOOL_RULES

    type: Literal["custom"]
    name: str = Field(min_length=1)
    description: str | None = None
    format: CustomFormat = CustomFormat(type="text")
    defer_loading: bool | None = None

    def offered(self) -> list[Offered]:
        function = custom_function(self.name, self.description, self.format.syntax, self.format.definition)
        return [Offered(Declared(function, bool(self.defer_loading)), Origin(self.type, self.name))]


class Namespace(JsonObject):
    PREFIX: ClassVar = "tools."

    type: Literal["namespace"]
    name: str = Field(max_length=MAX_NAMESPACE_CHARS)
    description: str = ""
    tools: Items[Annotated[FunctionTool | CustomTool, ByType({})]]

    def offered(self) -> list[Offered]:
        members: list[Offered] = []
        for tool in self.tools:
            [((function, is_deferred), origin)] = tool.offered()
            function["name"] = function_name(self.name, tool.name)
            if self.description and not members:  # It is said once, since it may be long.
                about = f"About all tools whose names start with {function_name(self.name, '')}: {self.description}"
                function["description"] = f"{tool.description}\n\n{about}" if tool.description else about
            members.append(Offered(Declared(function, is_deferred), origin._replace(namespace=self.name)))
        return members


class ToolSearch(JsonObject):
    PREFIX: ClassVar = "tools."

    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: Json | None = None

    def offered(self) -> list[Offered]:
        if self.execution == "server":
            pass_over_hosted_tool(self.type)
            return []
        function = {"name": self.type} | self.model_dump(include={"description", "parameters"}, exclude_none=True)
        return [Offered(Declared(function), Origin(self.type, self.type))]


class BuiltinTool(JsonObject):
    PREFIX: ClassVar = "tools."
    RULES: ClassVar = {"allowed_callers": ALLOWED_CALLERS}

    type: BuiltinType
    environment: Json | None = None

    def offered(self) -> list[Offered]:
        environment, function = self.environment or {}, builtin_function(self.type)
        if environment.get("type", "local") != "local":  # A container would be the server's.
            pass_over_hosted_tool(self.type)
            return []
        if skills := environment.get("skills"):
            function["description"] += f" These skills are folders with instructions to read: {json_text(skills)}"
        return [Offered(Declared(function), Origin(self.type, self.type))]


class HostedTool(BaseModel):
    """A tool that the provider would run. Agents declare these by default, so they are passed over, whole."""

    type: HostedType

    def offered(self) -> list[Offered]:
        pass_over_hosted_tool(self.type)
        return []


Tool = Annotated[FunctionTool | CustomTool | Namespace | ToolSearch | BuiltinTool | HostedTool, ByType(REFUSED_TOOLS)]
