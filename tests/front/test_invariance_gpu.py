"""On an H100, nothing that happens around a request changes a bit of its output. The models have random weights."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from relight import LLM, SamplingParams
from relight.bench.workloads import SHAPES
from tests.support.checkpoints import ids
from tests.support.faults import Hook
from tests.support.tensors import on_hopper

pytestmark = [pytest.mark.gpu, on_hopper]

KINDS = [
    {"temperature": 0, "logprobs": 0},
    {"temperature": 0.8, "logprobs": 5},
    {"temperature": 1.0, "top_p": 0.9, "top_k": 500, "logprobs": 2, "prompt_logprobs": 1},
    {"temperature": 0.7, "min_p": 0.05, "repetition_penalty": 1.2, "frequency_penalty": 0.3, "logprobs": 20},
]
ENGINES = {
    "roomy": {"kv_cache_tokens": 100_000},
    "odd chunks": {"kv_cache_tokens": 40_000, "max_num_batched_tokens": 173, "enforce_eager": True},
    "cramped": {"kv_cache_tokens": 5_000, "swap_space": 0},
}


def requests():
    """Most prompts are short. Some reach far enough for a lone decode to be split."""
    rng = random.Random(0)
    lengths = [rng.randint(1, 4500 if number % 9 == 0 else 600) for number in range(100)]
    prompts = [ids(length, number, 10_000) for number, length in enumerate(lengths)]
    settings = [{"seed": number, "max_tokens": rng.randint(8, 48)} | KINDS[number % 4] for number in range(100)]
    return prompts, [SamplingParams(ignore_eos=True, **each) for each in settings]


def generate(llm, prompts, params, salt):
    """Requests of another salt share no cached block."""
    salted = [{"prompt_token_ids": prompt, "cache_salt": salt} for prompt in prompts]
    return llm.generate(salted, params, use_tqdm=False)


@pytest.fixture(scope="module")
def hook(tmp_path_factory):
    return Hook(tmp_path_factory.mktemp("hook"))


@pytest.fixture(scope="module", params=["llama-8b", "llama-1b"])
def engines(request, hook, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("shape")).joinpath("config.json").write_text(json.dumps(SHAPES[request.param]))
    common = {"device": "cuda", "load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 5000}
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
        hook.install(patch)
        started = list(pool.map(lambda options: LLM(folder, **common, **options), ENGINES.values()))
    yield dict(zip(ENGINES, started, strict=True))
    for llm in started:
        llm.close()


@pytest.fixture(scope="module")
def alone(engines):
    return [
        generate(engines["roomy"], [prompt], params, "alone")[0] for prompt, params in zip(*requests(), strict=True)
    ]


def check_identical(outputs, expected):
    def bits(output):
        return output.outputs[0].token_ids, output.outputs[0].logprobs, output.prompt_logprobs

    assert [number for number in range(100) if bits(outputs[number]) != bits(expected[number])] == []


def test_in_a_full_batch(engines, alone):
    prompts, params = requests()
    others = [ids(1 + number % 50, number, 10_000) for number in range(500)]
    params += [SamplingParams(max_tokens=1 + number % 60, ignore_eos=True) for number in range(500)]
    check_identical(generate(engines["roomy"], prompts + others, params, "batch"), alone)


def test_found_in_the_cache(engines, alone):
    generate(engines["roomy"], *requests(), "twice")
    outputs = generate(engines["roomy"], *requests(), "twice")
    assert sum(output.num_cached_tokens > 0 for output in outputs) > 70
    check_identical(outputs, alone)


def test_in_odd_chunks(engines, alone):
    check_identical(generate(engines["odd chunks"], *requests(), "chunks"), alone)


def test_under_preemption(engines, alone):
    check_identical(generate(engines["cramped"], *requests(), "cramped"), alone)
    assert engines["cramped"].status()["preemptions"] > 0


def test_across_a_sigkill(engines, alone, hook):
    llm, well_into_their_outputs = engines["roomy"], "serving and 40 < step.num_tokens == len(step.chunks) < 75"
    hook.arm("disarm(); os.kill(os.getpid(), signal.SIGKILL)", when=well_into_their_outputs)
    check_identical(generate(llm, *requests(), "killed"), alone)
    assert llm.status()["restarts"] == 1
