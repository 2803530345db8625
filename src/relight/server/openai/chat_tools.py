"""Declares the `tools` and the `tool_choice` of a chat request."""

from typing import Annotated, ClassVar, Literal

from pydantic import field_validator

from relight.server.body import Items, JsonObject
from relight.server.by_type import ByType
from relight.server.encoding import Json
from relight.server.field_rules import Noticed, apply_rules, harmless
from relight.server.openai.custom_tools import custom_function

FUNCTION_FIELDS = {"name", "description", "parameters", "strict", "defer_loading"}
FUNCTION_BY_DEFAULT = ByType({}, lambda _: "function")


class FunctionTool(JsonObject):
    PREFIX: ClassVar = "tools."
    RULES: ClassVar = {
        "defer_loading": Noticed("every tool is shown to the model from the start", (False,)),
        **harmless("cache_control"),
    }

    type: Literal["function"] = "function"
    function: Json  # It stays plain JSON, because the chat template shows all of it.

    @field_validator("function")
    @classmethod
    def _check_function(cls, function: Json) -> Json:
        apply_rules(function, FUNCTION_FIELDS, {}, "tools.function.")
        return function

    def as_function(self) -> Json:
        return self.function


class Grammar(JsonObject):
    PREFIX: ClassVar = "tools.custom.format.grammar."

    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomFormat(JsonObject):
    PREFIX: ClassVar = "tools.custom.format."

    type: Literal["text", "grammar"]
    grammar: Grammar = Grammar()


class Custom(JsonObject):
    PREFIX: ClassVar = "tools.custom."

    name: str
    description: str | None = None
    format: CustomFormat = CustomFormat(type="text")


class CustomTool(JsonObject):
    PREFIX: ClassVar = "tools."

    type: Literal["custom"]
    custom: Custom

    def as_function(self) -> Json:
        grammar = self.custom.format.grammar
        return custom_function(self.custom.name, self.custom.description, grammar.syntax, grammar.definition)


class Name(JsonObject):
    PREFIX: ClassVar = "tool_choice.function."

    name: str


class NamedFunction(JsonObject):
    PREFIX: ClassVar = "tool_choice."

    type: Literal["function"] = "function"
    function: Name

    @property
    def name(self) -> str:
        return self.function.name


class NamedCustom(JsonObject):
    PREFIX: ClassVar = "tool_choice."

    type: Literal["custom"]
    custom: Name

    @property
    def name(self) -> str:
        return self.custom.name


class AllowedTools(JsonObject):
    PREFIX: ClassVar = "tool_choice.allowed_tools."

    mode: Literal["auto", "required"] = "auto"
    tools: Items[Annotated[NamedFunction | NamedCustom, FUNCTION_BY_DEFAULT]]


class AllowedChoice(JsonObject):
    PREFIX: ClassVar = "tool_choice."

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


Tool = Annotated[FunctionTool | CustomTool, FUNCTION_BY_DEFAULT]
ToolChoice = Literal["auto", "none", "required"] | Annotated[
    NamedFunction | NamedCustom | AllowedChoice, FUNCTION_BY_DEFAULT
]  # fmt: skip
