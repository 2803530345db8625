"""The type that a model computes in and the size of its steps, on cards that are made up."""

import json
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from relight import LLM, StartupError
from relight.engine.startup.device import choose_platform, prepare_kernels
from tests.support.engines import describe

GEMMAS = ["Gemma2ForCausalLM", "Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"]
LLAMA = "LlamaForCausalLM"


@pytest.fixture
def folder_of(tmp_path):
    def made(architecture, dtype="float16"):
        (folder := tmp_path / architecture).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps({"architectures": [architecture], "dtype": dtype}))
        return folder

    return made


@pytest.fixture
def platform_on(monkeypatch):
    def chosen(folder, major, **options):
        card = SimpleNamespace(name="the card", major=major, minor=0, total_memory=16e9)
        answers = {"is_available": True, "device_count": 1, "get_device_properties": card}
        for name, answer in (answers | dict.fromkeys(["set_device", "synchronize"])).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        notices = []
        return choose_platform(*describe(folder, {"device": "cuda"} | options), notices), " ".join(notices)

    return chosen


@pytest.fixture
def choose(platform_on):
    def chosen(folder, major, **options):
        platform, notices = platform_on(folder, major, **options)
        return platform.dtype, notices

    return chosen


@pytest.mark.parametrize(
    ("architecture", "options", "dtype", "step_tokens"),
    [
        (LLAMA, {"interactive": True}, torch.bfloat16, 2048),
        (LLAMA, {"interactive": False}, torch.bfloat16, 8192),
        (LLAMA, {"interactive": True, "convert": "embed"}, torch.bfloat16, 8192),
        ("BertModel", {"interactive": True}, torch.float16, 16384),
    ],
)
def test_each_kind_of_model_has_its_defaults(folder_of, platform_on, architecture, options, dtype, step_tokens):
    platform, _ = platform_on(folder_of(architecture, "float32"), 8, **options)
    assert (platform.dtype, platform.max_num_batched_tokens) == (dtype, step_tokens)


@pytest.mark.parametrize("architecture", GEMMAS)
def test_gemma_never_gets_float16_by_default(folder_of, choose, architecture):
    assert choose(folder_of(architecture), 8) == (torch.bfloat16, "")
    dtype, notices = choose(folder_of(architecture, "bfloat16"), 7)
    assert dtype == torch.float32
    assert "computing in float32" in notices
    with pytest.raises(StartupError, match="the card has no bfloat16; use --dtype float32"):
        choose(folder_of(architecture), 7, dtype="bfloat16")


def test_other_models_keep_float16_unless_gemma_drafts_for_them(folder_of, choose):
    assert [choose(folder_of(LLAMA), major)[0] for major in (7, 8)] == [torch.float16] * 2
    assert choose(folder_of(LLAMA, "bfloat16"), 8)[0] == torch.bfloat16
    assert choose(folder_of(LLAMA), 8, speculative_model=folder_of(GEMMAS[0]))[0] == torch.bfloat16


@pytest.mark.parametrize("dtype", ["half", "float16"])
def test_float16_is_refused_for_gemma_with_the_reason(folder_of, choose, dtype):
    with pytest.raises(StartupError, match=f"--dtype {dtype} cannot be used with Gemma2.* overflow float16"):
        choose(folder_of(GEMMAS[0]), 8, dtype=dtype)


def test_the_refusal_comes_before_any_weights_are_sought(folder_of, tiny):
    with pytest.raises(StartupError, match="overflow float16"):
        LLM(folder_of(GEMMAS[1]), dtype="half", device="cpu")
    with pytest.raises(StartupError, match=r"draft model .*overflow float16"):
        LLM(tiny, speculative_model=folder_of(GEMMAS[1]), dtype="half", device="cpu")


@pytest.mark.parametrize(("has_gpu", "has_triton"), [(False, True), (True, False), (True, True)])
def test_the_kernels_are_prepared_only_with_a_gpu_and_triton(monkeypatch, has_gpu, has_triton):
    triton_key = pytest.importorskip("triton.runtime.cache").triton_key
    triton_key.cache_clear()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    if not has_triton:
        monkeypatch.setitem(sys.modules, "triton.runtime.cache", None)
    prepare_kernels()
    assert triton_key.cache_info().currsize == (has_gpu and has_triton)


def test_an_engine_on_the_cpu_sees_no_gpu(tiny):
    with LLM(tiny, device="cpu") as llm:
        [engine] = llm.status()["processes"]
        assert psutil.Process(engine["pid"]).environ()["CUDA_VISIBLE_DEVICES"] == ""
