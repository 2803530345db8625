"""How long a reply may be, what it may cost, and how it is sent."""

import asyncio
import json
import os
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anthropic
import openai
import pytest
from msgspec.structs import replace

from relight import CompletionOutput, RequestOutput, SamplingParams
from relight.front.checkpoint.generation import read_generation_config
from relight.server import replies
from relight.server.encoding import json_pieces
from relight.server.openai.completions import CompletionWriter
from relight.server.openai.completions_body import CompletionBody
from relight.server.options import ServerOptions
from relight.server.reply_size import fitting_max_tokens
from relight.server.served import ServedModel
from tests.support.checkpoints import ids
from tests.support.faults import pid_of
from tests.support.in_process import serving
from tests.support.processes import wait_until

C, H = "/v1/completions", "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
MAX_REPLY_BYTES = 4 * 2**20


@pytest.fixture(scope="module")
def server(tiny):
    options = ServerOptions(max_reply_bytes=MAX_REPLY_BYTES)
    with serving(tiny, options, kv_cache_tokens=4096, override_generation_config={"max_new_tokens": 60}) as served:
        yield served


@pytest.mark.parametrize(("asked", "expected"), [(90, 60), (30, 30)])
def test_the_operators_max_new_tokens_caps_every_route(server, asked, expected):
    def usage(route, **body):
        return server.http.post(route, json=body | {"max_tokens": asked, "ignore_eos": True}).json()

    assert usage(C, prompt="a")["usage"]["completion_tokens"] == expected
    assert usage(H, **HELLO)["usage"]["completion_tokens"] == expected
    assert usage("/v1/responses", input="a")["usage"]["output_tokens"] == expected
    assert usage("/v1/messages", **HELLO)["usage"]["output_tokens"] == expected
    assert len(usage("/generate", prompt="a")["timestamps"]) == expected


def test_the_models_own_max_new_tokens_is_only_a_default(server, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 7}')
    spec = replace(server.llm.spec, folder=str(tmp_path))
    own, named = read_generation_config(spec), read_generation_config(server.llm.spec, str(tmp_path))
    assert (own.max_tokens, own.max_tokens_cap, named.max_tokens_cap) == (7, None, 7)


def test_a_silent_stream_gets_comments_that_the_official_clients_skip(server, monkeypatch):
    monkeypatch.setattr(replies, "KEEP_ALIVE_INTERVAL", 0.05)
    engine, request = pid_of(server.llm, "engine"), {"model": "tiny", "max_tokens": 5, **HELLO}

    def after_a_silence(call):
        os.kill(engine, signal.SIGSTOP)
        threading.Timer(0.6, os.kill, (engine, signal.SIGCONT)).start()
        return call()

    text = after_a_silence(lambda: server.http.post(H, json=request | {"stream": True}).text)
    assert text.startswith(": keep-alive\n\n: keep-alive\n\n")
    assert text.endswith("data: [DONE]\n\n")
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        chunks = after_a_silence(lambda: list(client.chat.completions.create(stream=True, **request)))
    assert chunks[-1].choices[0].finish_reason
    with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
        events = after_a_silence(lambda: list(client.messages.create(stream=True, **request)))
    assert (events[0].type, events[-1].type) == ("message_start", "message_stop")


def test_scoring_takes_little_memory_and_its_reply_is_sent_in_pieces(server):
    body = {"prompt": [ids(1000, number) for number in range(4)], "echo": True, "logprobs": 20, "max_tokens": 0}
    content, size = json.dumps(body), 0
    tracemalloc.start()
    try:
        with server.http.stream("POST", C, content=content, headers={"content-type": "application/json"}) as response:
            size = sum(map(len, response.iter_bytes()))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * 2**20
    assert (response.status_code, response.headers["transfer-encoding"], size > 2**20) == (200, "chunked", True)
    choices = server.http.post(C, json=body).json()["choices"]
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [1000] * 4
    assert "content-length" in server.http.post(C, json={"prompt": "a", "logprobs": 2}).headers


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"prompt": [ids(1000)] * 30, "echo": True, "logprobs": 20, "max_tokens": 0}, "logprobs"),
        ({"prompt": [ids(1000)] * 30, "prompt_logprobs": 20}, "prompt_logprobs"),
        ({"prompt": "a", "n": 1000, "max_tokens": 60}, "max_tokens"),
    ],
)
def test_a_reply_that_could_take_too_much_memory_is_refused_before_anything_runs(server, body, param):
    before = server.llm.status()["computed_tokens"]
    error = server.http.post(C, json=body).json()["error"]
    assert (error["code"], error["param"], "the limit is 4 MiB" in error["message"]) == (400, param, True)
    assert server.llm.status()["computed_tokens"] == before


