"""One real server as an operator would run it: with a key, a JSON log, traces, a host tier and a standby."""

import json
import re
import socket
import subprocess
import sys
import time
from datetime import datetime
from http.client import HTTPConnection

import pytest

from tests.support.checkpoints import ids
from tests.support.collector import PROMPTLY, Collector, attributes
from tests.support.faults import Hook, hit, pid_of
from tests.support.metrics import scrape
from tests.support.processes import Server, relight_after, wait_until

C, KEY, SECRET = "/v1/completions", "sk-5ecret-key", "my private words"
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
KEEP_ALIVE = 3
FIRST = "import relight.server.connections as it; it.HEAD_TIMEOUT = 1"


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    collector, hook = Collector(), Hook(tmp_path_factory.mktemp("hook"))
    flags = ["--port=0", "--device=cpu", "--kv-cache-tokens=512", "--swap-space=0.002", "--log-format=json"]
    env = {"RELIGHT_API_KEY": KEY, "VLLM_SERVER_DEV_MODE": "1", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": str(KEEP_ALIVE)}
    with collector.over_grpc() as endpoint:
        command = [*relight_after(FIRST), "serve", tiny, *flags, f"--otlp-traces-endpoint={endpoint}"]
        with Server(command=command, env=env | PROMPTLY | hook.env) as server:
            server.collector, server.hook = collector, hook
            server.http.headers.update({"authorization": f"Bearer {KEY}", "connection": "close"})
            yield server
            told = server.log + "".join(map(str, collector.exports))
            assert KEY not in told
            assert SECRET not in told
            assert entries(server)  # Every line is JSON.


def entries(server):
    return [json.loads(line) for line in server.log.splitlines(keepends=True) if line.endswith("\n")]


def access_line(server, request_id):
    [entry] = wait_until(lambda: [each for each in entries(server) if each.get("request_id") == request_id])
    return entry


def cached(server, prompt):
    return server.complete(prompt, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_one_id_names_a_request_in_its_reply_its_log_line_and_its_trace(server):
    body = {"prompt": SECRET, "max_tokens": 7, "ignore_eos": True, "n": 2, "top_p": 0.5}
    response = server.http.post(f"{C}?key={KEY}", json=body, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    request_id, reply = response.headers["x-request-id"], response.json()
    assert reply["id"] == f"cmpl-{request_id}"

    line, sizes = access_line(server, request_id), (reply["usage"]["prompt_tokens"], 14)
    assert (line["level"], line["logger"], line["path"], line["status"]) == ("INFO", "relight.access", C, 200)
    assert (line["prompt_tokens"], line["output_tokens"]) == sizes
    assert 0 < line["first_token_seconds"] < line["seconds"]
    assert abs(datetime.fromisoformat(line["time"]).timestamp() - time.time()) < 120

    trace = server.collector.trace(reply["id"])
    root, about = trace.root, trace.about
    assert (root.name, root.trace_id.hex(), root.parent_span_id.hex()) == ("llm_request", TRACE, PARENT)
    assert (about["gen_ai.usage.prompt_tokens"], about["gen_ai.usage.completion_tokens"]) == sizes
    assert (about["gen_ai.request.n"], about["gen_ai.request.top_p"], about["gen_ai.request.max_tokens"]) == (2, 0.5, 7)
    assert trace.names == ["queue", "prefill", "decode"]
    starts, ends = ([getattr(s, f"{end}_time_unix_nano") for s in trace.children] for end in ("start", "end"))
    assert [*starts, root.end_time_unix_nano] == [root.start_time_unix_nano, *ends]
    assert about["gen_ai.latency.time_in_model_decode"] == pytest.approx((ends[2] - starts[2]) / 1e9, abs=1e-5)
    assert attributes(server.collector.exports[0].resource_spans[0].resource)["service.name"] == "relight"


def test_a_trace_that_the_caller_does_not_sample_is_not_sent(server):
    for name, parent in ("unsampled", f"00-{TRACE}-{PARENT}-00"), ("garbled", "no such thing"):
        server.http.post(C, json={"prompt": "a"}, headers={"traceparent": parent, "x-request-id": name})
    assert server.collector.trace("cmpl-garbled").root.parent_span_id == b""
    assert "cmpl-unsampled" not in str(server.collector.exports)


def test_what_an_engine_prints_is_json_too(server):
    server.hook.arm("disarm(); os.write(2, b'a \"line\" \\xff\\nand another\\n')")
    server.complete()
    printed = wait_until(lambda: [each["message"] for each in entries(server) if each["logger"] == "stderr"][-2:])
    assert printed == ['a "line" \\xff', "and another"]


def test_a_failed_start_is_a_critical_record_and_no_warning(tmp_path):
    command = [sys.executable, "-m", "relight", "serve", tmp_path, "--port=0", "--log-format=json"]
    result = subprocess.run(command, capture_output=True, text=True)
    [entry] = map(json.loads, result.stderr.splitlines())
    assert (result.returncode, entry["level"], "config.json" in entry["message"]) == (1, "CRITICAL", True)


def test_an_idle_connection_outlasts_the_limit_on_a_head_until_the_keep_alive_time(server):
    """The first reply is a refusal, which is sent before the request's body has come."""
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    connection.putrequest("POST", C)
    connection.putheader("content-length", "2")
    connection.endheaders()
    began = time.monotonic()
    refusal = connection.getresponse()
    assert (refusal.status, bool(refusal.read())) == (401, True)
    connection.send(b"{}")
    was_prompt = time.monotonic() - began < 0.5  # On a loaded machine, the body itself may be late.
    with connection.sock as client:
        assert client.recv(1) == b""
    assert time.monotonic() - began > KEEP_ALIVE - 0.5 or not was_prompt

    with socket.create_connection((connection.host, connection.port), timeout=60) as client:
        began = time.monotonic()
        client.sendall(b"GET /ping HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert client.makefile("rb").read().startswith(b"HTTP/1.1 200 OK")
    assert time.monotonic() - began > KEEP_ALIVE - 0.5


def test_a_reset_and_then_a_kill_leave_nothing_to_reuse_and_disturb_no_stream(server):
    prompts, body = [ids(200, seed) for seed in range(5)], {"max_tokens": 60, "ignore_eos": True, "temperature": 0}
    expected = server.complete(SECRET, **body)["choices"][0]["text"]
    assert [cached(server, prompt) for prompt in prompts] == [0] * 5
    before = scrape(server)
    assert cached(server, prompts[-1]) == 199
    assert cached(server, prompts[0]) >= 192
    new = scrape(server) - before
    assert 192 <= new["prompt_tokens_cached_by_source_total:host"] <= new["prompt_tokens_cached_total"] - 199

    pid_of(server, "standby")
    server.hook.arm("time.sleep(0.2)")
    streamed = body | {"prompt": SECRET, "stream": True}
    with server.http.stream("POST", C, json=streamed, headers={"x-request-id": "survivor"}) as response:
        lines = filter(lambda line: line.startswith("data: {"), response.iter_lines())
        chunks = [next(lines)]
        assert server.http.post("/reset_prefix_cache").json() == {"success": True}
        wait_until(lambda: server.status()["kv"]["host_tokens"] == 0)
        assert server.status()["kv"]["groups"][0]["idle_tokens"] == 0
        hit(server, "engine")
        server.hook.disarm()
        chunks += lines
    assert "".join(json.loads(chunk[6:])["choices"][0]["text"] for chunk in chunks) == expected
    [recovery] = server.status()["recoveries"]
    assert 0 < recovery["kept_tokens"] <= 80  # the stream's own
    assert [cached(server, prompt) for prompt in (*prompts, prompts[-1])] == [0] * 5 + [199]

    assert access_line(server, "survivor")["recoveries"] == 1
    assert any("'cmpl-survivor'" in each["message"] for each in entries(server) if each["level"] == "ERROR")
    trace = server.collector.trace("cmpl-survivor")
    assert trace.names == ["queue", "prefill", "decode", "recovery"]
    decode, pause = trace.children[2:]
    assert decode.start_time_unix_nano < pause.start_time_unix_nano < pause.end_time_unix_nano
    assert pause.end_time_unix_nano <= decode.end_time_unix_nano
    assert pause.start_time_unix_nano / 1e9 == pytest.approx(recovery["ended"] - recovery["seconds"], abs=0.5)
    assert attributes(pause)["relight.cause"] == recovery["cause"]


def test_a_draining_server_fails_its_probes_and_sends_clients_elsewhere(server):
    """This ends the server, so it comes last. The spans that are left go out before the exit."""
    server.hook.arm("time.sleep(0.2)")
    body = {"prompt": "a", "max_tokens": 400, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", C, json=body, headers={"x-request-id": "last"}) as response:
        next(lines := response.iter_lines())
        server.process.terminate()
        wait_until(lambda: server.http.post("/ping").status_code == 503)
        assert server.http.get("/ping", headers={"connection": "keep-alive"}).headers["connection"] == "close"
        server.hook.disarm()
        assert "data: [DONE]" in list(lines)
    assert server.process.wait(60) == 0
    [notice] = [each["message"] for each in entries(server) if each["message"].startswith("shutting down")]
    assert re.fullmatch(r"shutting down; [01] running requests have \d+ s to finish", notice)
    assert server.collector.trace("cmpl-last").about["gen_ai.response.finish_reasons"] == ["length"]
