"""What only a GPU shows: 16-bit types, graphs, overlap, a huge cache and the memory plan."""

import numpy as np
import pytest
import torch

from relight import LLM, SamplingParams, StartupError
from relight.ops import reference
from relight.ops.layout import AttentionMetadata, KVCache
from relight.ops.settings import Angles, Scoring
from tests.support.checkpoints import ids, save_llama
from tests.support.engines import LocalEngine, record
from tests.support.heads import HEADS, save_pair
from tests.support.oracle import Oracle

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("_leave_the_card_empty")]

VOCAB = 32000
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}
PROMPTS = [ids(length, vocab=VOCAB) for length in (1, 5, 63, 64, 65, 300, 1500)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 8}
    return save_llama(
        tmp_path_factory.mktemp("medium"),
        dtype=torch.bfloat16,
        vocab_size=VOCAB,
        max_position_embeddings=4096,
        initializer_range=0.04,
        rope_parameters=LLAMA3,
        **sizes,
    )


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder, "cuda")


def start(folder, **options):
    return LocalEngine(folder, **{"device": "cuda", "max_num_seqs": 16, "kv_cache_tokens": 8192} | options)


def mean_error(oracle, tokens, logprobs):
    """Against float32, over the outputs of PROMPTS."""
    exact = [
        oracle.logprobs(prompt, each)[range(len(each)), each] for prompt, each in zip(PROMPTS, tokens, strict=True)
    ]
    return (torch.cat(exact) - torch.cat([torch.as_tensor(each) for each in logprobs])).abs().mean().item()


@pytest.mark.parametrize("enforce_eager", [False, True], ids=["graphs", "eager"])
def test_float32_equals_transformers(folder, oracle, enforce_eager):
    engine = start(folder, dtype="float32", enforce_eager=enforce_eager, max_num_batched_tokens=700)
    assert bool(engine.ready.num_graphs) != enforce_eager
    engine.check_greedy(oracle, PROMPTS, max_tokens=70)


@pytest.mark.parametrize("enforce_eager", [False, True], ids=["graphs", "eager"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.3), ("float16", 0.04)])
def test_16_bits_are_as_close_to_float32_as_in_transformers(folder, oracle, dtype, tolerance, enforce_eager):
    engine = start(folder, dtype=dtype, enforce_eager=enforce_eager, max_num_batched_tokens=700)
    outcomes = engine.check_greedy(oracle, PROMPTS, max_tokens=70, tolerance=tolerance)
    tokens, peer = [outcome.tokens for outcome in outcomes], Oracle(folder, "cuda", getattr(torch, dtype))
    theirs = [peer.logprobs(prompt, each)[range(70), each] for prompt, each in zip(PROMPTS, tokens, strict=True)]
    errors = mean_error(oracle, tokens, [outcome.logprobs for outcome in outcomes]), mean_error(oracle, tokens, theirs)
    print(f"mean logprob error in {dtype}: ours {errors[0]:.4f}, transformers' {errors[1]:.4f}")
    assert errors[0] < 1.2 * errors[1]


def test_the_references_run_on_a_gpu_as_they_must_on_an_old_one(folder, oracle):
    engine = start(folder, dtype="float16", platform={"ops": reference, "graphs": False})
    engine.check_greedy(oracle, PROMPTS, tolerance=0.04)


def test_the_highest_blocks_of_a_huge_cache_give_the_same_result_as_the_lowest(tmp_path):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    engine = start(save_llama(tmp_path, **shape), kv_cache_tokens=2**21 + 2**12)
    pool, keys = engine.scheduler.cache.pool, engine.store.buffer[0, 0]

    def run(salt):
        outcomes = engine.run([record(ids(length), 70, salt=salt) for length in (3, 200, 200)])
        return [(outcome.tokens, outcome.logprobs) for outcome in outcomes]

    lowest = run(b"low")
    first_beyond = 2**31 // keys[0].numel()
    pool._blank = list(range(first_beyond, pool.num_pages + 1))
    pool.num_pages = pool.num_free  # the others do not count as held
    assert keys[first_beyond:].isnan().all()
    assert run(b"high") == lowest
    assert not keys[first_beyond:].isnan().all()


