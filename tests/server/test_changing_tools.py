"""Tools that a conversation finds, adds or removes are described in its history, and the list at its top stays."""

import pytest
from pydantic import ValidationError

from relight import InvalidRequestError
from relight.server import toolbox
from relight.server.anthropic.body import CountBody
from relight.server.errors import describe
from relight.server.openai.chat_body import ChatBody
from relight.server.openai.responses.body import ResponsesBody

QUESTION = {"role": "user", "content": "Hello"}
SEARCH = {"type": "tool_search", "execution": "client"}


def function(name, **fields):
    return {"type": "function", "name": name, "description": f"About {name}."} | fields


def anthropic_tool(name, **fields):
    return {"name": name, "description": f"About {name}.", "input_schema": {"type": "object"}} | fields


def names(functions):
    return [each["name"] for each in functions]


def test_a_deferred_tool_is_described_where_a_search_first_finds_it():
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "late"}]}
    tools = [anthropic_tool("late", defer_loading=True), anthropic_tool("ToolSearch")]
    chat = CountBody(messages=[QUESTION, *[{"role": "user", "content": [found]}] * 2], tools=tools).chat_request()
    assert (names(chat.listed), names(chat.functions)) == (["ToolSearch"], ["late", "ToolSearch"])
    assert ["About late." in message["content"] for message in chat.messages] == [False, True, False]


@pytest.mark.parametrize("other", [function("f"), {"type": "tool_search"}], ids=["no search", "hosted search"])
def test_a_deferred_tool_that_nothing_can_find_is_listed_from_the_start(other):
    chat = ResponsesBody(input="a", tools=[function("late", defer_loading=True), other]).chat_request()
    assert names(chat.listed)[0] == "late"


def test_a_reference_to_a_tool_that_the_client_has_dropped_is_shown_as_text():
    message = {"role": "user", "content": [{"type": "tool_reference", "tool_name": "gone"}]}
    assert CountBody(messages=[message]).chat_request().messages[0]["content"] == "The tool gone is not available."


def test_the_first_tools_of_a_conversation_are_listed_even_if_an_item_brings_them():
    first, second = ({"type": "additional_tools", "role": "developer", "tools": [function(name)]} for name in "fg")
    chat = ResponsesBody(input=[first, QUESTION, second]).chat_request()
    assert (names(chat.listed), names(chat.functions)) == (["f"], ["f", "g"])
    assert ["About" in message["content"] for message in chat.messages] == [False, False, True]


@pytest.mark.parametrize(
    ("update", "allowed"),
    [
        ({"remove": [{"type": "function", "name": "f"}]}, ["ns__g", "ns__h"]),
        ({"remove": [{"type": "namespace", "name": "ns"}, {"type": "web_search"}]}, ["f"]),
        ({"replace": [{"reference": {"type": "function", "name": "h", "namespace": "ns"}}]}, ["ns__h"]),
        ({"replace": [{"definition": function("new")}]}, ["new"]),
        ({"replace": []}, []),
    ],
)
def test_a_removed_tool_stays_in_the_list_and_cannot_be_called(update, allowed):
    tools = [function("f"), {"type": "namespace", "name": "ns", "tools": [function("g"), function("h")]}]
    chat = ResponsesBody(
        input=[QUESTION, {"type": "configuration_update", "tools": update}], tools=tools
    ).chat_request()
    assert (names(chat.listed), chat.allowed) == (["f", "ns__g", "ns__h"], allowed)
    assert "no longer available" in chat.messages[-1]["content"]


def test_a_new_definition_is_the_one_that_is_called_and_the_list_keeps_the_old():
    addition = {"type": "tool_definition", "definition": anthropic_tool("f", description="New.")}
    system = {"role": "system", "content": [{"type": "tool_addition", "tool": addition}]}
    chat = CountBody(messages=[QUESTION, system], tools=[anthropic_tool("f")]).chat_request()
    assert [functions[0]["description"] for functions in (chat.listed, chat.functions)] == ["About f.", "New."]


def test_a_tool_without_a_name_is_refused_at_the_place_that_adds_it():
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": anthropic_tool("")}}
    with pytest.raises(ValidationError, match=r"messages\.0\..*\.name\n"):
        CountBody(messages=[{"role": "system", "content": [addition]}])
    for tool in function(""), {"type": "custom", "name": ""}:
        with pytest.raises(ValidationError, match=r"input\..*\.name\n"):
            ResponsesBody(input=[{"type": "additional_tools", "role": "developer", "tools": [tool]}])


def test_the_latest_update_sets_the_effort_and_the_format():
    updates = [{"reasoning": {"effort": "low"}, "text": {"format": {"type": "json_object"}}}]
    updates.append({"reasoning": {"effort": "high"}})
    body = ResponsesBody(input=[QUESTION, *({"type": "configuration_update"} | each for each in updates)])
    assert body.chat_request().variables == {"reasoning_effort": "high"}
    assert body.sampling_params({}).structured_outputs.json_object


def test_allowed_tools_leaves_every_tool_in_the_prompt():
    tools = [
        function("f"),
        {"type": "custom", "name": "c"},
        {"type": "namespace", "name": "ns", "tools": [function("g")]},
    ]
    chosen = [{"type": "custom", "name": "c"}, {"type": "namespace", "name": "ns"}, {"type": "web_search"}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": chosen}
    chat = ResponsesBody(input="a", tools=tools, tool_choice=choice).chat_request()
    assert (names(chat.listed), chat.allowed, chat.choice) == (["f", "c", "ns__g"], ["c", "ns__g"], "required")

    tools = [{"function": {"name": "f"}}, {"type": "custom", "custom": {"name": "c"}}]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[1:]}}
    chat = ChatBody(messages=[QUESTION], tools=tools, tool_choice=choice).chat_request()
    assert (names(chat.functions), chat.allowed, chat.choice) == (["f", "c"], ["c"], "auto")


REMOVAL = {"type": "configuration_update", "tools": {"remove": [{"type": "function", "name": "f"}]}}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}


@pytest.mark.parametrize(
    ("body", "fields", "message"),
    [
        (
            ResponsesBody,
            {"tool_choice": {"type": "web_search_preview"}},
            "tool_choice.type: 'web_search_preview' is not",
        ),
        (CountBody, {"tools": [WEB_SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "the hosted tool"),
        (ResponsesBody, {"tools": [function("f")] * 2}, "no two tools have the same name, got 'f'"),
        (ResponsesBody, {"tools": [{"type": "x\n"}]}, "tools[0].type: 'x\\n' is unknown; the types here are function"),
        (CountBody, {"messages": [{"role": "user"}]}, "messages[0].content: Field required"),
        (ChatBody, {"messages": [{"function_call": {}, "tool_calls": [{}]}]}, "both function_call and tool_calls"),
        (ResponsesBody, {"input": [REMOVAL] * 4}, "added or removed at most 3 times"),
        (
            ResponsesBody,
            {"input": [REMOVAL], "tools": [function("f")], "tool_choice": {"type": "function", "name": "f"}},
            "'f', which has been removed",
        ),
    ],
)
def test_a_refusal_names_its_cause(monkeypatch, body, fields, message):
    monkeypatch.setattr(toolbox, "MAX_TOOL_CHANGES", 3)
    with pytest.raises((ValidationError, InvalidRequestError)) as raised:
        body.model_validate({"input" if body is ResponsesBody else "messages": [QUESTION]} | fields).chat_request()
    assert message in describe(raised.value, "")[1]["message"]
