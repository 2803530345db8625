"""Published pooling models, and those that sentence-transformers saves, against that library."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch

from relight import LLM
from tests.support.faults import hit, pid_of
from tests.support.pooling import MARCO, MINILM, TEXTS, check_close, save_model
from tests.support.processes import RELIGHT, Server, run, wait_until

pytestmark = pytest.mark.slow

QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin had a population of 3,520,031 registered inhabitants.",
    "",
    " \n",
    "Zürich, 東京 und Москва 🙂 sind größer?",
    "[SEP] [PAD] spelled out",
    "Berlin is well known for its museums, and for much else. " * 400,
]
MANY = [f"Town {number} has {number**2} people. " * (1 + number % 9) for number in range(400)]


@pytest.fixture(scope="module")
def library():
    import sentence_transformers

    return sentence_transformers


def across_a_kill(server, call):
    """Return what `call` gets if the engine is killed while it has a part of the call's work behind it."""
    pid_of(server, "standby")
    before = server.status()["computed_tokens"]
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(call)
        wait_until(lambda: server.status()["computed_tokens"] > before + 1000)
        hit(server, "engine")
        assert not reply.done()
        result = reply.result()
    assert server.status()["restarts"] == 1
    return result


def test_minilm_equals_sentence_transformers_through_the_openai_client(library):
    reference = library.SentenceTransformer(MINILM, device="cpu")
    with Server(MINILM) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:

        def embed(texts, **more):
            return [each.embedding for each in client.embeddings.create(model=MINILM, input=texts, **more).data]

        check_close(embed(DOCUMENTS), reference.encode(DOCUMENTS))
        check_close(embed("", encoding_format="float"), reference.encode([""]))
        cut = reference.encode(DOCUMENTS, truncate_dim=64, normalize_embeddings=True)
        check_close(embed(DOCUMENTS, dimensions=64), cut)
        check_close(across_a_kill(server, lambda: embed(MANY)), reference.encode(MANY))
        with pytest.raises(openai.BadRequestError, match="does not generate: it is served to embed"):
            client.chat.completions.create(model=MINILM, messages=[{"role": "user", "content": "Hello"}])


def test_ms_marco_equals_sentence_transformers_in_coheres_form(library):
    reference = library.CrossEncoder(MARCO, device="cpu")
    with Server(MARCO) as server:

        def rerank(query, documents):
            results = server.post("/v2/rerank", model=MARCO, query=query, documents=documents)["results"]
            scores = [each["relevance_score"] for each in results]
            assert scores == sorted(scores, reverse=True)
            return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]

        for query in QUERY, "", DOCUMENTS[3], DOCUMENTS[5]:
            check_close(rerank(query, DOCUMENTS), reference.predict([(query, each) for each in DOCUMENTS]))
        expected = reference.predict([(QUERY, each) for each in MANY])
        check_close(across_a_kill(server, lambda: rerank(QUERY, MANY)), expected)


def test_run_batch_embeds_and_reranks(library, tmp_path):
    bodies = {"/v1/embeddings": {"input": DOCUMENTS}, "/v1/score": {"text_1": QUERY, "text_2": DOCUMENTS}}
    bodies["/v1/rerank"] = {"query": QUERY, "documents": DOCUMENTS, "top_n": 1}
    lines = [json.dumps({"custom_id": url, "method": "POST", "url": url, "body": body}) for url, body in bodies.items()]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    command = [*RELIGHT, "run-batch", "--model", MINILM, "-i", "in.jsonl", "-o", "out.jsonl", "--device=cpu"]
    status, _, log = run(command, cwd=tmp_path)
    assert status == 0, log
    results = (tmp_path / "out.jsonl").read_text().splitlines()
    embedded, scored, ranked = (json.loads(line)["response"]["body"] for line in results)
    query, *expected = library.SentenceTransformer(MINILM, device="cpu").encode([QUERY, *DOCUMENTS])
    check_close([each["embedding"] for each in embedded["data"]], expected)
    check_close([each["score"] for each in scored["data"]], np.array(expected) @ query)
    assert [each["index"] for each in ranked["results"]] == [0]


@pytest.mark.parametrize(("architecture", "mode"), [("XLMRobertaModel", "mean"), ("Qwen3Model", "lasttoken")])
def test_dense_layers_and_a_default_prompt_are_read_as_the_library_saves_them(library, tmp_path, architecture, mode):
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    stack = [
        modules.Transformer(str(save_model(tmp_path / "base", architecture)), max_seq_length=90),
        modules.Pooling(48, mode),
        modules.Dense(48, 32),
        modules.Normalize(),
        modules.Dense(32, 20, bias=False, activation_function=torch.nn.Identity()),
    ]
    model = library.SentenceTransformer(modules=stack, prompts={"q": "query: "}, default_prompt_name="q", device="cpu")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    expected = library.SentenceTransformer(str(tmp_path / "saved"), device="cpu").encode(TEXTS)
    with LLM(tmp_path / "saved", device="cpu") as llm:
        check_close([each.outputs.embedding for each in llm.embed(TEXTS)], expected)


def test_a_decoder_that_the_library_saves_as_a_reranker_takes_its_template(library, tmp_path):
    base = save_model(tmp_path / "base", "Qwen3ForCausalLM")
    template = "{% for message in messages %}<{{ message.role }}>{{ message.content }}\n{% endfor %}Answer:"
    (base / "chat_template.jinja").write_text(template)
    from sentence_transformers.cross_encoder import modules

    stack = [modules.Transformer(str(base), transformer_task="text-generation"), modules.LogitScore(7, 9)]
    model = library.CrossEncoder(modules=stack, prompts={"q": "Judge"}, default_prompt_name="q", device="cpu")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    expected = library.CrossEncoder(str(tmp_path / "saved"), device="cpu").predict([("sky", text) for text in TEXTS])
    with LLM(tmp_path / "saved", device="cpu") as llm:
        check_close([each.outputs.score for each in llm.score("sky", TEXTS)], expected)
