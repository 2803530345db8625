"""One conversation, as each protocol writes it, reaches the template as the same messages and tools."""

import pytest

from relight.server.anthropic.body import CountBody
from relight.server.openai.chat_body import ChatBody
from relight.server.openai.responses.body import ResponsesBody
from relight.text.chat import Conversation, render
from relight.text.tokenizer import Tokenizer

FUNCTION = {"name": "f", "description": "Adds."}
SCHEMA = {"type": "object"}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.reasoning_content }}:{{ m.content }}:{{ m.tool_call_id }}:"
    "{% for c in m.tool_calls %}{{ c.id }}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %};{% endfor %}"
)


def parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


CHAT = ChatBody(
    messages=[
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": parts("text", "a", "b")},
        {
            "role": "assistant",
            "reasoning": "Hm.",
            "content": "Wait.",
            "tool_calls": [{"id": name, "function": {"name": "f", "arguments": '{"x": 1}'}} for name in "12"],
        },
        *({"role": "tool", "tool_call_id": name, "content": "2"} for name in "12"),
        {"role": "user", "content": "And?"},
    ],
    tools=[{"function": FUNCTION | {"parameters": SCHEMA}}],
    tool_choice={"function": {"name": "f"}},
    parallel_tool_calls=False,
)
RESPONSES = ResponsesBody(
    instructions="Be brief.",
    input=[
        {"role": "user", "content": parts("input_text", "a", "b")},
        {"type": "reasoning", "summary": [], "content": parts("reasoning_text", "Hm.")},
        {"type": "message", "role": "assistant", "content": parts("output_text", "Wait.")},
        *({"type": "function_call", "call_id": name, "name": "f", "arguments": '{"x": 1}'} for name in "12"),
        *({"type": "function_call_output", "call_id": name, "output": "2"} for name in "12"),
        {"role": "user", "content": "And?"},
    ],
    tools=[{"type": "function", **FUNCTION, "parameters": SCHEMA}],
    tool_choice={"type": "function", "name": "f"},
    parallel_tool_calls=False,
)
MESSAGES = CountBody(
    system=[{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    messages=[
        {"role": "user", "content": parts("text", "a", "b")},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": ""},
                *parts("text", "Wait."),
                *({"type": "tool_use", "id": name, "name": "f", "input": {"x": 1}} for name in "12"),
            ],
        },
        {
            "role": "user",
            "content": [
                *({"type": "tool_result", "tool_use_id": name, "content": parts("text", "2")} for name in "12"),
                *parts("text", "And?"),
            ],
        },
    ],
    tools=[FUNCTION | {"input_schema": SCHEMA}],
    tool_choice={"type": "tool", "name": "f", "disable_parallel_tool_use": True},
)


@pytest.mark.parametrize("body", [CHAT, RESPONSES, MESSAGES], ids=["chat", "responses", "messages"])
def test_the_turn_is_the_same(tiny, body):
    chat = body.chat_request()
    call = '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'
    assert render(Tokenizer(tiny), Conversation(chat.messages, template=TEMPLATE)) == (
        f"system::Be brief.::;user::a\nb::;assistant:Hm.:Wait.::1{call}2{call};tool::2:1:;tool::2:2:;user::And?::;"
    )
    assert (chat.functions, chat.named, chat.parallel) == ([FUNCTION | {"parameters": SCHEMA}], "f", False)


def thoughts(body):
    return [message["reasoning"] for message in body.chat_request().messages if message.get("reasoning")]


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        ("all", "1234"),
        ({"type": "all"}, "1234"),
        ({"type": "thinking_turns", "value": 1}, "34"),
        ({"type": "thinking_turns", "value": 2}, "234"),
        ({"type": "thinking_turns", "value": 9}, "1234"),
    ],
)
def test_thinking_is_cleared_by_turns_which_a_tool_result_continues(keep, kept):
    def thinks(text):
        return {"role": "assistant", "content": [{"type": "thinking", "thinking": text}, *parts("text", "a")]}

    question = {"role": "user", "content": "a"}
    result = {"role": "user", "content": [{"type": "tool_result"}, *parts("text", "A reminder.")]}
    messages = [question, thinks("1"), question, thinks("2"), question, thinks("3"), result, thinks("4"), question]
    edits = [{"type": "clear_thinking_20251015", "keep": keep}]
    assert thoughts(CountBody(messages=messages, context_management={"edits": edits})) == list(kept)


@pytest.mark.parametrize(("context", "kept"), [("auto", "12"), ("all_turns", "12"), ("current_turn", "2")])
def test_the_current_turn_begins_at_the_last_user_message(context, kept):
    question = {"role": "user", "content": "a"}
    first = {"type": "reasoning", "summary": parts("summary_text", "1")}
    second = {"type": "reasoning", "summary": parts("summary_text", "no"), "content": parts("reasoning_text", "2")}
    items = [question, first, question, second, {"type": "function_call"}, {"type": "function_call_output"}]
    assert thoughts(ResponsesBody(input=items, reasoning={"context": context})) == list(kept)


def test_a_system_message_is_cleared_once_a_user_message_follows_it():
    question = {"role": "user", "content": "a"}
    first, second = ({"role": "system", "content": text, "clear_at": "next_user_message"} for text in "12")
    messages = CountBody(messages=[question, first, question, second]).chat_request().messages
    assert [message["content"] for message in messages] == ["a", "a", "2"]


def test_the_billing_header_is_dropped_and_what_follows_its_line_is_kept():
    header = "x-anthropic-billing-header: cc_version=2; cch=aaaaa;"
    for system in parts("text", header, "Be brief."), f"{header}\nBe brief.":
        body = CountBody(
            system=system, messages=[{"role": "system", "content": header}, {"role": "user", "content": "a"}]
        )
        assert [message["content"] for message in body.chat_request().messages] == ["Be brief.", "a"]


def test_a_hosted_tools_result_divides_the_assistants_message():
    found = [{"type": "web_search_result", "title": "Zürich", "encrypted_content": "AAAA"}]
    content = [{"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "a"}}]
    content += [{"type": "web_search_tool_result", "tool_use_id": "1", "content": found}, *parts("text", "Mild.")]
    call, result, answer = CountBody(messages=[{"role": "assistant", "content": content}]).chat_request().messages
    assert (call["tool_calls"][0]["id"], result["tool_call_id"], answer["content"]) == ("1", "1", "Mild.")
    assert ("Zürich" in result["content"], "AAAA" in result["content"]) == (True, False)


def test_a_call_of_the_older_functions_protocol_is_a_tool_call_with_its_result():
    messages = [{"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}]
    messages.append({"role": "function", "name": "f", "content": "2"})
    call, result = ChatBody(messages=messages).chat_request().messages
    assert (result["role"], result["tool_call_id"]) == ("tool", call["tool_calls"][0]["id"])
