"""The fallback on a GPU: in graphs and without, in half precision, and across a kill."""

import signal
import sys

import pytest
import torch
from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXMLP

from relight import LLM, SamplingParams
from tests.fallback.test_sweep import IN_CI
from tests.support.architectures import PlainOracle, exercise, save_tiny, worst_error
from tests.support.checkpoints import ids
from tests.support.engines import MODES, LocalEngine
from tests.support.families import check_as_close_as_transformers, run_and_score
from tests.support.faults import Hook, pid_of
from tests.support.oracle import NEAR_TIE, Oracle
from tests.support.processes import run

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("_leave_the_card_empty")]

ON_GPU = MODES["gpu"] | {"model_impl": "transformers"}
MODEL_TYPES = [*IN_CI, "llama", "qwen3"]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_graphs_equal_transformers(tmp_path, model_type):
    folder = save_tiny(tmp_path, model_type)
    engine, oracle = LocalEngine(folder, **ON_GPU), PlainOracle(folder)
    assert engine.ready.num_graphs, engine.ready.notices
    for prompt, tokens, logprobs in exercise(engine):
        assert logprobs == pytest.approx(oracle.chosen(prompt, tokens).tolist(), abs=NEAR_TIE)


@pytest.mark.parametrize("options", [{"enforce_eager": True}, {"speculative_model": "ngram"}], ids=["eager", "drafts"])
def test_other_kinds_of_step_equal_transformers(tmp_path, options):
    assert worst_error(save_tiny(tmp_path, "olmoe"), **ON_GPU | options) < NEAR_TIE


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_bfloat16_is_as_close_as_in_transformers(tmp_path, model_type):
    folder = save_tiny(tmp_path, model_type, torch.bfloat16)
    engine = LocalEngine(folder, **ON_GPU | {"dtype": "bfloat16", "block_size": 64})
    runs = run_and_score(engine, [1, 30, 300, 700], 40)
    check_as_close_as_transformers(model_type, runs, PlainOracle(folder), PlainOracle(folder, "cuda", torch.bfloat16))


def test_a_model_that_waits_for_the_gpu_runs_eagerly_and_spoils_nothing(tmp_path, monkeypatch):
    folder, forward = save_tiny(tmp_path, "gpt_neox"), GPTNeoXMLP.forward
    with monkeypatch.context() as patch:
        patch.setattr(GPTNeoXMLP, "forward", lambda self, x: forward(self, x) * torch.tensor([0.5]).to(x))
        engine, oracle = LocalEngine(folder, **ON_GPU), PlainOracle(folder)
        assert engine.ready.num_graphs == 0
        [notice] = [each for each in engine.ready.notices if "no CUDA graphs" in each]
        assert "GPTNeoXForCausalLM waits for the GPU in the middle of a step, at test_gpu.py:" in notice
        for prompt, tokens, logprobs in exercise(engine):
            assert logprobs == pytest.approx(oracle.chosen(prompt, tokens).tolist(), abs=NEAR_TIE)
    assert torch.randn(4, device="cuda").isfinite().all()
    assert LocalEngine(folder, **ON_GPU).ready.num_graphs


def test_a_standby_takes_over_after_a_kill(tmp_path, monkeypatch):
    folder = save_tiny(tmp_path / "model", "olmoe")
    (hook := Hook(tmp_path)).install(monkeypatch)
    prompts = [{"prompt_token_ids": ids(length)} for length in (300, 9)]
    with LLM(folder, skip_tokenizer_init=True, kv_cache_tokens=4096, standby=True, **ON_GPU) as llm:
        standby = pid_of(llm, "standby")
        hook.arm(
            f"disarm(); os.kill(os.getpid(), {signal.SIGKILL:d})",
            when="serving and step.num_tokens == 2 and step.chunks[0].start > 30",
        )
        outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=80, ignore_eos=True, logprobs=0))
        assert (llm.status()["restarts"], pid_of(llm, "engine")) == (1, standby)
    Oracle(folder).check_outputs(outputs)


def test_judging_a_model_makes_no_cuda_context(tmp_path):
    program = (
        "import pathlib, sys, torch; from relight.front.checkpoint.config import describe_model; "
        "assert describe_model(pathlib.Path(sys.argv[1])).fallback; assert not torch._C._cuda_hasPrimaryContext(0)"
    )
    status, _, log = run([sys.executable, "-c", program, save_tiny(tmp_path, "olmoe")])
    assert status == 0, log
