"""On an H100, nothing that happens around a request changes a bit of its output. The models have random weights."""

import pytest

from relight import SamplingParams
from relight.bench.workloads import SHAPES
from tests.support.checkpoints import ids
from tests.support.invariance import check_identical, generate, generate_alone, requests, start_engines
from tests.support.tensors import on_hopper

pytestmark = [pytest.mark.gpu, on_hopper]

ENGINES = {
    "roomy": {"kv_cache_tokens": 100_000},
    "odd chunks": {"kv_cache_tokens": 40_000, "max_num_batched_tokens": 173, "enforce_eager": True},
    "cramped": {"kv_cache_tokens": 5_000, "swap_space": 0},
}


@pytest.fixture(scope="module", params=["llama-8b", "llama-1b"])
def engines(request, hook, tmp_path_factory):
    with start_engines(tmp_path_factory.mktemp("shape"), SHAPES[request.param], hook, ENGINES) as started:
        yield started


@pytest.fixture(scope="module")
def alone(engines):
    return generate_alone(engines["roomy"])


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
