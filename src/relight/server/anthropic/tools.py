"""Declares the tools of an Anthropic request. Each one that the client runs is shown to the model as a function."""

from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, Field

from relight.server.anthropic.builtin_tools import BuiltinType, builtin_function
from relight.server.body import Items, JsonObject
from relight.server.by_type import ByType
from relight.server.encoding import Json
from relight.server.field_rules import harmless
from relight.server.shared_rules import ALLOWED_CALLERS, NO_SCREEN_TOOLS
from relight.server.toolbox import Declared, pass_over_hosted_tool

SCREEN_TOOLS = "computer_20241022", "computer_20250124", "computer_20251124"
SCREEN_TOOLSETS = "computer_toolset_20260801", "browser_toolset_20260801"
HostedType = Literal[
    "web_search_20250305", "web_search_20260209", "web_search_20260318",
    "web_fetch_20250910", "web_fetch_20260209", "web_fetch_20260309", "web_fetch_20260318",
    "code_execution_20250522", "code_execution_20250825", "code_execution_20260120", "code_execution_20260521",
    "tool_search_tool_bm25", "tool_search_tool_bm25_20251119", "tool_search_tool_regex",
    "tool_search_tool_regex_20251119", "advisor_20260301", "mcp_toolset", "wait_20261101",
]  # fmt: skip


class ClientTool(JsonObject):
    PREFIX: ClassVar = "tools."
    RULES: ClassVar = {**harmless("cache_control", "eager_input_streaming"), "allowed_callers": ALLOWED_CALLERS}

    name: str = Field(min_length=1)
    strict: bool | None = None
    input_examples: Items[Json] | None = None
    defer_loading: bool = False

    def _declare(self, function: Json) -> list[Declared]:
        options = self.model_dump(include={"strict", "input_examples"}, exclude_none=True)
        return [Declared(function | options, self.defer_loading)]


class CustomTool(ClientTool):
    type: Literal["custom"] = "custom"
    description: str | None = None
    input_schema: Json

    def declared(self) -> list[Declared]:
        function = self.model_dump(include={"name", "description"}, exclude_none=True)
        return self._declare(function | {"parameters": self.input_schema})


class BuiltinTool(ClientTool):
    RULES: ClassVar = ClientTool.RULES | harmless("max_characters")  # The client applies it to its own results.

    type: BuiltinType

    def declared(self) -> list[Declared]:
        return self._declare(builtin_function(self.type, self.name))


class HostedTool(BaseModel):
    """A tool that the provider would run. It is passed over, whole."""

    type: HostedType
    name: str = ""

    def declared(self) -> list[Declared]:
        pass_over_hosted_tool(self.type)
        return []


Tool = Annotated[
    CustomTool | BuiltinTool | HostedTool,
    ByType(dict.fromkeys(SCREEN_TOOLS + SCREEN_TOOLSETS, NO_SCREEN_TOOLS), lambda _: "custom"),
]
