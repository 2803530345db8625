"""Draft heads on an H100, at the real widths with random weights: they change no token and no logprob."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from relight import SamplingParams
from relight.bench.workloads import SHAPES
from tests.support.checkpoints import ids
from tests.support.invariance import check_identical, generate, requests, start_engines
from tests.support.tensors import on_hopper

pytestmark = [pytest.mark.gpu, on_hopper]

VOCAB = 32768
QWEN = SHAPES["qwen3.8-27b"] | {"num_hidden_layers": 4, "vocab_size": VOCAB}
QWEN_MOE = SHAPES["qwen3.6-35b-a3b"] | {"num_hidden_layers": 4, "vocab_size": VOCAB}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "vocab_size": VOCAB}
GEMMA = SHAPES["gemma4-31b"] | TWO_LAYERS
ASSISTANT = {
    "architectures": ["Gemma4AssistantForCausalLM"],
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": GEMMA["hidden_size"],
    "text_config": GEMMA | {"hidden_size": 1024, "intermediate_size": 8192, "num_kv_shared_layers": 2},
}
BLOCK = {"mask_token_id": VOCAB - 1, "target_layer_ids": [0, 2], "block_size": 16}
DFLASH = TWO_LAYERS | {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "dflash_config": BLOCK}
DFLASH |= {"hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 32, "num_key_value_heads": 8}
DFLASH |= {"head_dim": 128, "sliding_window": 2048, "use_sliding_window": True, "num_target_layers": 4}
# With random weights, it takes many candidates for one to be right.
SECOND = {"block_size": 8, "conv_group_size": 16, "conv_kernel_size": 2, "selector_rank": 256, "selector_top_k": 8192}
DFLASH2 = DFLASH | {"architectures": ["DFlash2DraftModel"], "is_causal": False, "dflash_config": BLOCK | SECOND}
PAIRS = {
    "mtp": (QWEN, None),
    "mtp with experts": (QWEN_MOE, None),
    "assistant": (GEMMA, ASSISTANT),
    "dflash": (QWEN, DFLASH),
    "dflash2": (QWEN, DFLASH2),
}


@pytest.fixture(scope="module", params=PAIRS)
def engines(request, hook, tmp_path_factory):
    (target, head), drafter = PAIRS[request.param], "mtp"
    if head:
        drafter = tmp_path_factory.mktemp("head")
        (drafter / "config.json").write_text(json.dumps(head))
    drafting = {"speculative_model": str(drafter), "adaptive_drafting": False}
    options = {
        "plain": {"kv_cache_memory_bytes": 3 * 2**30, "num_speculative_tokens": 0},
        "roomy": drafting | {"kv_cache_memory_bytes": 6 * 2**30, "standby": True},
        "cramped": drafting | {"kv_cache_tokens": 12_000 if head is ASSISTANT else 30_000, "swap_space": 0},
    }
    with start_engines(tmp_path_factory.mktemp("shape"), target, hook, options) as started:
        yield started


@pytest.fixture(scope="module")
def expected(engines):
    return generate(engines["plain"], *requests(), "plain")


def test_greedy_and_seeded_and_then_from_the_cache(engines, expected):
    llm = engines["roomy"]
    check_identical(generate(llm, *requests(), "twice"), expected)
    outputs = generate(llm, *requests(), "twice")
    check_identical(outputs, expected)
    assert sum(output.num_cached_tokens > 0 for output in outputs) > 60
    counts = llm.status()["speculation"]
    assert counts["accepted_tokens"] < counts["draft_tokens"]


def test_when_drafts_are_accepted(engines):
    """At this temperature the shared noise decides, so that even a random head is often right."""
    llm, prompts = engines["roomy"], [ids(20 + number, number, 10_000) for number in range(100)]
    params = [SamplingParams(temperature=30, seed=n, max_tokens=40, logprobs=1, ignore_eos=True) for n in range(100)]
    before = llm.status()["speculation"]["accepted_tokens"]
    check_identical(generate(llm, prompts, params, "hot"), generate(engines["plain"], prompts, params, "hot"))
    assert llm.status()["speculation"]["accepted_tokens"] - before > 100


def test_under_preemption(engines, expected):
    llm, short = engines["cramped"], SamplingParams(max_tokens=2)
    with ThreadPoolExecutor() as pool:
        outputs = pool.submit(generate, llm, *requests(), "cramped")
        while not outputs.done():  # other calls, for which the large one must give way
            generate(llm, [[number] * 20 for number in range(4)], short, "others")
            time.sleep(0.02)
    check_identical(outputs.result(), expected)
    assert llm.status()["preemptions"] >= 5


def test_across_a_sigkill_with_a_round_in_flight(engines, expected, hook):
    llm = engines["roomy"]
    hook.arm(
        "disarm(); os.kill(os.getpid(), signal.SIGKILL)", when="serving and sum(c.slack for c in step.chunks) > 20"
    )
    check_identical(generate(llm, *requests(), "killed"), expected)
    assert llm.status()["restarts"] == 1
