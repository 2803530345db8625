"""Checks chat messages, and puts what templates do not know into text parts and function calls.

The messages stay plain JSON, because a chat template may read any key. The input processor checks types and values.
"""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from relight.core.errors import InvalidRequestError
from relight.server.encoding import Json
from relight.server.field_rules import Refused, Rules, apply_rules, harmless, notices
from relight.server.history import tool_call, without_fields
from relight.server.openai.custom_tools import wrap_input
from relight.server.openai.text_files import ONLY_TEXT_FILES, file_text
from relight.server.shared_rules import IMAGE_DETAIL, NO_AUDIO
from relight.text.parts import picture_key

# These reach the chat template.
MESSAGE_FIELDS = {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content"}
MESSAGE_FIELDS |= {"tools", "task", "refusal", "function_call"}
MESSAGE_RULES: Rules = {
    **harmless("annotations", "parsed"),  # They come back in a message that the OpenAI SDK made from a reply.
    "audio": Refused(NO_AUDIO),
}
PART_RULES = harmless("prompt_cache_breakpoint", "cache_control")
IMAGE_RULES: Rules = PART_RULES | harmless("uuid") | {"detail": IMAGE_DETAIL}  # An image is known by its content.


def check_message_fields(messages: list[Any]) -> None:
    """Apply the rules to each message, and to its texts and images."""
    for index, message in enumerate(_leading_objects(messages)):
        apply_rules(message, MESSAGE_FIELDS, MESSAGE_RULES, "messages.", (index,))
        for part in _leading_objects(message.get("content")):
            if part.get("type") == "text":
                apply_rules(part, ("type", "text"), PART_RULES, "messages.content.")
            elif key := picture_key(part):
                apply_rules(part, ("type", key), IMAGE_RULES, "messages.content.")
                if isinstance(image := part.get(key), dict):
                    apply_rules(image, ("url",), {"detail": IMAGE_DETAIL}, f"messages.content.{key}.")


def _leading_objects(items: object) -> Iterator[dict[str, Any]]:
    """Yield a list's items up to the first that is no object. Only the number of objects in a body is limited."""
    if isinstance(items, list):
        yield from takewhile(lambda item: isinstance(item, dict), items)


def plain_messages(messages: list[Any]) -> list[Any]:
    """Translate the messages. Whatever is malformed stays as it is, for the input processor to refuse."""
    plain: list[Any] = []
    legacy_call_id = ""  # The calls and results of the older `functions` protocol have no ids.
    for index, given in enumerate(_leading_objects(messages)):
        message = without_fields(given, "refusal", "function_call")
        _translate_content(message, given.get("refusal"), f"messages[{index}]")
        if isinstance(calls := message.get("tool_calls"), list):
            message["tool_calls"] = list(map(_function_call, calls))
        if given.get("function_call") is not None:
            if calls:
                raise InvalidRequestError(f"messages[{index}] has both function_call and tool_calls", "messages")
            legacy_call_id = f"call_{index}"
            message["tool_calls"] = [{"id": legacy_call_id, "type": "function", "function": given["function_call"]}]
        if message.get("role") == "function" and legacy_call_id:
            message |= {"role": "tool", "tool_call_id": legacy_call_id}
        plain.append(message)
    return plain + messages[len(plain) :]


def _translate_content(message: Json, refusal: object, where: str) -> None:
    """Turn the parts and the refusal into text parts, and move parts of type `thinking` to `reasoning`."""
    content = message.get("content", "")
    if refusal and isinstance(content, str):
        content = [content] if content else []
    if not isinstance(content, list):
        return
    if content and not refusal and all(isinstance(part, str) for part in content):
        message["content"] = "\n".join(content)
        return
    parts, thoughts = [], []
    for part in content:
        match part:
            case {"type": "thinking", "thinking": str(thought)} if message.get("role") == "assistant":
                thoughts.append(thought)
            case _:
                parts.append(_text_part(part, where))
    if refusal:
        parts.append({"type": "text", "text": refusal})
    message["content"] = parts
    reasoning, thinking = message.get("reasoning") or message.get("reasoning_content"), "\n".join(thoughts)
    if thoughts and not reasoning:
        message["reasoning"] = thinking
    elif thinking and thinking != reasoning:
        notices.warn("a message's thinking parts have no effect, because it has a different reasoning field as well")


def _text_part(part: object, where: str) -> object:
    text: object
    match part:
        case str(text) | {"type": "input_text" | "output_text", "text": text}:
            pass
        case {"type": "refusal", "refusal": text} | {"type": "thinking", "thinking": text}:
            pass
        case {"type": "tool_reference", "name": str(name)}:
            text = f"The tool {name} is available."
        case {"type": "file", "file": dict(file)}:
            text = file_text(file.get("filename"), file.get("file_data"))
            if text is None:
                raise InvalidRequestError(f"{where}.content has a part of type file, and {ONLY_TEXT_FILES}", "messages")
        case _:
            return part
    return {"type": "text", "text": text}


def _function_call(call: object) -> object:
    match call:
        case {"type": "custom", "custom": dict(custom), **rest}:
            return tool_call(rest.get("id"), custom.get("name"), wrap_input(custom.get("input", "")))
        case _:
            return call
