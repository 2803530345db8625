"""Declares `tool_choice`, and the references to tools that it and a `configuration_update` hold."""

from typing import Annotated, ClassVar, Literal, get_args

from pydantic import BaseModel

from relight.server.body import Items, JsonObject
from relight.server.by_type import ByType
from relight.server.openai.responses.tools import REFUSED_TOOLS, HostedType, function_name
from relight.server.shared_rules import NO_HOSTED_TOOLS

Namespaces = dict[str, dict[str, None]]  # the names of each one's functions, as a set that keeps its order


class NamedTool(JsonObject):
    PREFIX: ClassVar = "tool_choice."

    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None

    def function_names(self, namespaces: Namespaces) -> list[str]:
        return [function_name(self.namespace, self.name)]


class TypedTool(JsonObject):
    """A tool of which a request has one at most, so that its type names it."""

    PREFIX: ClassVar = "tool_choice."

    type: Literal["shell", "local_shell", "apply_patch", "tool_search"]

    def function_names(self, namespaces: Namespaces) -> list[str]:
        return [self.type]


class NamedNamespace(JsonObject):
    PREFIX: ClassVar = "tool_choice.tools."

    type: Literal["namespace"]
    name: str

    def function_names(self, namespaces: Namespaces) -> list[str]:
        return list(namespaces.get(self.name, [self.name]))


class UnservedTool(BaseModel):
    """A tool that the model is never shown, so that allowing or removing it changes nothing."""

    type: Literal[HostedType, "computer", "computer_use_preview"]

    def function_names(self, namespaces: Namespaces) -> list[str]:
        return []


Reference = Annotated[NamedTool | TypedTool | NamedNamespace | UnservedTool, ByType({})]


class AllowedTools(JsonObject):
    PREFIX: ClassVar = "tool_choice."

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Reference]

    def function_names(self, namespaces: Namespaces) -> list[str]:
        distinct = {repr(tool): tool for tool in self.tools}  # A large namespace could be named many times.
        return [name for tool in distinct.values() for name in tool.function_names(namespaces)]


REFUSED_CHOICES = REFUSED_TOOLS | dict.fromkeys(get_args(HostedType), NO_HOSTED_TOOLS)
ToolChoice = Literal["auto", "none", "required"] | Annotated[
    NamedTool | TypedTool | AllowedTools, ByType(REFUSED_CHOICES)
]  # fmt: skip