def test_a_request_with_no_limit_of_its_own_gets_what_can_be_held():
    def fitted(**params):
        return fitting_max_tokens(SamplingParams(max_tokens=None, **params), 2**17, 2**17, 2**29)

    assert fitted() == fitted(n=8, logprobs=20) == 2**17
    assert (fitted(n=1024), fitted(logprobs=-1)) == (6553, 511)


def test_scored_requests_and_large_bodies_share_budgets_that_small_ones_never_need(server):
    limiter = server.limiter
    with limiter.score_bytes.hold(2 * MAX_REPLY_BYTES), limiter.body_bytes.hold(16 * limiter.options.max_body_bytes):
        assert server.http.post(C, json={"prompt": "a"}).status_code == 200
        assert "bytes of prompt logprobs" in server.http.post(C, json={"prompt": "a", "prompt_logprobs": 1}).text
        assert "bytes of request bodies" in server.http.post(C, json={"prompt": "a", "user": "u" * 2**17}).text
    assert server.http.post(C, json={"prompt": "a", "user": "u" * 2**17, "prompt_logprobs": 1}).status_code == 200
    wait_until(lambda: limiter.score_bytes.held == limiter.body_bytes.held == 0)


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/tokenize", {"prompt": "a." * 8_000_000}, "too long to tokenize: its text has 16000000 bytes"),
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "a." * 8_000_000}]}, "too long"),
        ("/detokenize", {"tokens": [5] * 300_000}, "at most 262144 entries"),
    ],
    ids=["tokenize", "count_tokens", "detokenize"],
)
def test_more_than_can_be_tokenized_is_refused(server, route, body, words):
    response = server.http.post(route, json=body)
    assert (response.status_code, words in response.text) == (400, True)


def test_an_iterator_is_encoded_as_a_list_and_only_as_it_is_read():
    made = []

    def rows(count):
        for number in range(count):
            made.append(number)
            yield {"text": "\0[", "inner": iter(range(number % 20)), "none": iter(())}

    pieces = iter(json_pieces({"first": rows(100), "second": [iter([iter("ab")]), 1]}))
    head = b"".join(next(pieces) for _ in range(5))
    assert len(made) < 50
    expected = [{"text": "\0[", "inner": list(range(number % 20)), "none": []} for number in range(100)]
    assert json.loads(head + b"".join(pieces)) == {"first": expected, "second": [[["a", "b"]], 1]}


def test_echoed_prompts_are_made_only_as_they_are_sent(server):
    body, prompt = CompletionBody(prompt="a", n=1000, echo=True), "😀" + "7" * 100_000
    writer = CompletionWriter(body, ServedModel(server.llm, ["tiny"], server.limiter), SamplingParams())
    writer.note_prompts([SimpleNamespace(prompt=prompt, prompt_ids=[5])])
    samples = [CompletionOutput(index, "x", [5], 0.0, None, "length") for index in range(1000)]
    output = RequestOutput("r", prompt, [5], None, samples, True, None, 0)
    tracemalloc.start()
    try:
        size = sum(map(len, json_pieces(writer.whole([output]))))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (size > 100_000_000, peak < 5_000_000) == (True, True)


def test_an_id_that_every_chunk_would_repeat_is_limited(server):
    response = server.http.post(C, json={"prompt": "a"}, headers={"x-request-id": "a" * 2000})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "X-Request-Id")


def test_the_first_requests_of_a_burst_are_submitted_before_the_last_are_started(tiny, monkeypatch):
    events, size = [], 96

    def all_at_once(app):
        gate = asyncio.Barrier(size)

        async def gated(scope, receive, send):
            unread = [await receive()]
            await gate.wait()

            async def replay():
                return unread.pop() if unread else await receive()

            await app(scope, replay, send)

        return gated

    def noting(name):
        method = getattr(ServedModel, name)
        monkeypatch.setattr(ServedModel, name, lambda *args: events.append(name) or method(*args))

    noting("generate")
    noting("_submit")
    body = {"prompt": "a", "max_tokens": 8, "ignore_eos": True, "temperature": 0, "stream": True}
    with serving(tiny, wrap=all_at_once) as served, ThreadPoolExecutor(size) as pool:
        texts = list(pool.map(lambda _: served.http.post(C, json=body).text, range(size)))
        assert not served.limiter.in_burst
    assert all(text.endswith("[DONE]\n\n") for text in texts)
    assert events.index("_submit") < size
