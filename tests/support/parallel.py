"""Requests for an engine of several processes, and a signal for one of those in the middle of them."""

import psutil
import pytest

from relight import SamplingParams
from tests.support.checkpoints import ids
from tests.support.engines import LocalEngine, record

PROMPTS, LENGTH = [ids(10 + 15 * number) for number in range(6)], 40
MIDWAY = "serving and any(chunk.end > 100 for chunk in step.chunks)"
KINDS = [{"temperature": number % 2, "seed": number, "frequency_penalty": 0.2} for number in range(6)]
PARAMS = [SamplingParams(max_tokens=LENGTH, ignore_eos=True, logprobs=0, **kind) for kind in KINDS]


def check_equals_one_process(outputs, folder, **options):
    alone = LocalEngine(folder, **options).run(
        [record(prompt, LENGTH, **kind) for prompt, kind in zip(PROMPTS, KINDS, strict=True)]
    )
    for output, expected in zip(outputs, alone, strict=True):
        [sample] = output.outputs
        assert list(sample.token_ids) == expected.tokens
        logprobs = [entries[token].logprob for token, entries in zip(sample.token_ids, sample.logprobs, strict=True)]
        assert logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def generate(llm):
    return llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], PARAMS, use_tqdm=False)


def ranks(llm):
    return {each["rank"]: each["pid"] for each in llm.status()["processes"] if each["role"] == "engine"}


def generate_and_hit(llm, hook, rank, sent):
    """Rank 0 sends the signal, so that it lands in the middle of the outputs."""
    pids = ranks(llm)
    hook.arm(f"disarm(); os.kill({pids[rank]}, {sent.value})", when=MIDWAY)
    outputs = generate(llm)
    assert not any(map(psutil.pid_exists, pids.values()))
    return outputs
