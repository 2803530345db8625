"""Journals that the first release with a journal wrote. Every later release must open them, and go on with their work.

Never write them again. Their model has dummy weights, and they were made with the clock a century ahead, so that
nothing in them expires. What they had not finished may go on with other tokens, so only what they hold is compared.
"""

import asyncio
import gzip
import json
from pathlib import Path

import pytest

from relight import LLM, AsyncLLM, SamplingParams
from relight.front.journal.journal import Journal
from relight.server.limiter import RequestLimiter
from relight.server.offline import OfflineBatch
from relight.server.options import ServerOptions
from relight.server.served import ServedModel
from tests.support.durable import R, current, jsonl, parse, results, unseeded_lines
from tests.support.in_process import serving_with
from tests.support.sdk_types import events_of

FOLDER = Path(__file__).parent / "journal-version-1"
CHATS = [[{"role": "user", "content": name}] for name in "abc"]
PARAMS = [
    SamplingParams(n=2, max_tokens=12, ignore_eos=True, logprobs=1, prompt_logprobs=1),
    SamplingParams(max_tokens=12, ignore_eos=True, stop=["never"], logit_bias={5: 1.5}),
    SamplingParams(max_tokens=2, use_beam_search=True, best_of=2, temperature=0, ignore_eos=True),
]


class Both(LLM, AsyncLLM):
    """One engine for the three uses of a journal."""


@pytest.fixture(scope="module")
def model():
    with Both(FOLDER, device="cpu", load_format="dummy", kv_cache_tokens=2048) as llm:
        yield llm


@pytest.fixture(scope="module")
def held():
    """What a client had been given when each journal was copied."""
    return json.loads(gzip.decompress((FOLDER / "held.json.gz").read_bytes()))


def unpacked(name, path):
    path.write_bytes(gzip.decompress((FOLDER / f"{name}.sqlite.gz").read_bytes()))
    return path


def test_the_journal_of_a_script(model, held, tmp_path):
    before = model.stats()[0].counts["generation_tokens"]
    outputs = model.chat(CHATS, PARAMS, False, journal=unpacked("script", tmp_path / "journal"))
    samples = [sample for output in outputs for sample in output.outputs]
    assert [len(sample.token_ids) for sample in samples] == [12, 12, 12, 2]
    assert [sample.token_ids[:5] for sample in samples] == held["tokens"]
    assert [entry[token].logprob for token, entry in zip(held["tokens"][0], samples[0].logprobs, strict=False)] == held[
        "logprobs"
    ]
    assert len(outputs[0].prompt_logprobs) == len(outputs[0].prompt_token_ids)
    assert model.stats()[0].counts["generation_tokens"] - before == held["tokens_left"]


def test_the_journal_of_run_batch(model, held, tmp_path):
    served = ServedModel(model, ["tiny"], RequestLimiter(ServerOptions()))
    with Journal(unpacked("run-batch", tmp_path / "journal")) as journal:
        batch = OfflineBatch(journal)
        batch.read_input([jsonl(unseeded_lines(6))], 2**20)
        batch.bind(served)
        asyncio.run(batch.run(served, None, lambda: None))
        written = parse(b"".join(batch.results()))
    assert [each["custom_id"] for each in written] == list("012345")
    assert [each for each in written if each in held["results"]] == held["results"]


def test_the_journal_of_a_server(model, held, tmp_path):
    unpacked("server", tmp_path / "journal.sqlite")
    with serving_with(model, ServerOptions(state_dir=str(tmp_path), api_key=["key"])) as server:
        server.http.headers["x-api-key"] = "key"
        for route, content in held["routes"].items():
            reply = server.http.get(route)
            assert reply.text == content or reply.json().items() >= json.loads(content).items()
        assert [each["custom_id"] for each in results(server, held["batch"])] == list("012345")
        assert current(server, held["batch"])["usage"] is None  # Its first lines were never counted.
        events = events_of(R, server.http.get(f"{R}/{held['events'][0]['response']['id']}?stream=true").text)
    assert events[: len(held["events"])] == held["events"]
    assert (
        "".join(each.get("delta", "") for each in events) == events[-1]["response"]["output"][0]["content"][0]["text"]
    )
    assert events[-1]["response"]["usage"]["output_tokens"] == 200
