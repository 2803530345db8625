"""An exception at any stage of one request's path ends that request at most. The server runs in this process."""

import contextvars
import functools
import inspect
import random
import sys

import httpx
import pytest

from relight.core.packing import RecordPacker
from relight.front.dispatch.backlog import Backlog
from relight.front.dispatch.dispatcher import Dispatcher
from relight.front.dispatch.stats import Stats
from relight.front.inputs.processor import InputProcessor, PendingRequest
from relight.front.outputs.beams import BeamSearchState
from relight.front.outputs.logprobs import FlatLogprobs
from relight.front.outputs.sample_text import SampleText
from relight.front.outputs.state import RequestState, SampleState
from relight.front.outputs.stream import Stream
from relight.front.request import Request, Sample
from relight.server import limiter, replies, reply_size
from relight.server.body import SamplingBody
from relight.server.chat_request import ChatRequest
from relight.server.limiter import LimiterMiddleware
from relight.server.openai.chat import ChatWriter
from relight.server.openai.completions import CompletionWriter
from relight.server.openai.responses.writer import ResponsesWriter
from relight.text.chat import CheckedConversation
from relight.text.detokenizer import Detokenizer
from relight.text.reply.parser import ReplyParser
from relight.text.stops import StopFilter
from relight.text.tokenizer import Tokenizer
from tests.support.in_process import serving
from tests.support.processes import wait_until
from tests.support.streams import Streams, body

COMMON = {"max_tokens": 12, "ignore_eos": True, "stop": "never said", "seed": 3}
MESSAGES = {"messages": [{"role": "user", "content": "Hello"}]}
REQUESTS = {
    "completion": ("/v1/completions", {"prompt": ["a", "b"], "n": 2, "logprobs": 2, "echo": True}),
    "beams": ("/v1/completions", {"prompt": "a", "n": 3, "use_beam_search": True, "temperature": 0}),
    "chat": ("/v1/chat/completions", MESSAGES | {"logprobs": True}),
    "response": ("/v1/responses", {"input": "Hello"}),
    "message": ("/v1/messages", MESSAGES),
    "generate": ("/generate", {"prompt": "a", "logprobs": 1}),
}
ANY, CHATS, SCORED = list(REQUESTS), ["chat", "response", "message"], ["completion", "chat", "generate"]
# In the order of a request's path: each stage, the requests that reach it, and how often they do at least.
STAGES = [
    (LimiterMiddleware, "_read_body", ANY, 1),
    (limiter, "is_plainly_small", ANY, 1),
    (SamplingBody, "sampling_params", ANY, 1),
    (ChatRequest, "conversation", CHATS, 1),
    (InputProcessor, "check_params", ANY, 1),
    (CheckedConversation, "render", CHATS, 1),
    (Tokenizer, "encode", ANY, 1),
    (Request, "__init__", ANY, 1),
    (reply_size, "check_reply_size", ANY, 1),
    (PendingRequest, "result", ANY, 1),
    (RequestState, "__init__", ANY, 1),
    (Dispatcher, "submit", ANY, 1),
    (Backlog, "add", ANY, 1),
    (Sample, "resume", ANY, 1),
    (RecordPacker, "submit", ANY, 1),
    (Request, "note_start", ANY, 1),
    (Sample, "advance", ANY, 10),
    (RequestState, "_read_prompt", ["completion"], 2),
    (SampleState, "read", ANY, 1),
    (Detokenizer, "push", ANY, 10),
    (StopFilter, "push", ANY, 10),
    (FlatLogprobs, "add", SCORED, 10),
    (BeamSearchState, "_is_over", ["beams"], 10),
    (BeamSearchState, "_make_probes", ["beams"], 10),
    (BeamSearchState, "_return", ["beams"], 1),
    (SampleText, "flush", ANY, 1),
    (RequestState, "take_output", ANY, 1),
    (Stream, "__anext__", ANY, 2),
    (FlatLogprobs, "_position", SCORED, 10),
    (ReplyParser, "push", CHATS, 1),
    (CompletionWriter, "_choice", ["completion", "beams"], 3),
    (ChatWriter, "_delta", ["chat"], 1),
    (ResponsesWriter, "reply", ["response"], 1),
    (replies, "json_pieces", ANY, 1),
]
# These only keep the statistics, so the request is still served.
HARMLESS = [(Stats, "note_step", ANY, 1), (RequestState, "conclude", ANY, 1), (Stats, "note_finished", ANY, 1)]
ERRORS = [MemoryError, KeyError, OSError, RuntimeError, ValueError, RecursionError]

