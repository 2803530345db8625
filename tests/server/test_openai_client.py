"""The official client against the README's `make serve`, which runs SmolLM2."""

from pathlib import Path

import openai
import pytest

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
