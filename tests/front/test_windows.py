"""Models with sliding windows, in real processes whose caches cannot hold every layer whole."""

import signal

import pytest

from relight import SamplingParams
from tests.support.faults import pid_of
from tests.support.oracle import Oracle
from tests.support.split import IN_DECODE, Counts, split_llm
from tests.support.windows import CACHE_TOKENS, LONGEST, OUTPUT, PROMPTS, save_windowed

slow = pytest.mark.slow


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name == "gemma3" else slow) for name in CACHE_TOKENS])
def test_split_serving_with_drafts_and_a_kill_equals_transformers(name, tiny, hook, tmp_path):
    folder = save_windowed(tmp_path, name)
    sizes = {"kv_cache_tokens": CACHE_TOKENS[name], "max_model_len": LONGEST, "max_num_batched_tokens": 61}
    drafting = {"speculative_model": "ngram", "ngram_prompt_lookup_min": 1, "adaptive_drafting": False}
    params = SamplingParams(temperature=0, max_tokens=OUTPUT, ignore_eos=True, logprobs=0)
    with split_llm(folder, hook, tokenizer=tiny, prefill_instances=1, **sizes, **drafting) as llm:
        counts, midway = Counts(llm), f"{IN_DECODE} and any(chunk.end > {LONGEST - 20} for chunk in step.chunks)"
        victim = pid_of(llm, "decode", replica=1)
        hook.arm(f"disarm(); os.kill({victim}, {signal.SIGKILL.value})", when=midway)
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], params, use_tqdm=False)
        status = llm.status()
        assert (status["restarts"], status["kv"]["held_tokens"]) == (1, 0)
        assert min(counts.since()["pulls"], status["speculation"]["draft_tokens"]) > 0
    assert {len(output.outputs[0].token_ids) for output in outputs} == {OUTPUT}
    Oracle(folder).check_outputs(outputs)
