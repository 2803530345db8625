"""Every item, block and tool that the SDKs define is served with each of its fields, unless the model cannot read it.

The samples are made from the SDKs' own unions, so a type that a new release adds fails here until it has a meaning.
"""

import base64
import collections.abc
import functools
import re
import types
import typing

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_message_params
from openai.types.beta import response_create_params as beta_response_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params
from pydantic import ValidationError
from typing_extensions import get_type_hints, is_typeddict

from relight import InvalidRequestError
from relight.server import field_rules
from relight.server.anthropic.body import CountBody
from relight.server.errors import describe
from relight.server.openai.chat_body import ChatBody
from relight.server.openai.responses.body import ResponsesBody
from relight.text.chat import CheckedConversation, Conversation

QUESTION, ANSWER = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}
HISTORY = [QUESTION, ANSWER, QUESTION]
FUNCTION = {"type": "function", "name": "f"}
TEXT_FILE = "data:text/plain;base64," + base64.b64encode(b"<file_data>").decode()
RESPONSES = [each.ResponseCreateParamsStreaming for each in (response_create_params, beta_response_params)]
MESSAGES = [each.MessageCreateParamsStreaming for each in (message_create_params, beta_message_params)]
CHAT = [chat_params.CompletionCreateParamsStreaming]

# These are all the causes for which something that an SDK defines may be refused.
CAUSES = (
    "audio|takes no video|only as text|only a text file|is read only from its|in base64, or by its URL|encrypted it"
    "|does not compact|only the model itself calls tools|one way to reason|runs no tools itself|no definition of that"
)
# The model is shown every other string. These identify or locate things, or are for a provider alone.
NOT_SHOWN = {"id", "call_id", "name", "namespace", "server_name", "server_label", "toolset_name", "signature", "data"}
NOT_SHOWN |= {"encrypted_content", "encrypted_stdout", "fingerprint", "file_id", "created_by"}
UNREAD = {"annotations", "citations", "logprobs", "caller", "agent", "cache_control", "prompt_cache_breakpoint"}
UNREAD |= {"environment", "from", "to", "trigger", "text"}  # where they hold objects


@functools.cache
def fields_of(kind):
    required = {
        name for name, hint in get_type_hints(kind, include_extras=True).items() if "Required[" in str(hint)[:30]
    }
    return get_type_hints(kind), required | {"type", "file_data"}


def samples(hint, name="", depth=0):
    """List values of a type. For an object: its required fields alone, and then with each value of each field."""
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if is_typeddict(hint):
        return _object_samples(hint, min(depth + 1, 4))
    if origin is typing.Literal:
        return list(inner) if name in ("type", "role", "status", "execution") else [inner[0]]
    if origin in (typing.Union, types.UnionType):
        return [value for each in inner for value in samples(each, name, depth)]
    if origin is dict or hint is object:
        return [{"key": "value"}]
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return [[value] for value in samples(inner[0], name, depth)] or [[]]
    if hint is str:
        return [TEXT_FILE if name == "file_data" else f"<{name}>"]
    return {bool: [False], int: [1], float: [0.5]}.get(hint, [])


@functools.cache
def _object_samples(kind, depth):
    hints, required = fields_of(kind)
    varied = [name for name in hints if depth < 4 or name in required]
    values = {name: samples(hints[name], name, depth) for name in varied}
    least = {name: found[0] for name, found in values.items() if name in required}
    others = [least | {name: value} for name, found in values.items() for value in found[name in required :]]
    return [least, *others] if depth < 4 else [least]


def members(requests, *path):
    """List the samples of the objects that the SDKs' requests have at this path."""

    def objects(hint):
        return [hint] if is_typeddict(hint) else [each for inner in typing.get_args(hint) for each in objects(inner)]

    kinds = requests
    for name in path:
        kinds = dict.fromkeys(each for kind in kinds for each in objects(fields_of(kind)[0].get(name)))
    return list({repr(sample): sample for kind in kinds for sample in samples(kind)}.values())


