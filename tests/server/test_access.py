"""The API key, TLS, CORS and a proxy's prefix."""

import asyncio
import hashlib

import httpx
import pytest

from relight import StartupError
from relight.server.access import KeyMiddleware
from relight.server.options import ServerOptions
from relight.server.run import serve


@pytest.fixture
def stranger(scripted):
    with httpx.Client(base_url=scripted.url, verify=scripted.trust, trust_env=False) as client:
        yield client


def test_every_route_but_the_probes_and_metrics_needs_a_key(scripted, stranger):
    assert scripted.url.startswith("https://")
    paths = scripted.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("get", "/openapi.json"), ("get", "/docs"), ("get", "/nothing"), ("get", "/health/../status")]
    for prefix in "", "/llm":
        unlocked = {path for method, path in routes if stranger.request(method, prefix + path).status_code != 401}
        assert unlocked == {"/health", "/ping", "/metrics"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"authorization": "Bearer two"}, 200),
        ({"authorization": "bearer one"}, 200),
        ({"x-api-key": "one"}, 200),
        ({"authorization": "Bearer"}, 401),
        ({"authorization": "Basic one"}, 401),
        ({"x-api-key": "on"}, 401),
        ({"x-api-key": b"\xff"}, 401),
    ],
)
def test_a_key_may_come_in_either_header(stranger, headers, status):
    assert stranger.get("/llm/v1/models", headers=headers).status_code == status


@pytest.mark.parametrize(
    ("headers", "key"),
    [
        ({"authorization": "Bearer one"}, "one"),
        ({"x-api-key": "one"}, "one"),
        ({"x-api-key": "wrong", "authorization": "Bearer tw\xf6"}, "tw\xf6"),
        ({"x-api-key": "one", "authorization": "Bearer wrong"}, "one"),
    ],
)
def test_the_routes_get_the_digest_of_the_key_that_matched(headers, key):
    seen = []

    async def route(scope, receive, send):
        seen.append(scope["relight.key_digest"])

    scope = {"path": "/v1/models", "headers": [(name.encode(), value.encode()) for name, value in headers.items()]}
    asyncio.run(KeyMiddleware(route, ["one", "tw\xf6"])(scope, None, None))
    assert seen == [hashlib.sha256(key.encode()).hexdigest()]


def test_each_protocol_words_the_refusal_its_own_way(stranger):
    assert stranger.post("/v1/completions").json() == {"error": "Unauthorized"}
    assert stranger.post("/v1/messages").json()["error"]["type"] == "authentication_error"
    assert stranger.post("/generate").json().keys() == {"detail"}


def test_a_preflight_needs_no_key_and_only_the_allowed_origins_pass(stranger, server):
    def allowed(client, origin):
        asking = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "x-api-key",
        }
        return client.options("/v1/completions", headers=asking).headers.get("access-control-allow-origin")

    assert allowed(stranger, "https://app.example") == "https://app.example"
    assert allowed(stranger, "https://other.example") is None
    assert allowed(server.http, "https://other.example") is None
    assert allowed(server.http, "http://localhost:3000") == "*"


def test_the_key_may_come_from_the_environment_and_may_not_be_empty(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    assert (ServerOptions().api_key, ServerOptions(api_key=["a"]).api_key) == (["secret"], ["a"])
    for keys in [], [""], ["a", " "]:
        with pytest.raises(StartupError, match="api_key is empty"):
            ServerOptions(api_key=keys)


def test_a_bad_certificate_is_refused_before_the_model_loads(tmp_path):
    (tmp_path / "cert").write_text("no PEM")
    for name in "cert", "missing":
        with pytest.raises(StartupError, match="cannot use ssl_certfile"):
            serve("no model", ServerOptions(port=0, ssl_certfile=str(tmp_path / name)), {})


@pytest.mark.parametrize("salt", [{}, {"cache_salt": "shared"}], ids=["no salt", "the same salt"])
def test_keys_share_no_cache(scripted, salt):
    def cached_tokens(key):
        body = {"prompt": "a secret that is longer than a few blocks of the cache " * 2, "max_tokens": 1} | salt
        reply = scripted.http.post("/v1/completions", json=body, headers={"authorization": f"Bearer {key}"}).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert (cached_tokens("one"), cached_tokens("two")) == (0, 0)
    assert cached_tokens("one") == cached_tokens("two") > 0


def test_an_empty_key_variable_does_not_open_the_server(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert ServerOptions().api_key is None
    monkeypatch.setenv("RELIGHT_API_KEY", "")
    with pytest.raises(StartupError, match="RELIGHT_API_KEY is empty"):
        ServerOptions()
