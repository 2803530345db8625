"""Request ids, the access log, the probes and the status page's route, on a server in the test's process."""

import logging
import re
import socket

import anthropic
import openai
import pytest

from relight.core.log_format import TextFormatter
from relight.server import served
from tests.support.processes import wait_until

C, KEY = "/v1/completions", "sk-5ecret-key"
CHAT = {"model": "tiny", "max_tokens": 2, "messages": [{"role": "user", "content": "a"}]}


@pytest.fixture
def lines(caplog):
    """Give a function that waits for so many lines of the access log, and returns all of them."""

    def lines(count):
        def found():
            return [record.getMessage() for record in caplog.records if record.name == "relight.access"]

        wait_until(lambda: len(found()) >= count)
        return found()

    with caplog.at_level(logging.INFO, "relight.access"):
        yield lines


def test_a_line_has_its_date_and_zone():
    line = TextFormatter().format(logging.makeLogRecord({"levelname": "INFO", "msg": "hello"}))
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}[+-]\d\d:\d\d INFO hello", line)


def test_the_official_clients_get_the_id_that_the_log_has(start, lines):
    with start() as server:
        chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-").chat.completions.create(**CHAT)
        message = anthropic.Anthropic(base_url=server.url, api_key="-").messages.create(**CHAT)
        first, second = lines(2)
    assert (chat.id, message.id) == (f"chatcmpl-{chat._request_id}", f"msg_{message._request_id}")
    assert re.fullmatch(
        rf"127.0.0.1 POST /v1/chat/completions 200 request_id={chat._request_id} seconds=[\d.]+ "
        rf"prompt_tokens={chat.usage.prompt_tokens} cached_tokens=\d+ output_tokens=2 first_token_seconds=[\d.]+",
        first,
    )
    assert f" /v1/messages 200 request_id={message._request_id} " in second


def test_a_clients_text_cannot_forge_a_field_or_a_line(start, lines):
    with start() as server:
        given = b"a status=500\t\x85\xe9"
        assert dict(server.http.get("/load", headers={b"x-request-id": given}).headers.raw)[b"x-request-id"] == given
        server.http.get("/a%0Ab%1B[31m" + "c" * 5000)
        server.http.post(C, json={"prompt": "a", "request_id": "b\nc"})
        too_long = server.http.get("/load", headers={"x-request-id": "a" * 2000})
        found = lines(4)
    assert all(line.isascii() and line.isprintable() and len(line) < 400 for line in found)
    assert r" 200 request_id='a status=500\t\x85\xe9' seconds=" in found[0]
    assert r" GET '/a\nb\x1b[31mccc" in found[1]
    assert found[2].endswith(r" reply_id='cmpl-b\nc'")
    assert f"request_id={too_long.headers['x-request-id']} " in found[3]


def test_no_key_and_no_stored_responses_id_is_logged(start, lines):
    with start(api_key=[KEY]) as server:
        refused = server.http.get(f"/{KEY}/v1/models?api_key={KEY}", headers={"x-api-key": KEY + "x"})
        server.http.headers["x-api-key"] = KEY
        stored = server.http.post("/v1/responses", json={"input": "a", "max_output_tokens": 1}).json()["id"]
        assert server.http.get(f"/v1/responses/{stored}").is_success
        found = lines(3)
    assert f" GET '/***/v1/models' 401 request_id={refused.headers['x-request-id']} " in found[0]
    assert " GET /v1/responses/{response_id} 200 " in found[2]
    assert not any(KEY in line or stored in line for line in found)


def test_a_client_that_leaves_and_a_route_that_raises_are_logged(start, lines, monkeypatch):
    with start() as server:
        body = b'{"prompt": "a", "max_tokens": 1000, "n": 64, "ignore_eos": true}'
        head = b"POST /v1/completions HTTP/1.1\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as client:
            client.sendall(head % len(body) + body)
            wait_until(lambda: server.llm.status()["running"])
        assert re.search(r" 499 .* cut_off=true$", lines(1)[0])
        monkeypatch.setattr(served.ServedModel, "adapter_for", lambda *_: 1 / 0)
        failed = [server.http.post(C, json={"prompt": "a"}), server.http.get("/v1/models/tiny")]
        for line, response in zip(lines(3)[1:], failed, strict=True):
            assert f" 500 request_id={response.headers['x-request-id']} " in line


def test_probes_are_logged_only_when_they_fail_and_listed_routes_never(start, lines):
    with start(disable_access_log_for_endpoints="/load, /v1/models/{name},/ping") as server:
        for route in "/health", "/metrics", "/status", "/load", "/v1/models/tiny":
            assert server.http.get(route).is_success
        server.limiter.draining = True
        assert [server.http.get(route).status_code for route in ("/ping", "/health")] == [503, 503]
        assert [line.split()[2:4] for line in lines(1)] == [["/health", "503"]]
    with start(disable_uvicorn_access_log=True) as server:
        assert server.http.get("/load").headers["x-request-id"]
    assert len(lines(1)) == 1


def test_ping_needs_no_key_no_known_host_and_no_place_in_the_queue(start):
    with start(api_key=[KEY], allowed_hosts=["a.example"], max_num_queued_reqs=1) as server, server.limiter.request():
        replies = [server.http.request(method, "/ping", headers={"host": "b.example"}) for method in ("GET", "POST")]
    assert [(reply.status_code, reply.content) for reply in replies] == [(200, b"")] * 2


def test_the_cache_is_reset_only_if_that_is_allowed_and_only_with_a_key(start):
    def cached_after_a_reset(server, **headers):
        body = {"json": {"prompt": "The sky is blue", "max_tokens": 1}, "headers": {"x-api-key": KEY}}
        server.http.post(C, **body)
        status = server.http.post("/reset_prefix_cache", headers=headers).status_code
        return status, bool(server.http.post(C, **body).json()["usage"]["prompt_tokens_details"]["cached_tokens"])

    with start() as server:
        assert cached_after_a_reset(server) == (404, True)
    with start(enable_reset_prefix_cache_endpoint=True, api_key=[KEY]) as server:
        assert cached_after_a_reset(server) == (401, True)
        assert cached_after_a_reset(server, authorization=f"Bearer {KEY}") == (200, False)


def test_the_page_has_no_data_and_no_outside_assets(start):
    with start(api_key=[KEY]) as server:
        locked, opened = server.http.get("/"), server.http.get("/", headers={"x-api-key": KEY})
    assert (locked.status_code, opened.status_code, locked.text) == (401, 200, opened.text)
    assert locked.headers["content-security-policy"].startswith("default-src 'none';")
    assert set(re.findall(r"https?://[\w./]+", locked.text)) == {"http://www.w3.org/2000/svg"}  # a namespace