is_victims_task = contextvars.ContextVar("is_victims_task", default=False)


def marking_the_victim(app):
    async def marked(scope, receive, send):
        is_victims_task.set((b"x-request-id", b"victim") in scope["headers"])
        await app(scope, receive, send)

    return marked


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny, wrap=marking_the_victim, kv_cache_tokens=4096) as served:
        served.expected = Streams(served, [body(1, 150)]).outputs()
        yield served


def works_for_the_victim(arguments):
    """Whether this is the victim's own task, or a thread of the front that has the victim's request in hand."""
    frame, values = sys._getframe(2), list(arguments)
    while frame and len(values) < 100:
        values += [frame.f_locals.get(name) for name in ("sample", "outcome")]
        frame = frame.f_back
    values += [each for value in arguments if isinstance(value, list) for each in value]
    params = (getattr(getattr(value, "request", value), "params", None) for value in values)
    return is_victims_task.get() or any(getattr(each, "seed", None) == COMMON["seed"] for each in params)


def break_stage(monkeypatch, owner, name, num_passes, error):
    """From its call after `num_passes` on, the stage raises whenever it works for the victim. Returns the calls."""
    original, calls = getattr(owner, name), []

    def check(arguments):
        if works_for_the_victim(arguments):
            calls.append(name)
            if len(calls) > num_passes:
                raise error("injected")

    def plain(*arguments, **settings):
        check(arguments)
        return original(*arguments, **settings)

    async def awaited(*arguments, **settings):
        check(arguments)
        return await original(*arguments, **settings)

    monkeypatch.setattr(
        owner, name, functools.wraps(original)(awaited if inspect.iscoroutinefunction(original) else plain)
    )
    return calls


def reports_a_failure(send):
    try:
        response = send()
    except httpx.RemoteProtocolError:  # the stage that failed is the one that would have worded the failure
        return True
    return response.status_code == 500 or (response.status_code == 200 and "internal error" in response.text)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))])
@pytest.mark.parametrize("stage", STAGES + HARMLESS, ids=lambda stage: f"{stage[0].__name__}.{stage[1]}")
def test_an_exception_at_this_stage_ends_one_request_at_most(server, monkeypatch, stage, seed):
    owner, name, kinds, num_calls = stage
    rng = random.Random(f"{seed} {owner.__name__} {name}")
    route, fields = REQUESTS[rng.choice(kinds)]
    content, num_passes = fields | COMMON | {"stream": rng.random() < 0.5}, rng.randrange(num_calls)
    send = functools.partial(server.http.post, route, json=content, headers={"x-request-id": "victim"})

    beside = Streams(server, [body(1, 150)])
    wait_until(lambda: beside.replies[0].times)
    with monkeypatch.context() as patch:
        calls = break_stage(patch, owner, name, num_passes, rng.choice(ERRORS))
        assert reports_a_failure(send) == (stage not in HARMLESS)
    assert len(calls) > num_passes

    assert not reports_a_failure(send)
    assert beside.outputs() == server.expected
    wait_until(lambda: not server.limiter.num_requests and not server.llm._outputs._states)
    status = server.llm.status()
    assert [status[key] for key in ("running", "waiting", "restarts")] == [0, 0, 0]
    assert (status["kv"]["held_tokens"], server.limiter.extra_samples.held, server.limiter.score_bytes.held) == (
        0,
        0,
        0,
    )