def strings(value, name=""):
    """Yield the strings of a sample that the model must be shown."""
    if isinstance(value, str) and name not in NOT_SHOWN and (value.startswith("<") or value == TEXT_FILE):
        yield f"<{name}>"
    elif isinstance(value, list) and name not in UNREAD:
        yield from (each for inner in value for each in strings(inner, name))
    elif isinstance(value, dict) and name not in UNREAD and not is_hosted_tool(value, name):
        yield from (each for key, inner in value.items() for each in strings(inner, key))


def is_hosted_tool(value, name):
    served = "function|custom|namespace|bash_2|text_editor_2|memory_2"
    is_tool = name in ("tools", "definition") and "type" in value and value.get("execution") != "client"
    return is_tool and not re.match(served, value["type"])


@pytest.fixture(autouse=True)
def nothing_logged_yet(monkeypatch):
    for log in field_rules.unknown_fields, field_rules.notices:
        monkeypatch.setattr(log, "_logged", set())


def refused_types(found, translate, field="input"):
    """Translate each sample, and return the types of which every sample is refused."""
    accepted, refusals, before = set(), [], translate(None)
    for sample in found:
        try:
            chat = translate(sample)
        except (ValidationError, InvalidRequestError) as error:
            refusals.append(describe(error, "")[1]["message"])
            continue
        accepted.add(sample.get("type"))
        assert chat.messages[: len(before.messages)] == before.messages
        if field != "tools":
            assert getattr(chat, "listed", None) == getattr(before, "listed", None)
        shown = repr([chat.messages, chat.functions])
        assert [text for text in strings(sample, field) if text not in shown] == [], sample
    assert [message for message in refusals if not re.search(CAUSES, message)] == []
    assert field_rules.unknown_fields._logged == set()
    return {sample.get("type") for sample in found} - accepted


def listed(sample):
    return [] if sample is None else [sample]


def test_the_items_of_responses():
    def translate(item):
        return ResponsesBody(input=HISTORY + listed(item), tools=[FUNCTION]).chat_request()

    items = [item for item in members(RESPONSES, "input") if item["type"] != "item_reference"]
    assert len({item["type"] for item in items}) > 35
    assert refused_types(items, translate) == {"video_read_call_output", "compaction", "compaction_trigger"}


def test_the_tools_of_responses():
    def translate(tool):
        return ResponsesBody(input=HISTORY, tools=listed(tool)).chat_request()

    refused = refused_types(members(RESPONSES, "tools"), translate, "tools")
    assert refused == {"computer", "computer_use_preview", "video_read"}
    assert any("'web_search' has no effect" in line for line in field_rules.notices._logged)


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_the_blocks_of_messages(role):
    def translate(block):
        messages = HISTORY + [{"role": role, "content": [each]} for each in listed(block)]
        return CountBody(messages=messages, tools=[{"name": "f", "input_schema": {}}]).chat_request()

    blocks = members(MESSAGES, "messages", "content")
    assert len({block["type"] for block in blocks}) > 20
    assert refused_types(blocks, translate) == set()


def test_the_tools_of_messages():
    def translate(tool):
        return CountBody(messages=HISTORY, tools=listed(tool)).chat_request()

    refused = refused_types(members(MESSAGES, "tools"), translate, "tools")
    assert {kind.partition("_")[0] for kind in refused} == {"computer", "browser"}


def test_the_messages_parts_and_tools_of_chat():
    def translate(message):
        chat = ChatBody(messages=HISTORY + listed(message)).chat_request()
        CheckedConversation(Conversation(chat.messages))  # It refuses the parts that are left as they came.
        return chat

    def translate_part(part):
        return translate(part and {"role": "assistant", "content": [part]})

    assert refused_types(members(CHAT, "messages"), translate) == set()
    of_vllm = [{"type": kind, "text": "<text>"} for kind in ("input_text", "output_text")]
    of_vllm += [{"type": "thinking", "thinking": "<thinking>"}, {"type": "tool_reference", "name": "f"}]
    parts = members(CHAT, "messages", "content") + of_vllm
    assert refused_types(parts, translate_part) == {"input_audio"}
    tools = members(CHAT, "tools")
    assert refused_types(tools, lambda tool: ChatBody(messages=HISTORY, tools=listed(tool)).chat_request()) == set()
