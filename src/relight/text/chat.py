"""From a conversation to a prompt, through the model's chat template."""

import functools
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from relight.core import checks
from relight.core.errors import InvalidRequestError, StartupError, brief
from relight.text.formats import REPLY_FORMATS
from relight.text.formats.hermes import HERMES
from relight.text.formats.reasoning import REASONING_FORMATS, ReasoningFormat, ReasoningSpan
from relight.text.reply.parser import ReplyParser
from relight.text.reply.rules import ReplyRules
from relight.text.template.fitting import describe_tools, fit_messages
from relight.text.template.harmony import SYSTEM_MESSAGE_ONLY, is_plain_harmony, write_prompt
from relight.text.template.traits import Message, TemplateTraits, as_reasoning
from relight.text.tokenizer import Tokenizer

NO_RULES = ReplyRules()
EMPTY_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}


@dataclass(frozen=True)
class Conversation:
    messages: object  # as the user gave them
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[dict[str, Any]] | None = None
    template: str | None = None  # instead of the engine's
    template_kwargs: dict[str, Any] | None = None
    rules: ReplyRules = NO_RULES  # for a reply that will be split into its parts

    def as_prompt(self, **settings: Any) -> Any:
        return {"conversation": self, **settings}

    def parser(self, prompt: str | None) -> ReplyParser:
        """For the reply to `prompt`, which is this conversation as text."""
        return self.rules.parser(prompt or "")


def read_template(source: str) -> str:
    """A chat template given as itself, or as the name of a file."""
    if "{{" in source or "{%" in source:
        return source
    try:
        return Path(os.path.expanduser(source)).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"chat_template is neither a template nor a file that can be read: {error}") from None


def choose_template(tokenizer: Tokenizer, given: str | None, tools: list[dict[str, Any]] | None) -> str:
    try:
        template: str = tokenizer.hf.get_chat_template(given, tools)
    except ValueError:
        raise InvalidRequestError(
            "this model has no chat template; start with --chat-template, or send a plain prompt", "messages"
        ) from None
    # A file's byte order mark also survives `--chat-template "$(cat FILE)"`, and being saved into a tokenizer's config.
    template = template.removeprefix("\ufeff")
    if given is None and is_plain_harmony(find_traits(tokenizer, template)):
        return SYSTEM_MESSAGE_ONLY + template
    return template


def find_traits(tokenizer: Tokenizer, template: str, variables: dict[str, Any] | None = None) -> TemplateTraits:
    """Return what a template can show. A request's `variables` count only if it renders nothing without them."""
    traits = _traits_without_variables(tokenizer, template)
    if traits.is_usable or not variables:
        return traits
    return TemplateTraits(lambda messages, **own: _apply(tokenizer, template, messages, **variables | own))


def find_reasoning(tokenizer: Tokenizer, traits: TemplateTraits | None) -> ReasoningFormat | None:
    """Return the template's markers of reasoning, or else those that are special tokens, which would vanish unseen."""
    if traits and traits.reasoning:
        return traits.reasoning
    for form in REASONING_FORMATS:
        if tokenizer.special_ids.issuperset(map(tokenizer.added_ids.get, form)):
            return form
    return None


def find_reasoning_span(tokenizer: Tokenizer, template: str | None, prompt: str) -> ReasoningSpan | None:
    """Return what marks the reasoning in the reply to a prompt that came with no rules, if it can have any."""
    has_template = template or tokenizer.hf.chat_template
    traits = find_traits(tokenizer, choose_template(tokenizer, template, None)) if has_template else None
    form = find_reasoning(tokenizer, traits)
    return form.span_after(prompt) if form else None


def find_end_ids(tokenizer: Tokenizer) -> set[int]:
    """Return the tokens that end a reply, whether or not the checkpoint's configs list them.

    Past the one that ends its calls, a model would make up their results.
    """
    added, eos = tokenizer.added_ids, tokenizer.hf.eos_token_id
    forms = (form for form in REPLY_FORMATS if form.end_of_turn and added.keys() >= {form.end_of_turn, *form.markers})
    return {added[form.end_of_turn] for form in forms} | ({eos} if isinstance(eos, int) else set())


def final_text(messages: list[Any]) -> str:
    """Return the content of the last message, which `continue_final_message` makes the beginning of the reply."""
    content: str = _message(f"messages[{len(messages) - 1}]", messages[-1])["content"] if messages else ""
    return content


