"""Traces from the Python API, and the settings of their export. `tests/server/test_operating.py` has a server's."""

import asyncio
import socket
import sys
import time

import pytest

from relight import LLM, AsyncLLM, SamplingParams, StartupError
from relight.core.record import Record, Sampling
from relight.front.dispatch.stats import Outcome
from relight.front.outputs.tracing import RequestTracer
from relight.front.request import Interruption, Request
from tests.support.checkpoints import ids
from tests.support.collector import PROMPTLY, Collector, attributes
from tests.support.processes import run

PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


def test_a_request_that_fails_in_the_queue_has_only_that_span_and_its_recovery(monkeypatch):
    monkeypatch.setenv(PROTOCOL, "http/protobuf")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    request = Request("r\ud800", "private", [Record(prompt=[5], sampling=Sampling(max_tokens=2))], SamplingParams())
    request.metrics.arrival_time, request.metrics.finished_time, request.has_failed = 100, 110, True
    request.interruptions = [Interruption("killed", 0, 101, resumed=102), Interruption("killed again", 0, 105)]
    with (collector := Collector()).over_http() as endpoint:
        tracer = RequestTracer(endpoint, "m")
        tracer.trace(Outcome(request, ["error"], [0], 2))
        tracer.close()
    trace = collector.trace("r\\ud800")
    spans = [(each.name, each.start_time_unix_nano / 1e9, each.end_time_unix_nano / 1e9) for each in trace.children]
    assert spans == [("queue", 100, 110), ("recovery", 101, 102), ("recovery", 105, 110)]
    assert (trace.root.status.code, trace.root.status.message) == (trace.root.status.STATUS_CODE_ERROR, "")
    assert [name for name in trace.about if "latency" in name] == ["gen_ai.latency.e2e"]
    assert attributes(collector.exports[0].resource_spans[0].resource)["service.name"] == "mine"


@pytest.mark.parametrize(
    ("protocol", "endpoint", "words"),
    [
        ("grpc", "http://", "must be a collector's address"),
        ("grpc", "localhost:port", "must be a collector's address"),
        ("grpc", "http://localhost:1/v1/traces", f"set {PROTOCOL}=http/protobuf"),
        ("http/protobuf", "localhost:1", "must be a URL"),
        ("http/json", "http://localhost:1", "must be grpc or http/protobuf, got 'http/json'"),
    ],
)
def test_a_bad_setting_stops_the_start(monkeypatch, tiny, protocol, endpoint, words):
    monkeypatch.setenv(PROTOCOL, protocol)
    with pytest.raises(StartupError, match=words):
        LLM(tiny, otlp_traces_endpoint=endpoint)


def test_without_the_extra_the_error_says_how_to_get_it(monkeypatch, tiny):
    monkeypatch.delitem(sys.modules, "relight.front.outputs.tracing")
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    with pytest.raises(StartupError, match=r"needs opentelemetry.sdk.resources; .* pip install '.\[otel\]'"):
        LLM(tiny, otlp_traces_endpoint="localhost:1")


@pytest.mark.slow
def test_the_sdk_is_not_imported_unless_traces_are_asked_for(tiny):
    code = f"""if True:
        import sys, relight, relight.server.run
        relight.LLM({str(tiny)!r}, device="cpu").generate("a")
        print([name for name in sys.modules if name.startswith(("opentelemetry.sdk", "grpc"))])
    """
    assert run([sys.executable, "-c", code])[:2] == (0, "[]\n")


@pytest.mark.slow
def test_a_split_request_has_a_span_for_its_hand_over_under_the_callers_own(monkeypatch, tiny):
    async def generate(llm):
        headers = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "authorization": "secret"}
        params = SamplingParams(max_tokens=5, ignore_eos=True)
        async for _ in llm.generate({"prompt_token_ids": ids(100)}, params, "mine", trace_headers=headers):
            pass

    for name, value in PROMPTLY.items():
        monkeypatch.setenv(name, value)
    with (
        (collector := Collector()).over_grpc() as endpoint,
        AsyncLLM(tiny, device="cpu", prefill_instances=1, otlp_traces_endpoint=endpoint) as llm,
    ):
        asyncio.run(generate(llm))
        trace = collector.trace("mine")
    assert (trace.names, trace.root.trace_id.hex()) == (["queue", "prefill", "decode", "hand_over"], "a" * 32)
    assert "secret" not in str(collector.exports)


@pytest.mark.slow
def test_a_collector_that_never_answers_delays_no_request(monkeypatch, tiny):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        with LLM(tiny, device="cpu", otlp_traces_endpoint=f"127.0.0.1:{silent.getsockname()[1]}") as llm:
            began = time.monotonic()
            for _ in range(3):
                assert len(llm.generate(["a"] * 300, SamplingParams(max_tokens=1))) == 300
            assert time.monotonic() - began < 9  # One export alone waits for 10 s.
        assert time.monotonic() - began < 45
