"""Holds a chat request in OpenAI's form. The chat, Responses and Messages bodies are all translated into it."""

import reprlib
from dataclasses import dataclass, field
from typing import Any, Literal

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.server.encoding import Json
from relight.server.field_rules import notices
from relight.server.served import ServedModel
from relight.text.chat import Conversation, choose_template
from relight.text.reply.formats import END_THINK, HERMES, pick_format
from relight.text.reply.rules import ReplyRules, Tool

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
# Request fields become these variables of the chat template, and have no other effect.
FIELD_VARIABLES = "reasoning_effort", "verbosity", "enable_thinking"


def given_variables(**variables: object) -> Json:
    """Return those variables for the chat template to which the request gives a value."""
    return {name: value for name, value in variables.items() if value not in (None, "")}


@dataclass
class ChatRequest:
    messages: list[Any]
    functions: list[Json] = field(default_factory=list)  # Each has the form of a chat tool's `function`.
    choice: Literal["auto", "none", "required"] = "auto"
    named: str | None = None  # The model must call this function and no other.
    allowed: list[str] | None = None  # The model sees every function, and may call only these.
    parallel: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Json = field(default_factory=dict)  # These are passed to the chat template.
    template: str | None = None

    def conversation(self, served: ServedModel) -> Conversation:
        """Choose the chat template and the tool call format, and return the conversation to render."""
        options, prompt_tokenizer = served.options, served.llm.prompt_tokenizer
        if self.template is not None and not options.trust_request_chat_template:
            raise InvalidRequestError("chat_template in a request needs --trust-request-chat-template", "chat_template")
        functions = [checks.json_object("tools", function) for function in self.functions]
        shown = [{"type": "function", "function": function} for function in functions] or None
        template = choose_template(
            prompt_tokenizer.need_tokenizer("messages"), self.template or prompt_tokenizer.chat_template, shown
        )
        for name in FIELD_VARIABLES:
            if name in self.variables and name not in template:
                notices.warn(f"a request sets {name}, which has no effect: the chat template does not read it")
        reasons = END_THINK in template if options.reasoning_parser is None else options.reasoning_parser != "none"
        tools, must_call = self._callable_tools(functions), self.choice == "required" or self.named is not None
        form = pick_format(template, options.tool_call_parser) if tools else HERMES
        if form is None and not must_call:
            raise InvalidRequestError(
                "tools cannot be left to the model, since its chat template writes calls in an unknown format; "
                'name a --tool-call-parser, or set tool_choice to "required"',
                "tools",
            )
        parallel = self.parallel and self.named is None
        rules = ReplyRules(reasons, tools, form or HERMES, must_call, parallel, self.continue_final_message)
        return Conversation(
            self.messages,
            self.add_generation_prompt,
            self.continue_final_message,
            shown,
            template,
            (options.default_chat_template_kwargs or {}) | self.variables,
            rules,
        )

    def _callable_tools(self, functions: list[Json]) -> tuple[Tool, ...]:
        """Check the tool definitions, and return those that `tool_choice` lets the model call."""
        tools = {}
        for index, function in enumerate(functions):
            name, parameters = function.get("name"), function.get("parameters") or NO_PARAMETERS
            if not isinstance(name, str) or not name or name in tools:
                checks.refuse(f"tools[{index}].name", "a string that names no other tool", name)
            if not isinstance(parameters, dict):
                checks.refuse(f"tools[{index}].parameters", "a JSON schema", parameters)
            tools[name] = Tool(name, parameters, strict=function.get("strict") is True)
        if (allowed := self.allowed if self.named is None else [self.named]) is not None:
            if unknown := [name for name in allowed if name not in tools]:
                message = f"tool_choice names {reprlib.repr(unknown[0])}, which is not in tools"
                raise InvalidRequestError(message, "tool_choice")
            tools = {name: tools[name] for name in allowed}
        if self.choice == "required" and not tools:
            raise InvalidRequestError("tool_choice requires a call, and there are no tools", "tool_choice")
        return () if self.choice == "none" else tuple(tools.values())
