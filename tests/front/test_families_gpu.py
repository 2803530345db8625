"""Other families than Llama on an H100, with random weights: nothing around a request changes a bit of its output."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from relight import SamplingParams, StartupError
from relight.bench.workloads import SHAPES
from tests.support.engines import LocalEngine
from tests.support.families import MINISTRAL3_ROPE, save_variant
from tests.support.invariance import check_drafts, check_identical, generate, generate_alone, requests, start_engines
from tests.support.tensors import on_hopper

pytestmark = [pytest.mark.gpu, on_hopper]

# The real widths in bfloat16, cut down so that four engines share the card. Each keeps every kind of its layers.
CUT_DOWN = {"num_hidden_layers": 5, "vocab_size": 32768, "quantization_config": None}
GEMMA_4 = CUT_DOWN | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
E2B = {"hidden_size": 1536, "intermediate_size": 6144, "num_attention_heads": 8, "num_key_value_heads": 1}
E2B |= {"num_global_key_value_heads": None, "attention_k_eq_v": False, "hidden_size_per_layer_input": 256}
E2B |= {"num_hidden_layers": 12, "num_kv_shared_layers": 6, "use_double_wide_mlp": True, "sliding_window": 512}
# These three have their variant's structure, at the widths of a neighbour or transformers' defaults.
E4B = E2B | {"num_key_value_heads": 2, "use_double_wide_mlp": False}
UNIFIED = {"architectures": ["Gemma4UnifiedForCausalLM"], "model_type": "gemma4_unified_text"}
UNIFIED |= {"num_global_key_value_heads": 1, "enable_moe_block": None, "hidden_size_per_layer_input": None}
MISTRAL = {"model_type": "mistral", "num_hidden_layers": 2, "vocab_size": 32768, "sliding_window": None}
MINISTRAL_3 = {"architectures": ["Ministral3ForCausalLM"], "model_type": "ministral3", "num_hidden_layers": 2}
MODELS = {
    "qwen3.8-27b": SHAPES["qwen3.8-27b"] | CUT_DOWN,
    "qwen3.6-35b-a3b": SHAPES["qwen3.6-35b-a3b"] | CUT_DOWN,
    "gemma4-31b": SHAPES["gemma4-31b"] | GEMMA_4,
    "gemma4-26b-a4b": SHAPES["gemma4-26b-a4b"] | GEMMA_4 | {"num_experts": 32},
    "gemma4-e2b": SHAPES["gemma4-31b"] | CUT_DOWN | E2B | {"vocab_size_per_layer_input": 32768},
    "gemma4-e4b": SHAPES["gemma4-31b"] | CUT_DOWN | E4B | {"vocab_size_per_layer_input": 32768},
    "gemma4-12b": SHAPES["gemma4-31b"] | GEMMA_4 | UNIFIED,
    "mistral-small-3": {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "model_type": "mistral3",
        "text_config": MISTRAL,
    },
    "gpt-oss-bfloat16": SHAPES["gpt-oss-20b"] | CUT_DOWN | {"num_hidden_layers": 2},
    "gpt-oss-mxfp4": SHAPES["gpt-oss-20b"] | {"num_hidden_layers": 2, "vocab_size": 32768},
    "ministral-3": SHAPES["llama-8b"]
    | CUT_DOWN
    | MINISTRAL_3
    | {"rope_parameters": MINISTRAL3_ROPE | {"original_max_position_embeddings": 256}},
}
ENGINES = {
    "roomy": {"kv_cache_memory_bytes": 6 * 2**30},
    "odd chunks": {"kv_cache_memory_bytes": 2**30, "max_num_batched_tokens": 173, "enforce_eager": True},
    "cramped": {"kv_cache_tokens": 30_000, "swap_space": 0},
    "drafted": {"kv_cache_memory_bytes": 2**31, "speculative_model": "ngram", "adaptive_drafting": False},
}
# Without recurrent states beside them, and with windows, the same tokens take less room.
WITHOUT_STATES = {
    "roomy": {"kv_cache_memory_bytes": 3 * 2**30},
    "cramped": {"kv_cache_tokens": 12_000, "swap_space": 0},
}


@pytest.fixture(scope="module", params=MODELS)
def engines(request, hook, tmp_path_factory):
    config = {key: value for key, value in MODELS[request.param].items() if value is not None}
    options = ENGINES if "qwen" in request.param else ENGINES | WITHOUT_STATES
    with start_engines(tmp_path_factory.mktemp("shape"), config, hook, options) as started:
        yield started


@pytest.fixture(scope="module")
def alone(engines):
    return generate_alone(engines["roomy"])


def test_in_a_full_batch_and_then_from_the_cache(engines, alone):
    check_identical(generate(engines["roomy"], *requests(), "twice"), alone)
    outputs = generate(engines["roomy"], *requests(), "twice")
    assert sum(output.num_cached_tokens > 0 for output in outputs) > 60
    check_identical(outputs, alone)


def test_in_odd_chunks(engines, alone):
    check_identical(generate(engines["odd chunks"], *requests(), "chunks"), alone)


def test_under_preemption(engines, alone):
    """Admission leaves room for outputs this short, so it takes other calls, for which the large one must give way."""
    llm, short = engines["cramped"], SamplingParams(max_tokens=2)
    with ThreadPoolExecutor() as pool:
        outputs = pool.submit(generate, llm, *requests(), "cramped")
        while not outputs.done():
            generate(llm, [[number] * 20 for number in range(4)], short, "others")
            time.sleep(0.02)
    check_identical(outputs.result(), alone)
    assert llm.status()["preemptions"] >= 5


def test_with_drafts(engines, alone):
    check_drafts(engines["drafted"], alone)


def test_across_a_sigkill(engines, alone, hook):
    llm, well_into_their_outputs = engines["roomy"], "serving and 40 < step.num_tokens == len(step.chunks) < 75"
    hook.arm("disarm(); os.kill(os.getpid(), signal.SIGKILL)", when=well_into_their_outputs)
    check_identical(generate(llm, *requests(), "killed"), alone)
    assert llm.status()["restarts"] == 1


def test_heads_that_the_kernels_cannot_take_are_refused(tmp_path):
    with pytest.raises(StartupError, match="keys of 24 and values of 40 are not supported on a GPU"):
        LocalEngine(save_variant(tmp_path, "qwen3.5-uneven"), device="cuda")
