"""Rewrites a conversation so that a chat template neither refuses nor drops any of it.

A message is changed only where the template needs that, and only by what precedes it. So the prompt of a conversation
that has grown still begins with the earlier one, unless the template itself rewrites that.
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


def fit_messages(messages: list[Message], traits: TemplateTraits, form: ReplyFormat) -> list[Message]:
    messages = _place_instructions(messages, traits)
    if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
        messages = _fit_calls(messages, traits, form)
    if messages[0]["role"] == "system":
        ends_with_result = messages[-1]["role"] == "tool"
        if not (traits.shows_system_after_result if ends_with_result else traits.shows_system):
            messages = _merge_runs([messages[0] | {"role": "user"}, *messages[1:2]], "user") + messages[2:]
    if not traits.repeats_roles:
        messages = _merge_runs(messages, "user", "assistant")
    if not traits.takes_empty_content:
        messages = [each if each["content"] or "tool_calls" in each else each | {"content": " "} for each in messages]
    return messages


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
        elif len(placed) == 1 and placed[0]["role"] == "system":
            placed[0] = _merged([placed[0], message])
        else:
            placed.append(message | {"role": "system" if traits.shows_late_system else "user"})
    return placed


def _fit_calls(messages: list[Message], traits: TemplateTraits, form: ReplyFormat) -> list[Message]:
    fitted: list[Message] = []
    for message, results in _exchanges(messages):
        if "tool_calls" in message:
            fitted += _fit_exchange(message, results, traits, form)
            continue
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
    plain = {key: value for key, value in asking.items() if key != "tool_calls"}
    plain["content"] = "\n".join(filter(None, [asking["content"], written]))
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
    return [asking | {"tool_calls": calls}, *(results if traits.shows_results else _as_user_turn(results))]


def _as_user_turn(results: list[Message]) -> list[Message]:
    wrapped = "\n".join(f"<tool_response>\n{result['content']}\n</tool_response>" for result in results)
    return [{"role": "user", "content": wrapped}] if results else []


def _merge_runs(messages: list[Message], *roles: str) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        if runs and message["role"] in roles and message["role"] == runs[-1][0]["role"]:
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
