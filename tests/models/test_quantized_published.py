"""Published configs of ModelOpt and MXFP4 checkpoints, from the folder that `RELIGHT_TEST_REAL` names."""

import os
import re
from pathlib import Path

import pytest

from relight.engine.startup.device import choose_platform
from relight.engine.startup.model import BlankModel
from tests.support.checkpoints import ids
from tests.support.engines import LocalEngine, describe
from tests.support.families import wandering

REAL = os.environ.get("RELIGHT_TEST_REAL")
pytestmark = pytest.mark.skipif(not REAL, reason="RELIGHT_TEST_REAL names no folder of published files")

ATTENTION, DELTA_NET = {"self_attn.qkv_proj", "self_attn.o_proj"}, {"linear_attn.in_proj", "linear_attn.out_proj"}
MLP, EXPERTS = {"mlp.gate_up_proj", "mlp.down_proj"}, {"mlp.experts.gate_up", "mlp.experts.down"}
SHARED_EXPERT = {"mlp.shared_expert.gate_up_proj", "mlp.shared_expert.down_proj"}
QUANTIZED = {  # the layers that each model has in each kind of number
    "Qwen3.6-27B-NVFP4": {"fp8": ATTENTION | DELTA_NET, "nvfp4": MLP | {"lm_head"}},
    "Qwen3.6-35B-A3B-NVFP4": {"fp8": ATTENTION | DELTA_NET, "nvfp4": EXPERTS | SHARED_EXPERT | {"lm_head"}},
    "gemma-4-31B-it-NVFP4": {"nvfp4": MLP},
    "nvidia--Qwen3-235B-A22B-NVFP4": {"nvfp4": ATTENTION | EXPERTS},
    "nvidia--Llama-3.1-70B-Instruct-FP8": {"fp8": ATTENTION | MLP},
    "Qwen--Qwen3-32B-FP8-Static-PerTensor": {"fp8": ATTENTION | MLP},
    "gpt-oss-20b": {"mxfp4": EXPERTS},
    "gpt-oss-120b": {"mxfp4": EXPERTS},
}
FEWER = {  # what the CPU can start with, where that is not just the first layer
    "Qwen3.6-27B-NVFP4": {"num_hidden_layers": 4},
    "Qwen3.6-35B-A3B-NVFP4": {"num_hidden_layers": 4, "num_experts": 16},
    "gemma-4-31B-it-NVFP4": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "nvidia--Qwen3-235B-A22B-NVFP4": {"num_experts": 16},
    "gpt-oss-20b": {"num_hidden_layers": 2, "num_local_experts": 6},
    "gpt-oss-120b": {"num_hidden_layers": 2, "num_local_experts": 6},
}


def blank(name, **options):
    options, spec = describe(Path(REAL, "configs", name), {"load_format": "dummy", "dtype": "bfloat16"} | options)
    return BlankModel(options, spec, choose_platform(options, spec, []))


@pytest.mark.parametrize("name", QUANTIZED)
def test_the_layers_that_the_config_names_are_quantized(name):
    found = {}
    for path, scheme in blank(name, hf_overrides={"num_hidden_layers": 4}).storage.schemes.items():
        found.setdefault(scheme.numbers, set()).add(re.sub(r".*\.\d+\.", "", path))
    assert found == QUANTIZED[name]


def test_gpt_oss_120b_takes_hardly_more_memory_than_its_format():
    model = blank("gpt-oss-120b")
    in_experts = 36 * 128 * 3 * 2880 * 2880
    stored_bytes = in_experts * 17 // 32 + 2 * (model.num_parameters - in_experts)
    print(f"{model.weight_bytes / 2**30:.1f} GiB, for {stored_bytes / 2**30:.1f} GiB in the checkpoint")
    assert stored_bytes < model.weight_bytes < 1.03 * stored_bytes


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANTIZED)
def test_a_model_starts_with_dummy_weights_and_fewer_layers(name):
    fewer = {"num_hidden_layers": 1, "vocab_size": 1024} | FEWER.get(name, {})
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "max_model_len": 256, "kv_cache_tokens": 16384}
    options = {"load_format": "dummy", "dtype": "bfloat16", "hf_overrides": fewer}
    [outcome] = LocalEngine(Path(REAL, "configs", name), **options, **sizes).run([wandering(ids(20), 2)])
    assert len(outcome.tokens) == 2
    assert all(-70 < logprob < 0 for logprob in outcome.logprobs)  # Gemma's logits reach their cap of 30
