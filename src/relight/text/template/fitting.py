"""Rewrites a conversation so that a chat template neither refuses nor drops any of it.

A message is changed only where the template needs that, and only by what precedes it. So the prompt of a conversation
that has grown still begins with the earlier one, unless the template itself rewrites that.

Where the template:
- shows no tools, or fails on one's schema, they are described in the first message;
- shows no past calls or results, the calls go into the assistant's text, and the results into a user's turn;
- takes one call in a message, the calls are shown one by one, each with its result;
- drops the text beside a call, that text becomes a message of its own;
- has no role `developer`, the message gets the role `system`;
- has no place for a later system message, that stays where it is, as the user's;
- drops or refuses the first system message, that goes before the user's first message;
- wants the roles to alternate, adjacent turns are merged, and so is a user's text with the result before it.
"""

import hashlib
import json
import re
from typing import Any

from relight.text.formats.base import ReplyFormat
from relight.text.formats.tool import Call
from relight.text.template.traits import Message, TemplateTraits, as_reasoning

INSTRUCTIONS = "You can call these functions:\n<tools>\n{tools}\n</tools>\nTo call one, write:\n{example}"
EXAMPLE = Call("function_name", '{"parameter": "value"}')


def describe_tools(
    messages: list[Message], tools: list[Any], traits: TemplateTraits, form: ReplyFormat
) -> list[Message]:
    """Put the tools into the first message, for a template that does not show them."""
    first, *rest = messages
    if traits.shows_tools_of_system:
        if first["role"] != "system":
            first, rest = {"role": "system", "content": "You are a helpful assistant with some tools."}, messages
        functions = [tool.get("function", tool) for tool in tools]
        return [{"tools": json.dumps(functions, ensure_ascii=False)} | first, *rest]
    # It goes there whatever its role, since a new system message would displace the template's own.
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    parts = [INSTRUCTIONS.format(tools=listed, example=form.write([EXAMPLE])), first["content"]]
    return [first | {"content": "\n\n".join(parts[::-1] if first["role"] == "system" else parts)}, *rest]


def fit_messages(
    messages: list[Message], traits: TemplateTraits, form: ReplyFormat, *, has_tools: bool, continues: bool
) -> list[Message]:
    """Fit each part in turn. With `continues`, the last message is the beginning of the reply, and stays as it is."""
    history, begun = (messages[:-1], messages[-1:]) if continues else (messages, [])
    messages = _place_instructions([_defused(message, form) for message in history] + begun, traits)
    has_calls = any(message["role"] == "tool" or "tool_calls" in message for message in messages)
    if has_calls:
        messages = _fit_calls(messages, traits, form)
    if messages[0]["role"] == "system" and not _shows_system(messages, traits, with_tools=has_tools or has_calls):
        messages = _merge_runs([messages[0] | {"role": "user"}, *messages[1:2]], ["user"]) + messages[2:]
    first = int(messages[0]["role"] == "system" and len(messages) > 1)
    if messages[first]["role"] == "assistant" and not traits.takes_assistant_first:
        messages.insert(first, {"role": "user", "content": ""})
    if not traits.repeats_roles:
        messages = _merge_runs(messages, ["user", "assistant"], keeps_calls_apart=traits.puts_text_apart)
    if not traits.takes_empty_content:
        for index, message in enumerate(messages[: len(messages) - len(begun)]):
            if not message["content"] and message["role"] != "system" and "tool_calls" not in message:
                messages[index] = message | {"content": " "}
    return messages


def _defused(message: Message, form: ReplyFormat) -> Message:
    if message["role"] != "assistant":
        return message
    reasoning = as_reasoning(form.defused(message["reasoning"])) if "reasoning" in message else {}
    return message | reasoning | {"content": form.defused(message["content"])}


def _shows_system(messages: list[Message], traits: TemplateTraits, *, with_tools: bool) -> bool:
    if len(messages) == 1:
        return traits.shows_system_alone
    return traits.shows_system and (traits.keeps_system_first or not with_tools)


