"""The routes of pooling models, on small checkpoints. tests/server/test_real_pooling.py has published ones."""

import asyncio
import base64
import json

import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from relight import PoolingParams
from relight.server.options import ServerOptions
from tests.support.in_process import serving, serving_with
from tests.support.pooling import POSITIONS, TEXTS, Reference, add_modules, check_close, pooled_by, save_model, unit
from tests.support.processes import wait_until

MAX_TOKENS = 100
QUERY = "What colour is the sky?"


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("embedder"), "BertModel")
    with serving(add_modules(folder, pooled_by("mean"), ("Normalize", None), max_seq_length=MAX_TOKENS)) as server:
        reference = Reference(folder)
        server.ids = lambda text, max_length=MAX_TOKENS: reference.tokenize(text, max_length=max_length)[0]
        server.mean = lambda ids: reference.hidden(ids).mean(0)
        server.expected = [unit(server.mean(server.ids(text))) for text in TEXTS]
        yield server


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("reranker"), "BertForSequenceClassification", id2label={0: "fits"})
    with serving(folder) as server:
        reference = Reference(folder)
        server.logit = lambda *texts: reference.logits(*reference.tokenize(*texts, max_length=POSITIONS))[0]
        server.score = lambda *texts: 1 / (1 + np.exp(-server.logit(*texts)))
        yield server


def post(server, route, **body):
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def embed(server, given, **body):
    return [each["embedding"] for each in post(server, "/v1/embeddings", input=given, **body)["data"]]


def refusal(server, route, **body):
    response = server.http.post(route, content=json.dumps(body), headers={"content-type": "application/json"})
    assert response.status_code == 400, response.text
    return response.json()["error"]


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])  # The client asks for base64 by default.
def test_the_official_client_gets_each_embedding(embedder, encoding):
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none") as client:
        reply = client.embeddings.create(model="tiny", input=TEXTS, user="me", **encoding)
    openai.types.CreateEmbeddingResponse.model_validate(reply.model_dump())
    check_close([each.embedding for each in reply.data], embedder.expected)
    assert [each.index for each in reply.data] == list(range(len(TEXTS)))
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(len(embedder.ids(text)) for text in TEXTS)


def test_each_form_of_input(embedder):
    ids = embedder.ids(TEXTS[0])
    for given in TEXTS[0], ids, [ids]:
        check_close(embed(embedder, given), embedder.expected[:1])
    check_close(embed(embedder, ""), [embedder.expected[1]])
    check_close(embed(embedder, TEXTS[0], add_special_tokens=False), [unit(embedder.mean(ids[1:-1]))])


def test_dimensions_are_cut_before_they_are_normalized(embedder):
    mean = embedder.mean(embedder.ids(TEXTS[0]))
    check_close(embed(embedder, TEXTS[0], dimensions=7), [unit(mean[:7])])
    for name in "use_activation", "normalize":
        check_close(embed(embedder, TEXTS[0], dimensions=7, **{name: False}), [mean[:7]])


@pytest.mark.parametrize(("dtype", "order", "code"), [("float32", "big", ">f4"), ("float16", "little", "<f2")])
def test_base64_in_other_types(embedder, dtype, order, code):
    [text] = embed(embedder, TEXTS[0], encoding_format="base64", embed_dtype=dtype, endianness=order)
    check_close(np.frombuffer(base64.b64decode(text), code), embedder.expected[0], 1e-3)


def test_truncation_keeps_the_special_tokens(embedder):
    ids = embedder.ids(TEXTS[4], 1000)
    for side, kept in (None, ids[1:9]), ("left", ids[-9:-1]):
        found = embed(embedder, TEXTS[4], truncate_prompt_tokens=10, truncation_side=side)
        check_close(found, [unit(embedder.mean([ids[0], *kept, ids[-1]]))])
    check_close(embed(embedder, TEXTS[5] * 5000), embedder.expected[5:])


