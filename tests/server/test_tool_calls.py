"""Reasoning and tool calls, from a model that recites them, through the official clients."""

import json

import anthropic
import openai
import pytest

from tests.support.schemas import check_json, closed
from tests.support.scripted import THOUGHT, template

ASK = [{"role": "user", "content": "Hello"}]
CITY = closed(city={"enum": ["Bern", "Zürich }"]})
FUNCTIONS = [{"name": "weather", "parameters": CITY}, {"name": "time"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CALLS = [("weather", {"city": "Zürich }"}), ("time", {})]


@pytest.fixture(scope="module")
def client(scripted):
    http = openai.DefaultHttpxClient(verify=scripted.trust, trust_env=False)
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="two", http_client=http, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def claude(scripted):
    http = anthropic.DefaultHttpxClient(verify=scripted.trust, trust_env=False)
    with anthropic.Anthropic(base_url=scripted.url, api_key="two", http_client=http, max_retries=0) as client:
        yield client


def both_ways(client, script, **request):
    """The reasoning, the content, the calls and the finish reason, which a stream must agree on."""
    request = {"model": "", "messages": ASK, "extra_body": {"chat_template": template(script)}} | request
    [plain] = client.chat.completions.create(**request).choices
    with client.chat.completions.stream(**request) as stream:
        [streamed] = stream.until_done().current_completion_snapshot.choices
    found = []
    for choice in plain, streamed:
        message, calls = choice.message, choice.message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls)
        named = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        found.append((getattr(message, "reasoning", None), message.content or None, named, choice.finish_reason))
    assert found[0] == found[1]
    return found[0]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("hermes", ("Two cities.", "One moment.", CALLS)),
        ("llama", (None, None, CALLS[:1])),
        ("mistral", (None, None, CALLS)),
    ],
)
def test_each_format_plain_and_streamed(client, script, expected):
    assert both_ways(client, script, tools=TOOLS) == (*expected, "tool_calls")


def test_only_a_calls_first_delta_has_its_id_type_and_name(scripted):
    chunks = scripted.chat(tools=TOOLS, stream=True)
    deltas = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    for index in 0, 1:
        first, *later = (delta for delta in deltas if delta["index"] == index)
        assert (first.keys(), first["function"].keys()) == ({"index", "id", "type", "function"}, {"name", "arguments"})
        assert all((each.keys(), each["function"].keys()) == ({"index", "function"}, {"arguments"}) for each in later)


def test_the_choices_about_tools(client):
    assert both_ways(client, "mistral", tools=TOOLS, parallel_tool_calls=False) == (None, None, CALLS[:1], "tool_calls")
    _, content, calls, reason = both_ways(client, "llama", tools=TOOLS, tool_choice="none")
    assert (json.loads(content)["name"], calls, reason) == ("weather", [], "stop")


def test_a_call_that_is_cut_short_is_text_and_ends_with_length(scripted):
    [choice] = scripted.chat(tools=TOOLS, max_tokens=8)["choices"]
    assert choice["message"]["content"] == 'One moment.\n<tool_call>\n{"name": "weather", "arguments": {"ci'
    assert ("tool_calls" in choice["message"], choice["finish_reason"]) == (False, "length")


def test_a_call_that_a_stop_string_cuts_is_not_reported_as_made(scripted):
    assert scripted.chat(tools=TOOLS, stop="Zü")["choices"][0]["finish_reason"] == "stop"
    reply = scripted.post("/v1/responses", input="a", tools=[{"type": "function", "name": "weather"}], stop="Zü")
    assert [item["type"] for item in reply["output"]] == ["reasoning", "message"]


