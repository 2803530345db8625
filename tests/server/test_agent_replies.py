"""The replies and the events of the three protocols. `post` validates each of them strictly against the SDKs' types."""

import json
import os
import signal
import threading

import anthropic
import openai
import pytest
from openai.types.shared import ErrorObject

from relight.server import replies
from relight.server.blocks import BlockWriter
from relight.server.openai.responses.body import ResponsesBody
from tests.support.agent_model import PATCH, SCRIPTS, VOCAB
from tests.support.faults import pid_of
from tests.support.sdk_types import H, M, R, post

WEATHER = {"name": "get_weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
ANSWER = "It is mild in Zürich."
LOGPROBS = ["message.output_text.logprobs"]
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


def ask(route, text, **fields):
    """Make a request with a tool, in a route's own terms."""
    messages = [{"role": "user", "content": text}]
    return {
        H: {"messages": messages, "tools": [{"type": "function", "function": WEATHER}]},
        R: {"input": messages, "tools": [{"type": "function", **WEATHER}]},
        M: {"messages": messages, "tools": [{"name": "get_weather", "input_schema": {}}], "max_tokens": 50},
    }[route] | fields


def respond(server, **body):
    reply = post(server, R, **body)
    return reply[-1]["response"] if body.get("stream") else reply


@BOTH_WAYS
@pytest.mark.parametrize("route", [H, R, M])
def test_reasoning_text_and_a_call_come_whole_or_cut_short(agent_server, route, stream):
    whole = json.dumps(post(agent_server, route, **ask(route, "#weather", stream=stream)), ensure_ascii=False)
    assert all(text in whole for text in ("I need data.", "One moment.", "Zürich"))
    cut = json.dumps(post(agent_server, route, **ask(route, "#weather", stream=stream, max_tokens=2)))
    assert {H: '"length"', R: '"incomplete"', M: '"max_tokens"'}[route] in cut


@BOTH_WAYS
@pytest.mark.parametrize(
    ("script", "tool", "item"),
    [
        ("patch", {"type": "custom", "name": "apply_patch"}, {"type": "custom_tool_call", "input": PATCH}),
        ("shell", {"type": "shell"}, {"type": "shell_call", "action": {"commands": ["ls"]}}),
        ("local", {"type": "local_shell"}, {"action": {"type": "exec", "command": ["ls", "-l"], "env": {}}}),
        ("create", {"type": "apply_patch"}, {"operation": {"type": "create_file", "path": "a.txt", "diff": "+a\n"}}),
    ],
)
def test_a_call_is_an_item_of_its_tools_type_and_goes_back_as_written(agent_server, script, tool, item, stream):
    reply = respond(agent_server, input=f"#{script}", tools=[tool], stream=stream)
    call = reply["output"][-1]
    assert call | item == call
    history = [{"role": "user", "content": "a"}, call]
    [shown] = ResponsesBody(input=history).chat_request().messages[-1]["tool_calls"]
    assert json.dumps(shown["function"], ensure_ascii=False) in SCRIPTS[script][-1]


def test_a_call_that_is_whole_is_completed_even_if_the_reply_is_cut_after_it(agent_server):
    reply = respond(agent_server, **ask(R, "#weather", max_output_tokens=3))
    assert (reply["status"], reply["output"][-1]["status"]) == ("incomplete", "completed")


def test_a_custom_tool_in_chat(agent_server):
    body = ask(H, "#patch", tools=[{"type": "custom", "custom": {"name": "apply_patch"}}])
    [call] = post(agent_server, H, **body)["choices"][0]["message"]["tool_calls"]
    assert (call["type"], call["custom"]) == ("custom", {"name": "apply_patch", "input": PATCH})
    deltas = [chunk["choices"][0]["delta"] for chunk in post(agent_server, H, stream=True, **body)]
    [[call]] = [delta["tool_calls"] for delta in deltas if "tool_calls" in delta]
    assert json.loads(call["function"]["arguments"]) == {"input": PATCH}


def test_allowed_tools_decides_which_tool_a_required_call_is_to(agent_server):
    other = {"type": "function", "name": "other"}
    tools = [{"type": "function", **WEATHER}, other, {"type": "web_search"}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [other]}
    reply = respond(agent_server, input="#exec", tools=tools, tool_choice=choice, parallel_tool_calls=False)
    assert (reply["output"][-1]["name"], reply["tool_choice"], len(reply["tools"])) == ("other", choice, 2)


def test_allowed_tools_keeps_the_model_from_a_call_that_it_would_choose(agent_server):
    parameters = {"type": "object", "properties": {"cmd": {"type": "string"}}}
    tools = [{"type": "function", "name": name, "parameters": parameters} for name in ("exec_command", "other")]

    def calls(allowed):
        choice = {"type": "allowed_tools", "mode": "auto", "tools": [allowed]}
        reply = respond(agent_server, input="#exec", tools=tools, tool_choice=choice, max_output_tokens=200)
        return [item["name"] for item in reply["output"] if item["type"] == "function_call"]

    assert calls(tools[0]) == ["exec_command"]
    assert "exec_command" not in calls(tools[1])


def test_a_call_to_an_unknown_tool_is_a_function_call(agent_server):
    call = respond(agent_server, **ask(R, "#exec"))["output"][-1]
    assert (call["type"], call["name"]) == ("function_call", "exec_command")


def test_the_usage_of_a_response_counts_what_is_read_from_the_cache_and_written_to_it(agent_server):
    first, second = (respond(agent_server, input="A new prompt. " * 9, cache_salt="new")["usage"] for _ in range(2))
    assert first["input_tokens_details"] == {"cached_tokens": 0, "cache_write_tokens": first["input_tokens"]}
    assert sum(second["input_tokens_details"].values()) == second["input_tokens"]
    assert second["input_tokens_details"]["cache_write_tokens"] <= 16


@pytest.mark.parametrize(
    ("route", "budget"),
    [
        (H, {"thinking_token_budget": 1}),
        (R, {"thinking_token_budget": 1}),
        (M, {"thinking": {"type": "enabled", "budget_tokens": 1}}),
    ],
)
def test_a_thinking_budget_cuts_the_reasoning_short(agent_server, route, budget):
    free, limited = (
        json.dumps(post(agent_server, route, **ask(route, "a", max_tokens=4, **each))) for each in ({}, budget)
    )
    assert ("It is mild." in free, "It is mild." in limited) == (True, False)


def test_the_opening_chunk_counts_no_token(agent_server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = post(agent_server, H, **ask(H, "a", stream=True, stream_options=options, max_tokens=1))
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [0, 1, 1]


def test_top_logprobs_of_minus_one_gives_the_whole_vocabulary(agent_server):
    [choice] = post(agent_server, H, **ask(H, "a", logprobs=True, top_logprobs=-1, max_tokens=1))["choices"]
    assert len(choice["logprobs"]["content"][0]["top_logprobs"]) == VOCAB
    for route, fields in (H, {"logprobs": True}), (R, {}):
        error = agent_server.http.post(route, json=ask(route, "a", top_logprobs=VOCAB + 1, **fields)).json()["error"]
        assert error["param"] == "top_logprobs"


@pytest.mark.parametrize(
    ("text", "fields", "tokens"),
    [
        ("a", {}, SCRIPTS["answer"][2:]),  # The reasoning has the same words, and one token lies in both.
        ("a", {"stop": [" is mild in B", "Zür"]}, SCRIPTS["answer"][2:]),
        ("a", {"stop": [" in Z"]}, SCRIPTS["answer"][2:4]),
        ("#weather", {}, ["One moment.\n"]),
    ],
)
def test_a_response_has_the_logprobs_of_its_text_alone(agent_server, text, fields, tokens):
    body = ask(R, text, include=LOGPROBS, top_logprobs=2, **fields)
    [part] = respond(agent_server, **body)["output"][1]["content"]
    assert [entry["token"] for entry in part["logprobs"]] == tokens
    assert [len(entry["top_logprobs"]) for entry in part["logprobs"]] == [2] * len(tokens)
    events = post(agent_server, R, stream=True, **body)
    assert events[-1]["response"]["output"][1]["content"] == [part]
    for name in "response.output_text.delta", "response.output_text.done":
        streamed = [entry for event in events if event["type"] == name for entry in event["logprobs"]]
        assert [(each["token"], each["logprob"]) for each in streamed] == [
            (each["token"], each["logprob"]) for each in part["logprobs"]
        ]


def test_the_logprobs_of_a_character_in_several_tokens_are_all_there(agent_server):
    body = {"input": "a", "include": LOGPROBS, "structured_outputs": {"choice": ["€5"]}, "max_output_tokens": 20}
    body["logit_bias"] = {agent_server.llm.tokenizer.encode("€", add_special_tokens=False)[0]: 100}
    [part] = respond(agent_server, **body)["output"][-1]["content"]
    assert len(part["logprobs"]) == 4
    assert bytes(byte for entry in part["logprobs"] for byte in entry["bytes"]).decode() == part["text"] == "€5"


@pytest.mark.parametrize(("route", "event"), [(R, "response.in_progress"), (M, "ping")])
def test_a_silent_stream_is_kept_alive_with_events(agent_server, monkeypatch, route, event):
    monkeypatch.setattr(replies, "KEEP_ALIVE_INTERVAL", 0.02)
    engine = pid_of(agent_server.llm, "engine")
    os.kill(engine, signal.SIGSTOP)
    threading.Timer(0.4, os.kill, (engine, signal.SIGCONT)).start()
    kinds = [each["type"] for each in post(agent_server, route, **ask(route, "#weather", stream=True))]
    assert kinds[1:3] == [event, event]
    assert kinds.count({R: "response.created", M: "message_start"}[route]) == 1


def test_the_sdks_build_a_reply_from_a_stream_with_a_keep_alive_after_each_delta(agent_server, monkeypatch):
    def with_keep_alives(writer, index, output):
        for event in chunks(writer, index, output):
            yield event
            if event["type"].endswith("delta"):
                keep_alives.append(b"".join(writer.keep_alive()))
                yield json.loads(keep_alives[-1].partition(b"data: ")[2])

    chunks, keep_alives = BlockWriter.chunks, []
    monkeypatch.setattr(BlockWriter, "chunks", with_keep_alives)
    client = openai.OpenAI(base_url=f"{agent_server.url}/v1", api_key="one")
    with client, client.responses.stream(model="tiny", input="a") as stream:
        assert stream.get_final_response().output_text == ANSWER
    assert json.dumps(ANSWER, ensure_ascii=False).encode() in keep_alives[-1]
    client = anthropic.Anthropic(base_url=agent_server.url, api_key="one")
    with client, client.messages.stream(model="tiny", **ask(M, "a")) as stream:
        assert stream.get_final_text() == ANSWER
    assert b'"delta":{"type":"text_delta","text":""}' in keep_alives[-1]


@pytest.mark.parametrize(("route", "ending"), [(R, ["response.failed", "error"]), (M, ["error"])])
def test_a_stream_that_fails_ends_with_valid_events(agent_server, monkeypatch, route, ending):
    monkeypatch.setattr(replies.Generation, "_word", lambda *_: 1 / 0)
    events = post(agent_server, route, **ask(route, "a", stream=True))
    assert [event["type"] for event in events[-len(ending) :]] == ending


def test_an_error_of_responses_has_a_string_for_its_code(agent_server):
    error = agent_server.http.post(R, json={"input": "a", "top_p": 2}).json()["error"]
    assert ErrorObject.model_validate(error, strict=True).code == "400"
