"""On an H100, quantized models are batch invariant too. Each is a few layers of real widths, with random weights.

The models share nothing and are small, so `--numprocesses` can run them side by side on one card.
"""

import pytest

from relight import SamplingParams
from relight.bench.workloads import SHAPES
from tests.support.checkpoints import ids
from tests.support.invariance import check_drafts, check_identical, generate, generate_alone, requests, start_engines
from tests.support.quantized import modelopt_config
from tests.support.tensors import on_hopper

pytestmark = [pytest.mark.gpu, on_hopper]


def gptq(bits, act_order=False):
    return {"quantization_config": {"quant_method": "gptq", "bits": bits, "group_size": 128, "desc_act": act_order}}


def fp8(method="fp8", **settings):
    return {"quantization_config": {"quant_method": method} | settings}


LLAMA = SHAPES["llama-8b"] | {"num_hidden_layers": 2}
QWEN2 = SHAPES["qwen2-7b"] | {"num_hidden_layers": 2}  # it has biases, and segments of uneven lengths
MIXTURE = SHAPES["llama-1b"] | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,
    "num_experts": 32,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
HYBRID = SHAPES["qwen3.6-35b-a3b"] | {"num_hidden_layers": 5, "num_experts": 32}  # in FP8 with block scales
FP8_AND_NVFP4 = modelopt_config(  # as NVIDIA's checkpoint of that model has them
    "MIXED_PRECISION",
    ignore=[],
    quantized_layers={"lm_head": {"quant_algo": "W4A16_NVFP4"}}
    | {
        f"model.layers.{number}.{module}": {"quant_algo": "W4A16_NVFP4" if module == "mlp" else "FP8"}
        for number in range(HYBRID["num_hidden_layers"])
        for module in ("mlp", "linear_attn", "self_attn")
    },
)
MODELS = {  # the config and the cache's dtype
    "int4": (LLAMA | gptq(4), "auto"),
    "int4 with act-order": (QWEN2 | gptq(4, act_order=True), "auto"),
    "int8": (LLAMA | gptq(8), "auto"),
    "fp8 by channel": (QWEN2 | fp8("fbgemm_fp8"), "auto"),
    "fp8 by tensor with an fp8 cache": (LLAMA | fp8(), "fp8"),
    "fp8 by block": (LLAMA | fp8(weight_block_size=[128, 128]), "auto"),
    "fp8 weights by channel": (LLAMA | fp8("fbgemm_fp8", activation_scale_ub=1200.0), "auto"),
    "fp8 weights by block": (LLAMA | fp8(weight_block_size=[128, 128], activation_scale_ub=1200.0), "auto"),
    "int4 experts": (MIXTURE | gptq(4), "auto"),
    "nvfp4": (QWEN2 | {"quantization_config": modelopt_config("NVFP4")}, "auto"),
    "mxfp4 experts": (MIXTURE | {"quantization_config": {"quant_method": "mxfp4"}}, "auto"),
    "hybrid with fp8 and nvfp4": (HYBRID | {"quantization_config": FP8_AND_NVFP4}, "auto"),
    "gpt-oss": (SHAPES["gpt-oss-20b"] | {"num_hidden_layers": 2}, "auto"),
    "hybrid with fp8 experts and an fp8 cache": (HYBRID, "fp8"),
}
PLAIN = {"max_num_batched_tokens": 2048, "max_num_seqs": 256}
DRAFTED_IN_ODD_CHUNKS = {
    "max_num_batched_tokens": 173,
    "enforce_eager": True,
    "speculative_model": "ngram",
    "adaptive_drafting": False,
}


@pytest.fixture(params=MODELS)
def engines(request, hook, tmp_path):
    config, cache_dtype = MODELS[request.param]
    common = {"kv_cache_dtype": cache_dtype, "kv_cache_memory_bytes": 2**30, "swap_space": 0}
    options = {"plain": common | PLAIN, "drafted": common | DRAFTED_IN_ODD_CHUNKS}
    with start_engines(tmp_path, config | {"vocab_size": 16384}, hook, options) as started:
        yield started.values()
    hook.disarm()


def test_nothing_around_a_request_changes_a_bit(engines, hook):
    plain, drafted = engines
    (prompts, params), alone = requests(), generate_alone(plain)

    others = [ids(1 + number % 50, number, 10_000) for number in range(200)]
    their_params = [SamplingParams(max_tokens=1 + number % 60, ignore_eos=True) for number in range(200)]
    check_identical(generate(plain, prompts + others, params + their_params, "batch"), alone)

    check_drafts(drafted, alone)

    well_into_their_outputs = "serving and 1 < step.num_tokens == len(step.chunks) < 75"
    hook.arm("disarm(); os.kill(os.getpid(), signal.SIGKILL)", when=well_into_their_outputs)
    check_identical(generate(plain, prompts, params, "killed"), alone)
    assert (plain.status()["restarts"], plain.status()["batch_invariant"]) == (1, True)
