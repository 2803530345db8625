"""Bad requests get a 400 that names the field, and disturb nothing."""

import json
import re
import time

import pytest

from tests.support.checkpoints import VOCAB, ids

pytestmark = pytest.mark.usefixtures("bystander")

C, H, R = "/v1/completions", "/v1/chat/completions", "/v1/responses"
VALID = {C: {"prompt": "a"}, H: {"messages": [{"role": "user", "content": "a"}]}, R: {"input": "a"}}


def refusal(server, route, content, status=400, kind="application/json"):
    response = server.http.post(route, content=content, headers={"content-type": kind})
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert response.json() == {"error": error, "object": "error", **error}
    return error


@pytest.mark.parametrize(
    ("route", "field", "value"),
    [
        (C, "temperature", float("nan")),
        (C, "temperature", float("inf")),
        (C, "temperature", "hot"),
        (C, "response_format", {"type": "json_schema", "json_schema": {"schema": {"const": 1}}, "schema": {}}),
        (C, "temperature", 10**400),
        (C, "seed", 2**70),
        (C, "logit_bias", {str(VOCAB): 3}),
        (C, "logit_bias", {"-1": 3}),
        (C, "logit_bias", {"x": 3}),
        (C, "logit_bias", {"3": float("nan")}),
        (C, "prompt", [5, VOCAB]),
        (C, "prompt", [5, 1.5]),
        (C, "prompt", [5, True]),
        (C, "prompt", ""),
        (C, "prompt", []),
        (C, "prompt", [[]]),
        (C, "prompt", [None]),
        (C, "prompt", ["a", ""]),
        (C, "prompt", ["a"] * 1025),
        (C, "prompt", "\ud800"),
        (C, "prompt", ids(1024)),
        (C, "prompt", None),
        (C, "n", 0),
        (C, "n", 10**6),
        (C, "max_tokens", 0),
        (C, "max_tokens", -1),
        (C, "min_tokens", 17),
        (C, "stop", [""]),
        (C, "stop", ["a"] * 65),
        (C, "stop_token_ids", [VOCAB]),
        (C, "logprobs", 21),
        (C, "priority", 2**63),
        (C, "cache_salt", "\ud800"),
        (C, "stream_options", {"include_usage": True}),
        (C, "suffix", "b"),
        (C, "best_of", 0),
        (C, "length_penalty", 2),
        (C, "truncate_prompt_tokens", 0),
        (C, "guided_regex", "a("),
        (C, "guided_json", "{"),
        (C, "guided_choice", []),
        (C, "guided_grammar", "start: nothing"),
        (C, "structured_outputs", {"regex": "a", "choice": ["a"]}),
        (C, "structured_outputs", {"regexp": "a"}),
        (C, "structured_outputs", {"structural_tag": "{}"}),
        (H, "top_p", -1),
        (H, "max_completion_tokens", 0),
        (H, "top_logprobs", 2),
        (H, "messages", []),
        (H, "messages", ["a"]),
        (H, "messages", [{"content": "a"}]),
        (H, "messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
        (H, "response_format", {"type": "json_schema"}),
        (H, "response_format", {"type": "yaml"}),
        (H, "response_format", {"type": "json_schema", "json_schema": {"schema": {"properties": {"a": 7}}}}),
        (H, "tool_choice", "required"),
        (H, "tool_choice", {"type": "function", "function": {"name": "f"}}),
        (H, "tools", [{"function": {}}]),
        (H, "tools", [{"function": {"name": "f"}}] * 2),
        (H, "tools", [{"function": {"name": "\ud800"}}]),
        (H, "tools", [{"function": {"name": "f", "strict": True, "parameters": {"not": {}}}}]),
        (H, "chat_template", "{{ 1 }}"),
        (R, "input", []),
        (R, "input", [{"role": "user", "content": [{"type": "input_image"}]}]),
        (R, "input", "a " * 2000),
        (R, "instructions", "\ud800"),
        (R, "best_of", 2),
        (R, "max_output_tokens", 0),
        (R, "max_tokens", 0),
        (R, "metadata", {"a": "\ud800"}),
        (R, "conversation", "conv_1"),
        (R, "tools", [{"type": "computer"}]),
        (R, "text", {"format": {"type": "json_schema", "schema": {"type": 7}}}),
    ],
    ids=lambda value: ascii(value)[:30],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_value_is_refused_by_name_before_any_event(server, route, field, value, stream):
    body = VALID[route] | {"stream": stream and field != "stream_options", field: value}
    error = refusal(server, route, json.dumps(body))
    assert error["param"].startswith(field)
    assert field in error["message"]


def test_a_grammar_that_comes_to_a_dead_end_is_the_requests_fault(server):
    body = VALID[C] | {"guided_grammar": 'start: "ab" endless\nendless: endless "c"'}
    assert refusal(server, C, json.dumps(body))["param"] == "guided_grammar"


@pytest.mark.parametrize(
    ("route", "body", "ending"),
    [
        (C, VALID[C], r'data: {"error":.*guided_grammar.*\n\ndata: \[DONE]\n\n'),
        (R, VALID[R], r'event: error\ndata: {"error":.*guided_grammar.*\n\n'),
        ("/v1/messages", VALID[H], r'event: error\ndata: {"type":"error".*guided_grammar.*\n\n'),
        ("/generate", VALID[C], r'{"detail":"guided_grammar.*}\0'),
    ],
    ids=["completions", "responses", "messages", "generate"],
)
def test_a_stream_that_fails_ends_with_its_protocols_error(server, route, body, ending):
    failing = {"guided_grammar": 'start: "ab" endless\nendless: endless "c"', "stream": True, "max_tokens": 9}
    assert re.search(ending + r"\Z", server.http.post(route, json=body | failing).text)


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        (C, {"stop": [1] * 10**6}, "stop[0]"),
        (C, {"logit_bias": dict.fromkeys(range(10**5), 1)}, "objects, arrays and keys"),
        (R, {"input": [{}] * 10**5}, "objects, arrays and keys"),
        (C, {"prompt": ids(400), "n": 16384, "echo": True}, "n would have the reply repeat"),
    ],
    ids=["faults", "keys", "objects", "repeats"],
)
def test_what_would_hold_up_the_other_streams_is_refused_quickly(server, route, body, words):
    content, began = json.dumps(VALID[route] | body), time.monotonic()
    assert words in refusal(server, route, content)["message"]
    assert time.monotonic() - began < 5


def test_too_many_alternatives_are_refused_with_the_cap(server):
    error = refusal(server, H, json.dumps(VALID[H] | {"logprobs": True, "top_logprobs": 50000}))
    assert "from -1 to 20" in error["message"]


@pytest.mark.parametrize("content", ["", "{", "[]", "null", b"\xff\xfe{", '{"prompt": "a", "temperature": 1e999}'])
def test_a_malformed_body_is_a_400(server, content):
    assert refusal(server, C, content)["type"] == "BadRequestError"


def test_the_body_must_be_sent_as_json(server):
    assert "application/json" in refusal(server, C, json.dumps(VALID[C]), kind="text/plain")["message"]


def test_an_unknown_model_or_route_is_a_404(server):
    assert "'tiny'" in refusal(server, C, json.dumps(VALID[C] | {"model": "\ud800"}), 404)["message"]
    assert refusal(server, "/v1/nothing", "{}", 404)["type"] == "NotFoundError"