def _place_instructions(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    """Give the system's and the developer's messages a role in which they stay where they are."""
    placed: list[Message] = []
    for message in messages:
        if message["role"] != "system" and (message["role"] != "developer" or traits.knows_developer):
            placed.append(message)
        elif not placed:
            placed.append(message | {"role": "system"})
        elif message["role"] == "system" and traits.shows_late_system:
            placed.append(message)
        elif all(each["role"] == "system" for each in placed[-2:]) and placed[0]["role"] == "system":
            stays_apart = message["role"] == "system" and traits.repeats_system
            placed[-1:] = [placed[-1], message] if stays_apart else [_merged([placed[-1], message])]
        else:
            placed.append(message | {"role": "system" if traits.shows_late_system else "user"})
    return placed


def _fit_calls(messages: list[Message], traits: TemplateTraits, form: ReplyFormat) -> list[Message]:
    fitted: list[Message] = []
    for message, results in _exchanges(messages):
        if "tool_calls" in message:
            fitted += _fit_exchange(message, results, traits, form)
            continue
        if fitted and "tool_calls" in fitted[-1] and message["role"] == "user" and not traits.takes_user_after_result:
            last_id = fitted[-1]["tool_calls"][-1].get("id")  # Such a template needs a result before the user speaks.
            fitted.append({"role": "tool", "tool_call_id": last_id, "content": ""})
        follows_result = bool(fitted) and fitted[-1]["role"] == "tool"
        if follows_result and message["role"] == "user" and not traits.takes_user_after_result:
            fitted[-1] = _merged([fitted[-1], message])
        elif message:
            fitted.append(message)
        fitted += results if traits.shows_results and traits.shows_lone_results else _as_user_turn(results)
    return fitted


def _fit_exchange(asking: Message, results: list[Message], traits: TemplateTraits, form: ReplyFormat) -> list[Message]:
    """Fit a message with calls, and their results. Those go in the calls' order, since few templates show ids."""
    calls = asking["tool_calls"]
    by_call = _results_by_call(calls, results)
    if traits.shows_calls and not traits.shows_parallel_calls:
        fitted = []
        for call, own_results in zip(calls, by_call, strict=True):
            fitted += _in_own_form(asking | {"tool_calls": [call]}, own_results, traits, form)
            asking = {"role": "assistant", "content": ""}
        return fitted
    results = [result for own_results in by_call for result in own_results]
    if traits.shows_calls:
        return _in_own_form(asking, results, traits, form)
    written = form.write([Call(str(call["function"].get("name")), _dumped(call)) for call in calls])
    plain = _without_calls(asking) | {"content": "\n".join(filter(None, [asking["content"], written]))}
    return [plain, *(results if traits.shows_results else _as_user_turn(results))]


def _exchanges(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Pair each message with the results that follow it. The assistant's messages after a call join that call's."""
    groups: list[tuple[list[Message], list[Message]]] = []
    for message in messages:
        asking, results = groups[-1] if groups else ([], [])
        if message["role"] == "tool":
            if not groups:
                groups.append((asking, results))
            results.append(message)
        elif message["role"] == "assistant" and asking and "tool_calls" in asking[0] and not results:
            asking.append(message)
        else:
            groups.append(([message], []))
    return [(_merged(asking) if asking else {}, results) for asking, results in groups]


def _results_by_call(calls: list[Message], results: list[Message]) -> list[list[Message]]:
    """Return each call's results. Where the ids do not tell, the results are taken to be in order."""
    numbers = {str(call.get("id")): number for number, call in enumerate(calls)}
    if len(numbers) < len(calls):
        numbers = {}
    by_call: list[list[Message]] = [[] for _ in calls]
    for index, result in enumerate(results):
        by_call[numbers.get(str(result.get("tool_call_id")), min(index, len(calls) - 1))].append(result)
    return by_call


def _in_own_form(asking: Message, results: list[Message], traits: TemplateTraits, form: ReplyFormat) -> list[Message]:
    calls = [{"type": "function"} | call for call in asking["tool_calls"]]
    if traits.takes_arguments_as_text:
        calls = [call | {"function": call["function"] | {"arguments": _dumped(call)}} for call in calls]
    if form.has_short_ids:
        calls = [call | {"id": _short_id(call.get("id"))} for call in calls]
        results = [result | {"tool_call_id": _short_id(result.get("tool_call_id"))} for result in results]
    if asking["content"] and "reasoning" in asking and not traits.takes_text_beside_reasoning:
        asking = asking | {"content": ""} | as_reasoning(f"{asking['reasoning']}\n\n{asking['content']}")
    turns = [asking | {"tool_calls": calls}]
    if asking["content"] and traits.puts_text_apart:
        turns = [_without_calls(asking), {"role": "assistant", "content": "", "tool_calls": calls}]
    return turns + (results if traits.shows_results else _as_user_turn(results))


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _as_user_turn(results: list[Message]) -> list[Message]:
    wrapped = "\n".join(f"<tool_response>\n{result['content']}\n</tool_response>" for result in results)
    return [{"role": "user", "content": wrapped}] if results else []


def _merge_runs(messages: list[Message], roles: list[str], *, keeps_calls_apart: bool = False) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        may_join = message["role"] in roles and not (keeps_calls_apart and "tool_calls" in message)
        if runs and may_join and message["role"] == runs[-1][0]["role"]:
            runs[-1].append(message)
        else:
            runs.append([message])
    return list(map(_merged, runs))


def _merged(messages: list[Message]) -> Message:
    """Join messages into one, which has the first one's role."""
    if len(messages) == 1:
        return messages[0]
    merged = messages[0] | {"content": "\n\n".join(message["content"] for message in messages if message["content"])}
    if reasoning := "\n\n".join(message["reasoning"] for message in messages if "reasoning" in message):
        merged |= as_reasoning(reasoning)
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def _dumped(call: Message) -> str:
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def _short_id(given: object) -> str:
    text = ascii(given)[1:-1]
    return text if re.fullmatch(r"[0-9A-Za-z]{9}", text) else hashlib.sha256(text.encode()).hexdigest()[:9]
