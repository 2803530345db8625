"""A hundred requests of all kinds, whose outputs are compared bit for bit."""

import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from relight import LLM, SamplingParams
from tests.support.checkpoints import ids

KINDS = [
    {"temperature": 0, "logprobs": 0},
    {"temperature": 0.8, "logprobs": 5},
    {"temperature": 1.0, "top_p": 0.9, "top_k": 500, "logprobs": 2, "prompt_logprobs": 1},
    {"temperature": 0.7, "min_p": 0.05, "repetition_penalty": 1.2, "frequency_penalty": 0.3, "logprobs": 20},
    {"temperature": 0.3, "allowed_token_ids": [5, 6, 7], "logprobs": 1},
]
# Whichever of the allowed tokens comes after this, the n-gram drafter proposes a 9, which is sure to be rejected.
DECOY = [8, 5, 9, 8, 6, 9, 8, 7, 9, 8]


@contextlib.contextmanager
def start_engines(folder, config, hook, options_by_name):
    """Start engines of one config side by side, with random weights, and give them by name.

    Only those that name a drafter draft, since the others are what those are compared with.
    """
    (folder / "config.json").write_text(json.dumps(config))
    common = {"device": "cuda", "load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 5000}
    with contextlib.ExitStack() as stack:

        def start(options):
            drafting = {} if "speculative_model" in options else {"num_speculative_tokens": 0}
            return stack.enter_context(LLM(folder, **common, **drafting | options))

        with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
            hook.install(patch)
            started = list(pool.map(start, options_by_name.values()))
        yield dict(zip(options_by_name, started, strict=True))


def requests():
    """Most prompts are short. Some reach far enough for a lone decode to be split."""
    rng = random.Random(0)
    lengths = [rng.randint(1, 4500 if number % 9 == 0 else 600) for number in range(100)]
    prompts = [ids(length, number, 10_000) for number, length in enumerate(lengths)]
    prompts[4] += DECOY
    settings = [{"seed": number, "max_tokens": rng.randint(8, 48)} | KINDS[number % 5] for number in range(100)]
    return prompts, [SamplingParams(ignore_eos=True, **each) for each in settings]


def generate(llm, prompts, params, salt):
    """Requests of another salt share no cached block."""
    salted = [{"prompt_token_ids": prompt, "cache_salt": salt} for prompt in prompts]
    return llm.generate(salted, params, use_tqdm=False)


def generate_alone(llm):
    return [generate(llm, [prompt], params, "alone")[0] for prompt, params in zip(*requests(), strict=True)]


def check_drafts(llm, expected):
    """Steps that prompts fill have no room for drafts, so the requests also run from the cache, and the decoy alone."""
    prompts, params = requests()
    for _ in range(2):
        check_identical(generate(llm, prompts, params, "drafted"), expected)
    [output] = generate(llm, [prompts[4]], params[4], "decoy")
    assert _bits(output) == _bits(expected[4])
    counts = llm.status()["speculation"]
    assert 0 < counts["accepted_tokens"] < counts["draft_tokens"]


def check_identical(outputs, expected):
    assert [number for number in range(100) if _bits(outputs[number]) != _bits(expected[number])] == []


def _bits(output):
    return output.outputs[0].token_ids, output.outputs[0].logprobs, output.prompt_logprobs