def test_an_embedding_model_scores_by_the_cosine(embedder):
    reply = post(embedder, "/score", text_1=TEXTS[0], text_2=TEXTS)
    check_close([each["score"] for each in reply["data"]], np.array(embedder.expected) @ embedder.expected[0])
    paired = post(embedder, "/score", queries=TEXTS[:2], documents=TEXTS[2:4])
    check_close(
        [each["score"] for each in paired["data"]], np.multiply(embedder.expected[:2], embedder.expected[2:4]).sum(1)
    )


@pytest.mark.parametrize("route", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_documents_come_back_best_first(reranker, route):
    expected = sorted(((reranker.score(QUERY, text), index) for index, text in enumerate(TEXTS)), reverse=True)[:4]
    results = post(reranker, route, model="tiny", query=QUERY, documents=TEXTS, top_n=4)["results"]
    check_close([(each["relevance_score"], each["index"]) for each in results], expected)
    assert [each["document"] for each in results] == [{"text": TEXTS[index]} for _, index in expected]


def test_coheres_other_fields(reranker):
    body = {"query": QUERY, "documents": [{"text": "a b c d e", "title": "unread"}], "rank_fields": ["text"]}
    [result] = post(reranker, "/v1/rerank", **body, return_documents=False, max_tokens_per_doc=3)["results"]
    assert result == {"index": 0, "relevance_score": pytest.approx(reranker.score(QUERY, "a b c"), abs=1e-4)}


@pytest.mark.parametrize("names", [("queries", "documents"), ("text_1", "text_2"), ("data_1", "data_2")])
def test_long_pairs_are_cut_as_transformers_cuts_them(reranker, names):
    pairs = [("a " * x, "b " * y) for x, y in [(3, 300), (300, 3), (100, 100), (101, 90), (90, 101), (0, 0), (79, 79)]]
    reply = post(reranker, "/v1/score", **dict(zip(names, zip(*pairs, strict=True), strict=True)), use_activation=False)
    check_close([each["score"] for each in reply["data"]], [reranker.logit(*pair) for pair in pairs])


def test_a_classifier_names_its_label(reranker):
    [item] = post(reranker, "/classify", input=QUERY)["data"]
    assert item == {
        "index": 0,
        "label": "fits",
        "num_classes": 1,
        "probs": [pytest.approx(reranker.score(QUERY), abs=1e-4)],
    }


CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}


@pytest.mark.parametrize(
    ("served", "route", "body", "words"),
    [
        ("embedder", "/v1/chat/completions", CHAT, "does not generate: it is served to embed (/v1/embeddings"),
        ("embedder", "/v1/messages", CHAT, "does not generate"),
        ("embedder", "/v1/completions", {"prompt": "a", "stream": True}, "does not generate"),
        ("embedder", "/v1/responses", {"input": "a"}, "does not generate"),
        ("embedder", "/v1/responses", {"input": "a", "background": True}, "does not generate"),
        ("embedder", "/classify", {"input": "a"}, "does not classify"),
        ("reranker", "/v1/embeddings", {"input": "a"}, "does not embed: it is served to classify"),
        ("server", "/v1/embeddings", {"input": "a"}, "start it with --convert embed"),
        ("server", "/v2/rerank", {"query": "a", "documents": ["b"]}, "does not score: it is served to generate"),
    ],
)
def test_a_route_that_the_model_cannot_serve_says_so(request, served, route, body, words):
    assert words in refusal(request.getfixturevalue(served), route, **body)["message"]


