"""The real SmolLM2-360M-Instruct gives the same replies with drafts, in a tiny cache and across a SIGKILL."""

import json

import pytest

from relight import LLM, SamplingParams, StructuredOutputsParams
from tests.support.checkpoints import SMOL
from tests.support.faults import Hook
from tests.support.oracle import Oracle

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
PERSON = {"name": {"type": "string", "maxLength": 20}, "age": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False}
JSON = {"structured_outputs": StructuredOutputsParams(json=SCHEMA), "max_tokens": 40}
REQUESTS = [
    ("Repeat this: The old stove still stands in the corner, although nobody has lit it.", {"stop": ["nobody"]}),
    ("Write a Python function that adds two numbers.", {"temperature": 0.8, "seed": 1, "n": 3, "max_tokens": 28}),
    ('Give {"name": "Ada Lovelace", "age": 36} as JSON.', JSON),
    ("Invent a person, as JSON.", JSON | {"temperature": 1.0, "seed": 2}),
]


def replies(llm):
    params = [SamplingParams(**{"temperature": 0, "max_tokens": 40} | settings) for _, settings in REQUESTS]
    return llm.chat([[{"role": "user", "content": text}] for text, _ in REQUESTS], params, use_tqdm=False)


@pytest.fixture(scope="module")
def expected():
    with LLM(TARGET, device="cpu", kv_cache_tokens=1024) as llm:
        outputs = replies(llm)
    assert [output.outputs[0].finish_reason for output in outputs] == ["stop", "length", "stop", "stop"]
    assert all(json.loads(output.outputs[0].text).keys() == PERSON.keys() for output in outputs[2:])
    return outputs


@pytest.mark.slow
@pytest.mark.parametrize("drafter", [SMOL, "ngram"])
def test_the_replies_are_the_same(expected, drafter, tmp_path, monkeypatch):
    (hook := Hook(tmp_path)).install(monkeypatch)
    late = "serving and any(chunk.drafts and chunk.start > sequence_of(chunk).prompt_len + 8 for chunk in step.chunks)"
    hook.arm("disarm(); os.kill(os.getpid(), signal.SIGKILL)", when=late)
    with LLM(TARGET, device="cpu", kv_cache_tokens=112, speculative_model=drafter, adaptive_drafting=False) as llm:
        outputs, status = replies(llm), llm.status()
    print(status)
    assert (status["restarts"], status["preemptions"] > 0) == (1, True)
    assert 10 < status["speculation"]["accepted_tokens"] < status["speculation"]["draft_tokens"]
    for output, plain, (_, settings) in zip(outputs, expected, REQUESTS, strict=True):
        for one, other in zip(output.outputs, plain.outputs, strict=True):
            if one.token_ids == other.token_ids:
                assert (one.text, one.finish_reason) == (other.text, other.finish_reason)
            else:
                noise = settings.get("temperature", 0), settings.get("seed", 0) + one.index
                Oracle(TARGET).check_same_sample(output.prompt_token_ids, one.token_ids, other.token_ids, *noise)
