"""Engines of several real processes, on the CPU: the outputs of one process, through a lost rank too."""

import signal

import pytest

from relight import LLM, SamplingParams, StartupError
from tests.support.checkpoints import SMOL, save_llama
from tests.support.faults import Hook
from tests.support.parallel import MIDWAY, check_equals_one_process, generate, generate_and_hit, ranks
from tests.support.processes import wait_until
from tests.support.quantized import FORMATS, quantized_copy
from tests.support.samplings import blurred_copy

slow = pytest.mark.slow


@pytest.fixture
def hook(tmp_path, monkeypatch):
    (hook := Hook(tmp_path)).install(monkeypatch)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return hook


@pytest.mark.parametrize(
    ("tensor", "stages", "kind"),
    [
        pytest.param(2, 1, "dense", marks=slow),
        pytest.param(3, 1, "one KV head", marks=slow),
        pytest.param(1, 2, "dense", marks=slow),
        pytest.param(2, 2, "dense", marks=slow),
        pytest.param(2, 1, "gptq-4-act-order", marks=slow),
        (2, 1, "drafted"),
    ],
)
def test_a_killed_or_frozen_rank_changes_no_output(tiny, tmp_path, hook, tensor, stages, kind):
    folder, options = tiny, {"tensor_parallel_size": tensor, "pipeline_parallel_size": stages}
    if kind == "one KV head":
        folder = save_llama(tmp_path / "model", num_key_value_heads=1)
    elif kind == "drafted":
        options |= {"speculative_model": blurred_copy(tiny, tmp_path / "draft"), "adaptive_drafting": False}
    elif kind in FORMATS:
        folder = quantized_copy(tiny, tmp_path, FORMATS[kind])[0]
    last = tensor * stages - 1
    with LLM(folder, device="cpu", step_timeout=3, skip_tokenizer_init=True, **options) as llm:
        assert list(ranks(llm)) == list(range(last + 1))
        check_equals_one_process(generate(llm), folder)
        for count, (sent, cause) in enumerate([(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSTOP, "frozen")], 1):
            check_equals_one_process(generate_and_hit(llm, hook, last, sent), folder)
            status = llm.status()
            assert (status["restarts"], status["quarantined"], status["kv"]["held_tokens"]) == (count, 0, 0)
            assert status["last_recovery"]["cause"].startswith(f"rank {last} of the engine was {cause}")
        assert bool(status["speculation"]["accepted_tokens"]) == (kind == "drafted")


@slow
def test_a_standby_takes_over_from_a_leader_and_from_a_hung_collective(tiny, hook):
    def standby_is_ready():
        return [each["ready"] for each in llm.status()["processes"] if each["role"] == "standby"] == [True, True]

    with LLM(tiny, device="cpu", pipeline_parallel_size=2, step_timeout=3, standby=True) as llm:
        check_equals_one_process(generate_and_hit(llm, hook, 0, signal.SIGKILL), tiny)
        assert llm.status()["last_recovery"]["seconds"] < 1
        wait_until(standby_is_ready)
        hook.arm("disarm(); runner.model.groups.previous_stage.all_reduce(torch.zeros(1))", when=MIDWAY)
        check_equals_one_process(generate(llm), tiny)
        assert llm.status()["restarts"] == 2


@slow
def test_out_of_memory_restarts_the_ranks_with_smaller_steps(tiny, hook):
    with LLM(tiny, device="cpu", tensor_parallel_size=2, enable_prefix_caching=False) as llm:
        hook.arm("runner.forward.run = lambda host_input: torch.empty(2**50)", when="serving and step.size > 100")
        check_equals_one_process(generate(llm), tiny)
        status = llm.status()
    assert "ran out of memory" in status["last_recovery"]["cause"]
    assert 1 <= status["restarts"] <= 3
    assert status["quarantined"] == 0


def test_an_impossible_split_is_refused_before_anything_is_loaded():
    with pytest.raises(StartupError, match=r"tensor_parallel_size 2 .* 9 heads and 3 KV heads.* 1, 3, 9$"):
        LLM(SMOL, tensor_parallel_size=2)


@slow
def test_a_real_model_in_three_parts(smol_oracle):
    prompts = ["The capital of France is", "def fibonacci(n):"]
    with LLM(SMOL, device="cpu", tensor_parallel_size=3, kv_cache_tokens=256) as llm:
        smol_oracle.check_outputs(llm.generate(prompts, SamplingParams(temperature=0, logprobs=0), use_tqdm=False))