@pytest.mark.parametrize("drafter", [None, "model", "ngram", *HEADS])
def test_once_started_no_step_compiles_or_makes_the_host_wait(folder, drafter, tmp_path):
    import triton

    drafting = {"speculative_model": drafter, "adaptive_drafting": False} if drafter else {}
    if drafter == "model":
        drafting["speculative_model"] = str(save_llama(tmp_path, vocab_size=VOCAB - 64))
    elif drafter in HEADS:
        folder, drafting["speculative_model"] = save_pair(tmp_path, drafter)
    engine = start(folder, max_num_seqs=256, max_num_batched_tokens=2048, kv_cache_tokens=32768, **drafting)
    kinds = [
        {},
        {"temperature": 0.8, "top_k": 20, "logprobs": 3},
        {"repetition_penalty": 1.2, "logit_bias": {3: 1.0}, "allowed_ids": (3, 4, 5), "prompt_logprobs": 1},
        {"temperature": 1.0, "top_p": 0.9, "min_tokens": 3, "stop_ids": frozenset([2]), "bad_words": ((4, 5),)},
    ]
    compiled = []
    triton.knobs.runtime.jit_cache_hook = lambda **details: compiled.append(details["repr"])
    torch.cuda.set_sync_debug_mode("error")  # waiting for a step's fence is not among the calls that this catches
    try:
        for count in 1, 3, 16, 17, 40, 100, 150, 250:
            for kind in [*([kind] for kind in kinds), kinds]:
                prompts = [ids(1 + index * 7 % 90, index % 50) for index in range(count)]
                engine.run([record(prompt, 5, **kind[index % len(kind)]) for index, prompt in enumerate(prompts)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
        triton.knobs.runtime.jit_cache_hook = None
    assert compiled == []
    assert bool(engine.scheduler.load().drafts) == bool(drafter)


@pytest.mark.parametrize("drafted", [False, True])
def test_the_gpu_is_chosen_and_its_memory_plan_holds_under_the_worst_load(folder, oracle, drafted):
    allowed = 0.08 * torch.cuda.get_device_properties(0).total_memory
    drafting = {"speculative_model": folder, "adaptive_drafting": False} if drafted else {}
    with LLM(folder, gpu_memory_utilization=0.08, max_num_batched_tokens=2**20, **drafting) as llm:
        assert (llm.engine_info.device, llm.engine_info.dtype) == ("cuda", "bfloat16")
        assert "max_num_batched_tokens is lowered" in llm.engine_info.notices[0]
        greedy = SamplingParams(temperature=0, logprobs=0, ignore_eos=True)
        oracle.check_outputs(llm.generate(PROMPTS, greedy, use_tqdm=False), tolerance=0.3)
        heavy = SamplingParams(top_p=0.9, repetition_penalty=1.1, logprobs=20, max_tokens=30, ignore_eos=True)
        outputs = llm.generate([ids(50 + seed, seed, VOCAB) for seed in range(800)], heavy, use_tqdm=False)
        assert {len(output.outputs[0].token_ids) for output in outputs} == {30}
        assert 0.7 * allowed < llm.status()["peak_memory_bytes"] < allowed


def test_a_cache_that_cannot_fit_the_card_is_refused(folder):
    with pytest.raises(StartupError, match=r"does not fit: the card has .* ask for at most \d+ tokens"):
        start(folder, kv_cache_tokens=10**9)


def test_tokens_beyond_element_2_31_of_a_step_are_computed_like_the_first():
    from relight.ops import kernels

    count, heads, dim, length = 2**19 + 128, 32, 128, 64
    first = torch.randn(length, heads + 2, dim, device="cuda", dtype=torch.bfloat16)
    qkv, angles = first.repeat(count // length, 1, 1), torch.zeros(count, dim // 2, device="cuda")
    numbers = torch.arange(count + 1, device="cuda", dtype=torch.int32)
    rows = np.arange(count // length)
    cache = KVCache(*qkv.new_empty(2, 1 + len(rows), 1, length, dim))
    plan = kernels.plan_attention(rows, rows * 0 + length, rows * 0 + length, heads, cache)
    layout = AttentionMetadata(numbers[: len(rows), None] + 1, torch.from_numpy(plan).cuda(), 0)
    q = kernels.rope_and_store(
        *qkv.flatten(1).split([heads * dim, dim, dim], 1), Angles(angles + 1, angles), cache, numbers + length
    )
    x = kernels.attention(q, cache, layout, Scoring(0.1)).flatten(1)
    assert x.numel() > 2**31
    products = [kernels.linear(x, x[:lines], None, gated) for lines, gated in [(64, True), (63, False)]]
    normed = kernels.norm(x, None, torch.ones_like(x[0]), None, 1e-5, "rms")[0]
    for out in x, normed, kernels.activate(x, "silu", True), *products:
        assert torch.equal(out[-length:], out[:length])
