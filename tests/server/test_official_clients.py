"""OpenAI's and Anthropic's clients against the README's `make serve`, which runs SmolLM2."""

from pathlib import Path
from typing import Literal

import anthropic
import openai
import pytest
from pydantic import BaseModel, Field

from tests.support.checkpoints import SMOL, ids
from tests.support.processes import Server, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

ROOT = Path(__file__).parents[2]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def served():
    arguments = "ARGS=--port 0 --device cpu"
    with Server(command=["make", "serve", arguments], cwd=ROOT, env={"MAKEFLAGS": "", "MODEL": SMOL}) as server:
        yield server


@pytest.fixture(scope="module")
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def complete_both_ways(client, **request):
    request |= {"model": SMOL, "temperature": 0}
    [plain] = client.completions.create(**request).choices
    chunks = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == plain.text
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [plain.finish_reason]
    return plain


def test_chat_plain_and_streamed(client):
    assert [model.id for model in client.models.list()] == [SMOL]
    plain = client.chat.completions.create(model=SMOL, messages=QUESTION, temperature=0, max_tokens=300)
    assert "Paris" in plain.choices[0].message.content
    assert plain.choices[0].finish_reason == "stop"

    usage = {"include_usage": True}
    with client.chat.completions.stream(model=SMOL, messages=QUESTION, temperature=0, stream_options=usage) as stream:
        streamed = stream.get_final_completion()
    message = streamed.choices[0].message
    assert (message.role, message.content) == ("assistant", plain.choices[0].message.content)
    assert streamed.usage.total_tokens == plain.usage.total_tokens


def test_chat_with_multi_byte_text_and_a_stop_string(client):
    messages = [{"role": "user", "content": "Repeat this: 你好世界你好世界"}]
    request = {"model": SMOL, "messages": messages, "temperature": 0, "max_tokens": 30, "stop": "界你"}
    [plain] = client.chat.completions.create(**request).choices
    chunks = client.chat.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == plain.message.content == "你好世"


def test_joined_chunks_equal_the_reply_wherever_it_ends_in_a_character(client):
    texts = [complete_both_ways(client, prompt="雪🦊" * 4, max_tokens=count).text for count in range(1, 13)]
    assert texts[-1].startswith("雪🦊雪")
    assert any(text.endswith("\ufffd") for text in texts)
    assert not any("\ufffd" in text[:-1] for text in texts)


@pytest.mark.parametrize(
    ("stop", "max_tokens", "text", "reason"),
    [
        ("five, si", 16, " four, ", "stop"),
        ("five, zz", 6, " four, five, six,", "length"),
        ("five, zz", 4, " four, five,", "length"),
    ],
)
def test_nothing_of_a_stop_is_streamed_and_a_partial_match_is_released(client, stop, max_tokens, text, reason):
    choice = complete_both_ways(client, prompt="one, two, three,", stop=[stop], max_tokens=max_tokens)
    assert (choice.text, choice.finish_reason) == (text, reason)


def test_an_error_reaches_the_client_whole(client):
    with pytest.raises(openai.BadRequestError, match=r"maximum context length is 8192 .* 9000") as caught:
        client.completions.create(model=SMOL, prompt=ids(9000))
    assert (caught.value.param, caught.value.code) == ("prompt", "context_length_exceeded")
    with pytest.raises(openai.NotFoundError, match="'other' does not exist"):
        client.chat.completions.create(model="other", messages=QUESTION)


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "plain"])
def test_a_disconnect_frees_its_blocks(served, client, stream):
    # Left to run, this would take many minutes.
    endless = {"model": SMOL, "messages": QUESTION, "max_tokens": 8000, "extra_body": {"ignore_eos": True}}
    if stream:
        with client.chat.completions.create(**endless, stream=True) as chunks:
            next(chunks)
            assert served.status()["kv"]["held_tokens"] > 0
    else:
        with pytest.raises(openai.APITimeoutError):
            client.chat.completions.create(**endless, timeout=1)
    wait_until(served.idle, 10)


class Capital(BaseModel):
    city: Literal["Rome", "Paris", "Oslo"]
    millions: int | None = Field(ge=0, le=20)


class Weather(BaseModel):
    """The weather in a city."""

    city: Literal["Rome", "Paris", "Oslo"]


GREEDY = {"model": SMOL, "temperature": 0}
WEATHER = [{"role": "user", "content": "What is the weather in Paris?"}]