@pytest.mark.parametrize(
    ("route", "body", "param", "words"),
    [
        ("/v1/embeddings", {"input": []}, "input", "at least one"),
        ("/v1/embeddings", {"input": ["a", []]}, "input", "input 1: input must have at least one token"),
        ("/v1/embeddings", {"input": ["a", None]}, "input", "input must be"),
        ("/v1/embeddings", {"input": [5, "a"]}, "input", "input"),
        ("/v1/embeddings", {"input": [10**6]}, "input", "1000000"),
        ("/v1/embeddings", {"input": "\ud800"}, "input", "input"),
        ("/v1/embeddings", {"input": [5] * 101}, "input", "maximum context length is 100"),
        ("/v1/embeddings", {"input": ["a"] * 16385}, "input", "16384"),
        ("/v1/embeddings", {"input": "a", "dimensions": 49}, "dimensions", "48"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions", "dimensions"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format", "base64"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "no room"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "from 1"),
        ("/v1/embeddings", {"input": "a", "normalize": True, "use_activation": False}, "normalize", "differ"),
        ("/v1/embeddings", {"input": "a", "priority": 2**70}, "priority", "priority"),
        ("/v1/embeddings", {"input": "a", "request_id": "a" * 2000}, "request_id", "256"),
        ("/v1/embeddings", {"input": "a", "stream": True}, "stream", "not supported"),
        ("/v1/embeddings", CHAT, "messages", "no conversation"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, "text_1", "2 queries for 3 documents"),
        ("/score", {"text_1": "a", "queries": "a", "text_2": "b"}, "text_1", "exactly one"),
        ("/score", {"text_1": "a"}, None, "exactly one of documents"),
        ("/score", {"text_1": "a", "text_2": "b", "instruction": "c"}, "instruction", "cannot be used"),
        ("/rerank", {"query": "a", "documents": []}, "documents", "at least one"),
        ("/rerank", {"query": "a", "documents": [{"title": "b"}]}, "documents", "documents must be"),
        ("/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n", "top_n"),
        ("/rerank", {"query": "a", "documents": ["b"], "rank_fields": ["title"]}, "rank_fields", "not supported"),
    ],
)
def test_a_bad_request_is_refused_by_its_field(embedder, route, body, param, words):
    error = refusal(embedder, route, **body)
    assert (error["param"], words in error["message"]) == (param, True), error


def test_a_long_query_for_many_documents_is_refused_by_its_size(reranker):
    with serving_with(reranker.llm, ServerOptions(max_reply_bytes=2**16)) as small:
        error = refusal(small, "/rerank", query="a " * 150, documents=["b"] * 16000)
    assert (error["param"], "--max-reply-bytes" in error["message"]) == ("documents", True)


def test_the_metrics_count_pooled_prompts(embedder):
    def counts():
        families = text_string_to_metric_families(embedder.http.get("/metrics").text)
        found = {each.name: each.value for family in families for each in family.samples}
        return np.array([found["vllm:prompt_tokens_total"], found["vllm:e2e_request_latency_seconds_count"]])

    before, reply = counts(), post(embedder, "/v1/embeddings", input=TEXTS)
    assert list(counts() - before) == [reply["usage"]["prompt_tokens"], len(TEXTS)]
    assert embedder.http.get("/status").json()["kv"]["total_tokens"] == 0


def test_a_batch_embeds_each_line(embedder):
    bodies = [*({"input": text} for text in TEXTS), {"input": []}]
    lines = [{"custom_id": str(number), "url": "/v1/embeddings", "body": body} for number, body in enumerate(bodies)]
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none") as client:
        file = client.files.create(file="\n".join(map(json.dumps, lines)).encode(), purpose="batch")
        batch = client.batches.create(input_file_id=file.id, endpoint="/v1/embeddings", completion_window="24h")
        wait_until(lambda: client.batches.retrieve(batch.id).status == "completed")
        batch = client.batches.retrieve(batch.id)
        results = [json.loads(line) for line in client.files.content(batch.output_file_id).text.splitlines()]
    found = {int(each["custom_id"]): each["response"]["body"]["data"][0]["embedding"] for each in results}
    check_close([found[number] for number in range(len(TEXTS))], embedder.expected)
    assert batch.request_counts.failed == 1
    assert batch.usage.total_tokens == sum(each["response"]["body"]["usage"]["total_tokens"] for each in results)


def test_the_async_api_encodes(embedder):
    async def encode():
        return [each async for each in embedder.llm.encode(TEXTS[0], PoolingParams(dimensions=5), "mine")]

    [output] = asyncio.run(encode())
    check_close(output.outputs.data, unit(embedder.expected[0][:5]))
    assert (output.request_id, output.prompt_token_ids) == ("mine", embedder.ids(TEXTS[0]))
