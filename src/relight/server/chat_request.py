"""Holds a chat request in OpenAI's form. The chat, Responses and Messages bodies are all translated into it."""

import reprlib
from dataclasses import dataclass, field
from typing import Any, Literal

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.server.encoding import Json
from relight.server.field_rules import notices
from relight.server.options import ServerOptions
from relight.server.served import ServedModel
from relight.text.chat import Conversation, choose_template, final_text, find_reasoning, find_traits
from relight.text.formats import REASONING_PARSERS, TOOL_CALL_PARSERS
from relight.text.formats.base import ReplyFormat
from relight.text.formats.declared import ResponseTemplateFormat
from relight.text.formats.harmony import HARMONY
from relight.text.formats.hermes import HERMES
from relight.text.formats.tool import Tool
from relight.text.reply.rules import ReplyRules
from relight.text.template.effort import translate_effort
from relight.text.template.traits import TemplateTraits
from relight.text.tokenizer import Tokenizer

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def given_variables(**variables: object) -> Json:
    """Return those variables for the chat template to which the request gives a value."""
    return {name: value for name, value in variables.items() if value not in (None, "")}


def merged_variables(from_fields: Json, chat_template_kwargs: Json) -> Json:
    """Put `chat_template_kwargs` over the variables that other fields set, and log each one that this changes.

    It is no cause to refuse, because a proxy often adds these to a request whose client sets the field by default.
    """
    for name, value in from_fields.items():
        if chat_template_kwargs.get(name, value) != value:
            notices.warn(f"chat_template_kwargs.{name} overrides a request's own field for it, which has no effect")
    return from_fields | chat_template_kwargs


@dataclass
class ChatRequest:
    messages: list[Any]
    functions: list[Json] = field(default_factory=list)  # Each has the form of a chat tool's `function`.
    choice: Literal["auto", "none", "required"] = "auto"
    named: str | None = None  # The model must call this function and no other.
    allowed: list[str] | None = None  # The model sees every function, and may call only these.
    listed: list[Json] | None = None  # The template lists these, if the history describes the others.
    parallel: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Json = field(default_factory=dict)  # These are passed to the chat template.
    template: str | None = None

    def conversation(self, served: ServedModel, model: str) -> Conversation:
        """Choose the chat template and the tool call format, and return the conversation to render."""
        options, prompt_tokenizer = served.options, served.llm.prompt_tokenizer
        if self.template is not None and not options.trust_request_chat_template:
            raise InvalidRequestError("chat_template in a request needs --trust-request-chat-template", "chat_template")
        functions = [checks.json_object("tools", function) for function in self.functions]
        listed = functions if self.listed is None else self.listed
        shown = [{"type": "function", "function": function} for function in listed] or None
        tokenizer, defaults = prompt_tokenizer.need_tokenizer("messages"), options.default_chat_template_kwargs or {}
        given = self.template or served.llm.chat_template_for(served.adapter_for(model), has_tools=bool(shown))
        template = choose_template(tokenizer, given, shown)
        traits = find_traits(tokenizer, template, defaults | self.variables)
        return Conversation(
            self.messages,
            self.add_generation_prompt,
            self.continue_final_message,
            shown,
            template,
            translate_effort(defaults, traits)[0] | self._own_variables(traits),
            self._rules(self._callable_tools(functions), tokenizer, traits, options),
        )

    def _own_variables(self, traits: TemplateTraits) -> Json:
        """Return the request's variables in the template's terms, and log those that come from fields in vain."""
        variables, unread = translate_effort(self.variables, traits)
        if "verbosity" in variables and not traits.reads("verbosity", "low", "high"):
            unread.append("verbosity")
        for name in unread:
            notices.warn(f"a request sets {name}, which has no effect: the chat template does not read it")
        return variables

    def _rules(
        self, tools: tuple[Tool, ...], tokenizer: Tokenizer, traits: TemplateTraits, options: ServerOptions
    ) -> ReplyRules:
        must_call, parallel = self.choice == "required" or self.named is not None, self.parallel and self.named is None
        is_restricted = self.allowed is not None and bool(tools)
        form = _named_form(traits, options) or traits.form
        if form is None and tools and not must_call:
            needs_grammar = is_restricted or any(tool.strict for tool in tools)
            if needs_grammar or not getattr(tokenizer.hf, "response_template", None):
                raise InvalidRequestError(
                    "tools cannot be left to the model, since its chat template writes calls in an unknown format; "
                    'name a --tool-call-parser, or set tool_choice to "required"',
                    "tools",
                )
            form = ResponseTemplateFormat(tokenizer.hf)
        form, named = form or HERMES, options.reasoning_parser
        reasoning = REASONING_PARSERS[named] if named else form.own_reasoning or find_reasoning(tokenizer, traits)
        continued = final_text(self.messages) if self.continue_final_message else None
        return ReplyRules(reasoning, tools, form, must_call, parallel, continued, is_restricted)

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


def _named_form(traits: TemplateTraits, options: ServerOptions) -> ReplyFormat | None:
    """Return the format that the server's options name, if they name one."""
    if options.tool_call_parser is None:
        return HARMONY if options.reasoning_parser == "openai_gptoss" else None
    named = TOOL_CALL_PARSERS[options.tool_call_parser]
    return traits.form if traits.form in named else named[0]