def test_parse_plain_and_streamed(client):
    request = GREEDY | {"messages": QUESTION, "response_format": Capital, "max_tokens": 60}
    parsed = client.chat.completions.parse(**request).choices[0].message.parsed
    with client.chat.completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    assert parsed.city == "Paris"


def test_a_tool_is_called_and_its_result_is_used(client):
    request = GREEDY | {"tools": [openai.pydantic_function_tool(Weather)], "max_tokens": 60}
    forced = request | {"messages": WEATHER, "tool_choice": "required", "parallel_tool_calls": False}
    [choice] = client.chat.completions.parse(**forced).choices
    with client.chat.completions.stream(**forced) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    [call] = choice.message.tool_calls
    assert call.function.parsed_arguments == streamed.function.parsed_arguments == Weather(city="Paris")
    assert choice.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is snowing in Paris."}
    history = [*WEATHER, choice.message.model_dump(), result]
    reply = client.chat.completions.create(**request, messages=history, tool_choice="none")
    assert "snow" in reply.choices[0].message.content


def test_responses_plain_streamed_and_parsed(client):
    request = GREEDY | {"input": QUESTION[0]["content"], "instructions": "Be brief."}
    plain = client.responses.create(**request)
    with client.responses.stream(**request) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    assert "Paris" in plain.output_text
    assert "".join(deltas) == streamed.output_text == plain.output_text
    assert (plain.status, streamed.usage.total_tokens) == ("completed", plain.usage.total_tokens)
    assert client.responses.parse(**request, text_format=Capital).output_parsed.city == "Paris"
    with client.responses.stream(**request, max_output_tokens=2) as stream:
        cut = stream.get_final_response()
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        2,
    )


def test_responses_with_a_tool(client):
    tool = {"type": "function", "name": "weather", "parameters": Weather.model_json_schema()}
    named = {"type": "function", "name": "weather"}
    [call] = client.responses.create(**GREEDY, input=WEATHER, tools=[tool], tool_choice=named).output
    assert Weather.model_validate_json(call.arguments).city == "Paris"
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "It is snowing in Paris."}
    assert "snow" in client.responses.create(**GREEDY, input=[*WEATHER, call, result], max_output_tokens=60).output_text


@pytest.fixture(scope="module")
def claude(served):
    with anthropic.Anthropic(base_url=served.url, api_key="unused", max_retries=0) as client:
        yield client


MESSAGE = {"model": SMOL, "messages": QUESTION, "max_tokens": 60, "extra_body": {"temperature": 0}}


def test_messages_plain_streamed_counted_and_parsed(claude):
    plain = claude.messages.create(**MESSAGE, system="Be brief.")
    with claude.messages.stream(**MESSAGE, system="Be brief.") as stream:
        text, streamed = "".join(stream.text_stream), stream.get_final_message()
    assert "Paris" in text
    assert (plain.content[0].text, plain.stop_reason) == (text, "end_turn")
    assert plain.usage.output_tokens == streamed.usage.output_tokens
    counted = claude.messages.count_tokens(model=SMOL, messages=QUESTION, system="Be brief.")
    for usage in plain.usage, streamed.usage:
        assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    assert claude.messages.parse(**MESSAGE, output_format=Weather).parsed_output.city == "Paris"


def test_messages_that_are_begun_stopped_cut_or_refused(claude):
    begun = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    stopped = claude.messages.create(**MESSAGE | {"messages": begun}, stop_sequences=["."])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (" Paris", "stop_sequence", ".")
    assert claude.messages.create(**MESSAGE | {"max_tokens": 1}).stop_reason == "max_tokens"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.create(**MESSAGE | {"model": "other"})


def test_messages_with_a_tool(claude):
    tools = [{"name": "weather", "input_schema": Weather.model_json_schema()}]
    request = MESSAGE | {"messages": WEATHER, "tools": tools, "tool_choice": {"type": "tool", "name": "weather"}}
    with claude.messages.stream(**request) as stream:
        message = stream.get_final_message()
    assert (message.content[0].input["city"], message.stop_reason) == ("Paris", "tool_use")


def test_scores_are_as_lm_eval_needs_them(client, smol_oracle):
    prompt = ids(12)
    [choice] = client.completions.create(**GREEDY, prompt=[prompt], max_tokens=1, logprobs=1, echo=True).choices
    scores, top = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
    assert (len(scores), scores[0], scores[-1]) == (13, None, max(top[-1].values()))
    expected = smol_oracle.logprobs(prompt[:1], prompt[1:])[range(11), prompt[1:]]
    assert scores[1:-1] == pytest.approx(expected.tolist(), abs=1e-3)
