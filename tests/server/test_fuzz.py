"""Schemathesis over the server's own OpenAPI description."""

import os
import re
from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.support.pooling import save_model
from tests.support.processes import Server

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "12"))  # for each route, and each of the two modes
ASK = [{"role": "user", "content": "Hello"}]
VALID = {
    "/v1/completions": {"prompt": "a", "max_tokens": 3},
    "/v1/chat/completions": {"messages": ASK, "max_tokens": 3},
    "/v1/responses": {"input": "a", "max_output_tokens": 3},
    "/v1/messages": {"messages": ASK, "max_tokens": 3},
    "/v1/messages/count_tokens": {"messages": ASK},
    "/generate": {"prompt": "a", "max_tokens": 3},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
}
POOLING = {
    **{key: {"input": "a"} for key in ["/v1/embeddings", "/classify"]},
    **{key: {"queries": "a", "documents": ["b"]} for key in ["/score", "/v1/score"]},
    **{key: {"query": "a", "documents": ["b"]} for key in ["/rerank", "/v1/rerank", "/v2/rerank"]},
}
BODIES = VALID | POOLING
OTHERS = "/v1/models", "/v1/models/{name}", "/tokenizer_info", "/health", "/status", "/load", "/version", "/metrics"
OTHERS += "/v1/responses/{response_id}", "/v1/responses/{response_id}/input_items"
OTHERS += "/v1/files", "/v1/files/{file_id}", "/v1/files/{file_id}/content", "/v1/batches", "/v1/batches/{batch_id}"
OTHERS += "/", "/ping"
ACTIONS = "/v1/responses/{response_id}/cancel", "/v1/batches/{batch_id}/cancel", "/reset_prefix_cache"
ACTIONS += "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def description(server):
    described = server.http.get("/openapi.json").json()
    assert described["paths"].keys() == {*BODIES, *OTHERS, *ACTIONS}
    return schemathesis.openapi.from_dict(described)


def check(server, route, response, body, outcomes):
    outcomes[response.status_code] += 1
    assert response.status_code < 500, response.text
    assert not re.search(r'^(event: error|data: {"error")|\0{"detail"', response.text, re.MULTILINE)
    if response.status_code >= 400 and route in BODIES:
        refusal = response.json()
        message = refusal.get("detail") or refusal["error"]["message"]
        fields = {*body, *BODIES[route]} if isinstance(body, dict) else {"body"}
        assert any(field[:150].encode(errors="backslashreplace").decode() in message for field in fields), message


@pytest.mark.parametrize("route", [*VALID, *OTHERS, *ACTIONS])
def test_no_request_gets_a_5xx_and_each_refusal_names_its_field(server, description, route):
    fuzz_route(server, description, route)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "routes"),
    [("BertModel", ["/v1/embeddings", "/score"]), ("BertForSequenceClassification", ["/classify", "/v2/rerank"])],
)
def test_nor_does_one_to_a_pooling_model(tmp_path, description, architecture, routes):
    with Server(save_model(tmp_path, architecture, num_labels=1), "--no-standby") as server:
        for route in routes:
            fuzz_route(server, description, route)


def fuzz_route(server, description, route):
    operation, outcomes = description[route]["GET" if route in OTHERS else "POST"], Counter()
    modes = list(schemathesis.GenerationMode) if route in BODIES else [schemathesis.GenerationMode.POSITIVE]

    def send(case, body):
        case.body = body
        check(server, route, case.call(base_url=server.url, timeout=60), body, outcomes)

    for mode in modes:

        @seed(0)
        @settings(
            max_examples=EXAMPLES, phases=[Phase.generate], deadline=None, suppress_health_check=list(HealthCheck)
        )
        @given(operation.as_strategy(generation_mode=mode), st.randoms(use_true_random=False))
        def fuzz(case, rng):
            send(case, body := case.body)
            # A body of random fields is nearly always refused for its first, so some are tried in a valid one too.
            if route in BODIES and isinstance(body, dict):
                for names in [[name] for name in body] + [rng.sample(sorted(body), min(len(body), 3))]:
                    send(case, BODIES[route] | {name: body[name] for name in names})

        fuzz()
    print(route, dict(outcomes))
    assert route not in BODIES or (outcomes[200] and outcomes[400])
    assert server.status()["restarts"] == 0