def render(tokenizer: Tokenizer, conversation: Conversation, default_template: str | None = None) -> str:
    """The prompt, with all of its special tokens: the tokenizer must add none."""
    if conversation.add_generation_prompt and conversation.continue_final_message:
        raise InvalidRequestError(
            "continue_final_message needs add_generation_prompt to be false", "continue_final_message"
        )
    template = choose_template(tokenizer, conversation.template or default_template, conversation.tools)
    given = checks.items("messages", conversation.messages)
    messages = [_message(f"messages[{index}]", item) for index, item in enumerate(given)]
    if not messages:
        checks.refuse("messages", "a list with at least one message", conversation.messages)
    traits, failures = find_traits(tokenizer, template, conversation.template_kwargs), []
    for fitted, tools in _fittings(messages, conversation, traits):
        try:
            prompt = _apply(
                tokenizer,
                template,
                fitted,
                tools=tools,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                **conversation.template_kwargs or {},
            )
        except Exception as error:  # A template is a program, and may raise anything.
            failures.append(brief(error))
        else:
            return checks.text("messages", prompt)
    raise InvalidRequestError(f"the chat template refused these messages: {failures[0]}", "messages")


def _fittings(
    messages: list[Message], conversation: Conversation, traits: TemplateTraits
) -> Iterator[tuple[list[Message], list[Any] | None]]:
    """Yield the messages and the tools to render, in the forms to try. Some templates fail on valid schemas."""
    tools = None if conversation.tools is None else list(conversation.tools)
    if not traits.is_usable:
        yield messages, tools
        return
    form = (traits.form or HERMES) if conversation.rules is NO_RULES else conversation.rules.form
    fit = functools.partial(
        fit_messages, traits=traits, form=form, has_tools=bool(tools), continues=conversation.continue_final_message
    )
    if not tools or traits.shows_tools:
        yield fit(messages), tools
    if not tools:
        return
    if not all(isinstance(tool, dict) for tool in tools):
        checks.refuse("tools", "a list of objects", tools)
    if traits.shows_tools and all(isinstance(tool.get("function"), dict) for tool in tools):
        yield fit(messages), [tool | {"function": EMPTY_FUNCTION | tool["function"]} for tool in tools]
    yield fit(describe_tools(messages, tools, traits, form)), None


@functools.lru_cache(maxsize=16)
def _traits_without_variables(tokenizer: Tokenizer, template: str) -> TemplateTraits:
    return TemplateTraits(functools.partial(_apply, tokenizer, template))


def _apply(tokenizer: Tokenizer, template: str, messages: list[Message], /, **settings: Any) -> str:
    if template.startswith(SYSTEM_MESSAGE_ONLY):
        own = functools.partial(_apply, tokenizer, template.removeprefix(SYSTEM_MESSAGE_ONLY))
        return write_prompt(own, messages, **settings)
    return str(tokenizer.hf.apply_chat_template(messages, chat_template=template, tokenize=False, **settings))


def _message(name: str, given: object) -> Message:
    if not isinstance(given, Mapping):
        checks.refuse(name, "an object with a role and content", given)
    message = {key: value for key, value in given.items() if value is not None}
    message["role"] = checks.text(f"{name}.role", message.get("role"))
    content = message.get("content", "")
    if not isinstance(content, str):
        content = "\n".join(_part(f"{name}.content", part) for part in checks.items(f"{name}.content", content))
    message["content"] = content
    if reasoning := message.pop("reasoning", None) or message.get("reasoning_content"):
        message |= as_reasoning(checks.text(f"{name}.reasoning", reasoning))
    if calls := message.pop("tool_calls", None):
        where = f"{name}.tool_calls"
        message["tool_calls"] = [_tool_call(where, call) for call in checks.items(where, calls)]
    return message


def _part(name: str, part: object) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text":
        checks.refuse(name, 'a string, or parts of type "text"', part)
    return checks.text(name, part.get("text"))


def _tool_call(name: str, call: object) -> dict[str, Any]:
    """Templates take a call's arguments as an object, and clients send them as a JSON string."""
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        checks.refuse(name, "made of objects with a function", call)
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments, strict=False)
        except (ValueError, RecursionError):
            arguments = None
    return {**call, "function": {**function, "arguments": arguments if isinstance(arguments, Mapping) else {}}}
