"""Fits tools, past calls and their results to a chat template that would drop or refuse them."""

import hashlib
import json
import re
from typing import Any

from relight.text.reply.formats import HERMES, MISTRAL, shows_tools

Message = dict[str, Any]

INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{"parameter": "value"}}}}
</tool_call>"""


def fit_to_template(messages: list[Message], tools: list[Any] | None, template: str) -> list[Message]:
    if MISTRAL.opener in template:
        return [_with_short_ids(message) for message in messages]
    if not shows_tools(template) and "tool_calls" not in template:
        messages = _as_plain_turns(messages)
    if tools and not shows_tools(template):
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        # In the first message, whatever its role: a new system message would displace the template's own.
        first, *rest = messages
        parts = [INSTRUCTIONS.format(tools=listed), first["content"]]
        return [first | {"content": "\n\n".join(parts[::-1] if first["role"] == "system" else parts)}, *rest]
    return messages


def _as_plain_turns(messages: list[Message]) -> list[Message]:
    turns: list[Message] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            earlier = turns.pop()["content"] + "\n" if previous and previous["role"] == "tool" else ""
            turns.append({"role": "user", "content": earlier + result})
            continue
        functions = (call["function"] for call in message.get("tool_calls", ()))
        calls = (
            json.dumps({key: each.get(key) for key in ("name", "arguments")}, ensure_ascii=False) for each in functions
        )
        parts = [message["content"], *(f"{HERMES.opener}\n{call}\n{HERMES.closer}" for call in calls)]
        turns.append(message | {"content": "\n".join(filter(None, parts))})
    return turns


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(given: object) -> str:
        text = ascii(given)[1:-1]
        return text if re.fullmatch(r"[0-9A-Za-z]{9}", text) else hashlib.sha256(text.encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]}
    return message | {"tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message
