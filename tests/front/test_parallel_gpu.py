"""Engines of several processes on GPUs: sharing one over gloo, and with one each over NCCL."""

import os
import signal

import pytest
import torch

from relight import LLM, SamplingParams
from tests.support.checkpoints import ids, save_llama
from tests.support.engines import MODES
from tests.support.faults import Hook
from tests.support.parallel import MIDWAY, check_equals_one_process, generate, generate_and_hit
from tests.support.quantized import FORMATS, quantized_copy
from tests.support.samplings import blurred_copy

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("_leave_the_card_empty")]

SMALL = MODES["gpu"] | {"kv_cache_tokens": 2048}


def needs(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"NCCL needs a GPU for each of {count} ranks")


@pytest.fixture
def hook(tmp_path, monkeypatch):
    (hook := Hook(tmp_path)).install(monkeypatch)
    return hook


def use_cards(monkeypatch, count):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(visible[:count]))


@pytest.mark.parametrize(
    ("tensor", "stages", "cards", "kind"),
    [
        (2, 1, 1, "standby"),
        (2, 1, 1, "gptq-4-act-order"),
        (2, 2, 1, "drafted"),
        pytest.param(2, 1, 2, "standby", marks=needs(2)),
        pytest.param(2, 1, 2, "gptq-4-act-order", marks=needs(2)),
        pytest.param(2, 1, 2, "drafted", marks=needs(2)),
        pytest.param(1, 2, 2, "standby", marks=needs(2)),
        pytest.param(2, 2, 4, "drafted", marks=needs(4)),
    ],
)
def test_ranks_give_the_outputs_of_one(tiny, tmp_path, hook, monkeypatch, tensor, stages, cards, kind):
    folder, options = tiny, {"tensor_parallel_size": tensor, "pipeline_parallel_size": stages}
    if kind == "standby":
        options["standby"] = True
    elif kind == "drafted":
        options |= {"speculative_model": blurred_copy(tiny, tmp_path / "draft"), "adaptive_drafting": False}
    else:
        folder = quantized_copy(tiny, tmp_path, FORMATS[kind])[0]
    with monkeypatch.context() as patch:
        use_cards(patch, cards)
        llm = LLM(folder, skip_tokenizer_init=True, **SMALL, **options)
    with llm:
        assert bool(llm.engine_info.num_graphs) == (cards > 1)
        check_equals_one_process(generate(llm), folder, **SMALL)
        if kind == "standby":
            check_equals_one_process(generate_and_hit(llm, hook, 1, signal.SIGKILL), folder, **SMALL)
            status = llm.status()
            print(status["last_recovery"])
            assert [each["role"] for each in status["processes"]].count("keeper") == tensor * stages
            assert (status["restarts"], status["last_recovery"]["seconds"] < 2) == (1, True)


@pytest.mark.parametrize("cards", [1, pytest.param(2, marks=needs(2))])
def test_two_replicas_lose_nothing_with_one_of_them(tiny, hook, monkeypatch, cards):
    use_cards(monkeypatch, cards)
    with LLM(tiny, skip_tokenizer_init=True, data_parallel_size=2, **SMALL) as llm:
        check_equals_one_process(generate(llm), tiny, **SMALL)
        assert all(each["computed_tokens"] for each in llm.status()["replicas"])
        hook.arm("disarm(); os.kill(os.getpid(), signal.SIGKILL)", when=MIDWAY)
        check_equals_one_process(generate(llm), tiny, **SMALL)
        assert llm.status()["restarts"] == 1


@pytest.mark.parametrize("cards", [1, pytest.param(2, marks=needs(2))])
def test_in_16_bits_two_ranks_are_as_near_to_float32_as_one(tmp_path, monkeypatch, cards):
    """Layers of a real model's width, with default sizes, so that the ranks have to divide the card's memory."""
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    folder = save_llama(tmp_path, dtype=torch.bfloat16, initializer_range=0.02, **shape)
    prompts = [{"prompt_token_ids": ids(length)} for length in (40, 700)]
    use_cards(monkeypatch, cards)

    def logprobs(**options):
        with LLM(folder, **{"device": "cuda"} | options) as llm:
            outputs = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
        pairs = (zip(each.prompt_token_ids[1:], each.prompt_logprobs[1:], strict=True) for each in outputs)
        return torch.tensor([entries[token].logprob for pair in pairs for token, entries in pair])

    exact = logprobs(device="cpu")
    one, two = ((logprobs(tensor_parallel_size=size) - exact).abs().mean() for size in (1, 2))
    print(f"mean error of a logprob: {one:.4f} with one rank, {two:.4f} with two")
    assert 0 < two < 1.5 * one
