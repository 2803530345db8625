"""From a conversation to a prompt, through the model's chat template."""

import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from relight.core import checks
from relight.core.errors import InvalidRequestError, StartupError, brief
from relight.text.formats import REPLY_FORMATS
from relight.text.formats.hermes import HERMES
from relight.text.formats.reasoning import REASONING_FORMATS, ReasoningFormat, ReasoningSpan
from relight.text.parts import PicturePart, read_parts
from relight.text.reply.parser import ReplyParser
from relight.text.reply.rules import ReplyRules
from relight.text.template.fitting import describe_tools, fit_messages
from relight.text.template.harmony import SYSTEM_MESSAGE_ONLY, is_plain_harmony, write_prompt
from relight.text.template.pictures import PictureMarks, Rendered
from relight.text.template.traits import Message, TemplateTraits, as_reasoning
from relight.text.tokenizer import Tokenizer
from relight.text.tokenizer_files import read_processor_template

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
    """Return the text of the last message, which `continue_final_message` makes the beginning of the reply."""
    if not messages:
        return ""
    content: str = _message(f"messages[{len(messages) - 1}]", messages[-1], _join_texts)["content"]
    return content


class CheckedConversation:
    """A conversation whose messages have been read, so that its pictures are known before it is rendered."""

    def __init__(self, conversation: Conversation) -> None:
        if conversation.add_generation_prompt and conversation.continue_final_message:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt to be false", "continue_final_message"
            )
        self._conversation, self._marks = conversation, PictureMarks()
        given = checks.items("messages", conversation.messages)
        self._messages = [_message(f"messages[{index}]", item, self._marks.join) for index, item in enumerate(given)]
        if not given:
            checks.refuse("messages", "a list with at least one message", conversation.messages)

    @property
    def picture_sources(self) -> list[object]:
        return self._marks.sources

    def render(self, tokenizer: Tokenizer, default_template: str | None, placeholder: str = "") -> Rendered:
        """Return the prompt, with all of its special tokens: the tokenizer must add none.

        `placeholder` is the token that the template writes for a picture, and is needed only if there are any.
        """
        conversation, marks = self._conversation, self._marks
        template = choose_template(tokenizer, conversation.template or default_template, conversation.tools)
        traits, failures = find_traits(tokenizer, template, conversation.template_kwargs), []
        wording = _picture_wording(tokenizer, traits, placeholder) if marks.sources else ""
        for messages, tools in _fittings(self._messages, conversation, traits):
            variables = conversation.template_kwargs or {}
            try:
                if marks.sources:
                    messages, tools, variables = marks.hide_placeholder([messages, tools, variables], placeholder)
                    messages = marks.place(messages, traits, wording)
                prompt = _apply(
                    tokenizer,
                    template,
                    traits.in_own_shape(messages),
                    tools=tools,
                    add_generation_prompt=conversation.add_generation_prompt,
                    continue_final_message=conversation.continue_final_message,
                    **variables,
                )
            except Exception as error:  # A template is a program, and may raise anything.
                failures.append(brief(error))
            else:
                checks.text("messages", prompt)
                return marks.cut(prompt, placeholder) if marks.sources else Rendered([prompt], [])
        raise InvalidRequestError(f"the chat template refused these messages: {failures[0]}", "messages")


def render(tokenizer: Tokenizer, conversation: Conversation, default_template: str | None = None) -> str:
    """Return the prompt of a conversation that must have no pictures."""
    checked = CheckedConversation(conversation)
    if checked.picture_sources:
        raise InvalidRequestError("messages has an image, and only text can be used here", "messages")
    return checked.render(tokenizer, default_template).pieces[0]


def _picture_wording(tokenizer: Tokenizer, traits: TemplateTraits, placeholder: str) -> str:
    """Return what the template writes for a picture, or if it writes none, what the checkpoint's processor does."""
    wording = traits.picture_wording if placeholder in traits.picture_wording else _processor_wording(tokenizer)
    if wording.count(placeholder) != 1:
        raise InvalidRequestError("messages has an image, and the chat template has no place for one", "messages")
    return wording


@functools.lru_cache(maxsize=16)
def _processor_wording(tokenizer: Tokenizer) -> str:
    try:
        template = read_processor_template(Path(tokenizer.hf.name_or_path))
    except (OSError, ValueError) as error:
        message = f"the chat template has no place for an image, and the processor's cannot be read: {error}"
        raise InvalidRequestError(message, "messages") from None
    if not template and not tokenizer.hf.chat_template:
        return ""
    return find_traits(tokenizer, choose_template(tokenizer, template, None)).picture_wording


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


def _message(name: str, given: object, join: Callable[[list[str | PicturePart]], str]) -> Message:
    if not isinstance(given, Mapping):
        checks.refuse(name, "an object with a role and content", given)
    message = {key: value for key, value in given.items() if value is not None}
    message["role"] = checks.text(f"{name}.role", message.get("role"))
    message["content"] = join(read_parts(f"{name}.content", message.get("content", "")))
    newer, older = message.pop("reasoning", None), message.get("reasoning_content")
    if newer and older and newer != older:
        where = f"{name}.reasoning_content"
        raise InvalidRequestError(f"{where} is another name for {name}.reasoning, and they differ; give one", where)
    if reasoning := newer or older:
        message |= as_reasoning(checks.text(f"{name}.reasoning", reasoning))
    if calls := message.pop("tool_calls", None):
        where = f"{name}.tool_calls"
        message["tool_calls"] = [_tool_call(where, call) for call in checks.items(where, calls)]
    return message


def _join_texts(parts: list[str | PicturePart]) -> str:
    return "\n".join(part for part in parts if isinstance(part, str))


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