@pytest.mark.parametrize("limit", [4, 8, 10, 11])
def test_only_the_last_item_of_a_response_that_is_cut_is_incomplete(client, limit):
    request = {"model": "", "input": "a", "tools": [{"type": "function"} | each for each in FUNCTIONS]}
    events = client.responses.create(**request, max_output_tokens=limit, stream=True)
    *earlier, last = (event.item for event in events if event.type == "response.output_item.done")
    assert {item.status for item in earlier} == {"completed"}
    assert last.status == "incomplete" or last.type == "function_call"


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (["then", "\n"], ("Well then.", "Done now.")),
        (["l t", " now"], ("Well then.", "Done")),
        (["</think>"], ("Well then.", None)),
    ],
)
def test_stop_strings_apply_to_the_answer_unless_they_name_a_marker(client, stop, expected):
    assert both_ways(client, "thinker", stop=stop) == (*expected, [], "stop")


@pytest.mark.parametrize(
    ("stop", "stop_reason"),
    [("[TOOL_CALLS]", "[TOOL_CALLS]"), ("[TOOL_CALLS] [", "[TOOL_CALLS] ["), ("[TOOL_CALLS]!", None)],
)
def test_a_stop_string_may_name_a_special_token_that_the_text_leaves_out(scripted, stop, stop_reason):
    [plain], [choice] = (scripted.complete("<|3|>", stop=each, temperature=0)["choices"] for each in (None, stop))
    assert plain["text"].startswith(' [{"name"')
    assert (choice["text"], choice["stop_reason"]) == ("" if stop_reason else plain["text"], stop_reason)


def test_a_thought_may_be_continued_or_left_out(scripted):
    begun = [*ASK, {"role": "assistant", "content": "<|1|><think>\nTwo "}]
    request = {"messages": begun, "continue_final_message": True, "add_generation_prompt": False}
    request["chat_template"] = "{% for m in messages %}{{ m.content }}" + THOUGHT + "{% endfor %}"
    assert scripted.chat(**request)["choices"][0]["message"]["reasoning"] == "cities."
    message = scripted.chat(tools=TOOLS, include_reasoning=False)["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (None, "One moment.")


def test_reasoning_that_the_template_began_is_split_off_and_the_answer_is_shaped_after_it(client):
    assert both_ways(client, "thinker") == ("Well then.", "Done now.", [], "stop")
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    reasoning, content, _, _ = both_ways(client, "thinker", response_format=shape, seed=1, temperature=0.01)
    assert reasoning == "Well then."
    check_json(content, CITY)


@pytest.mark.parametrize("named", [False, True])
def test_a_model_with_no_notion_of_tools_is_made_to_call_one(server, named):
    choice = {"type": "function", "function": {"name": "weather"}} if named else "required"
    reply = server.chat(tools=TOOLS, tool_choice=choice, n=8, seed=0, max_tokens=500, logit_bias={2: 5})
    for each in reply["choices"]:
        assert (each["message"]["content"], each["finish_reason"]) == (None, "stop" if named else "tool_calls")
    calls = [call["function"] for each in reply["choices"] for call in each["message"]["tool_calls"]]
    assert {call["name"] for call in calls} == ({"weather"} if named else {"weather", "time"})
    for call in calls:
        check_json(call["arguments"], CITY if call["name"] == "weather" else closed())


def test_tools_in_an_unknown_format_cannot_be_left_to_the_model(scripted):
    body = {"messages": ASK, "tools": TOOLS, "chat_template": "{{ tools }}"}
    assert "--tool-call-parser" in scripted.http.post("/v1/chat/completions", json=body).json()["message"]


def test_responses(client):
    request = {"model": "", "input": "Hello", "tools": [{"type": "function"} | each for each in FUNCTIONS]}
    with client.responses.stream(**request) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert "".join(deltas) == '{"city": "Zürich }"}{}'
    for response in client.responses.create(**request), streamed:
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Two cities.", "One moment.")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


def test_messages(claude):
    tools = [{"name": each["name"], "input_schema": each.get("parameters", {})} for each in FUNCTIONS]
    request = {"model": "", "messages": ASK, "tools": tools, "max_tokens": 99}
    with claude.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    for message in claude.messages.create(**request), streamed:
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("Two cities.", "One moment.", "tool_use")
        assert [(call.name, call.input) for call in calls] == CALLS
