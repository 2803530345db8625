"""Many samples under memory pressure give what they give with room to spare."""

import pytest

from relight import LLM, SamplingParams
from tests.support.checkpoints import ids, save_llama

STOPS = ["\nclass", "\ndef", "\n#", "\nif", "\nprint", "ee", "s,", " t"]


def run_both(llm):
    few = SamplingParams(n=4, temperature=0.1, top_k=-1, seed=1, max_tokens=300, ignore_eos=True)
    many = SamplingParams(n=200, top_p=0.95, temperature=0.8, seed=2, max_tokens=12, stop=STOPS)
    calls = ([ids(100)], few), ([ids(20 + 7 * seed, seed) for seed in range(12)], many)
    outputs = [
        (output, params) for prompts, params in calls for output in llm.generate(prompts, params, use_tqdm=False)
    ]
    return [(output.prompt_token_ids, params, sample) for output, params in outputs for sample in output.outputs]


@pytest.fixture(scope="module")
def roomy(tiny):
    with LLM(tiny, device="cpu", kv_cache_tokens=2**16) as llm:
        samples = run_both(llm)
        assert llm.status()["preemptions"] == 0
    assert len(samples) == 4 + 12 * 200
    assert {sample.finish_reason for *_, sample in samples} == {"stop", "length"}
    return samples


@pytest.mark.slow
@pytest.mark.parametrize("swap_space", [0, 0.00003, 1], ids=["none", "tiny", "ample"])
def test_samples_that_outgrow_the_cache_finish_unchanged_with_any_swap_space(tiny, tiny_oracle, roomy, swap_space):
    with LLM(tiny, device="cpu", kv_cache_tokens=512, swap_space=swap_space) as llm:
        samples, status = run_both(llm), llm.status()
    for (prompt, params, got), (*_, wanted) in zip(samples, roomy, strict=True):
        seed = params.seed + got.index
        tiny_oracle.check_same_sample(prompt, got.token_ids, wanted.token_ids, params.temperature, seed)
        assert got.token_ids != wanted.token_ids or (got.text, got.stop_reason) == (wanted.text, wanted.stop_reason)
    assert (status["preemptions"] > 0, status["restarts"], status["kv"]["held_tokens"]) == (True, 0, 0)
    assert (status["restored_tokens"] > 0) == (swap_space > 0)
    assert status["kv"]["host_tokens"] <= swap_space * 2**30 / 512  # bytes a token


@pytest.mark.parametrize("count", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_scoring_long_prompts_takes_bounded_memory(tmp_path, count):
    # Whole, each prompt's logits would take 1.6 GB.
    folder = save_llama(tmp_path, vocab_size=49152, max_position_embeddings=8192, num_hidden_layers=1)
    with LLM(folder, device="cpu", max_num_batched_tokens=8192) as llm:
        llm.generate(ids(5), use_tqdm=False)
        before, params = llm.status()["peak_memory_bytes"], SamplingParams(max_tokens=1, prompt_logprobs=5)
        outputs = llm.generate([ids(8000, seed) for seed in range(count)], params, use_tqdm=False)
        assert [len(output.prompt_logprobs) for output in outputs] == [8000] * count
        assert llm.status()["peak_memory_bytes"] - before < 0.8e9
