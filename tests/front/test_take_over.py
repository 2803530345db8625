"""The cache outlives an engine of several ranks, one of several replicas, and a decode engine."""

import pytest

from relight import LLM, SamplingParams
from tests.support.checkpoints import ids
from tests.support.families import save_variant
from tests.support.faults import Hook

PARAMS = [SamplingParams(max_tokens=60, temperature=1, seed=seed, ignore_eos=True) for seed in range(4)]
SLOW = pytest.mark.slow
LAYOUTS = [
    pytest.param({"tensor_parallel_size": 2}, id="tensor"),
    pytest.param({"pipeline_parallel_size": 2}, id="pipeline", marks=SLOW),
    pytest.param({"data_parallel_size": 2}, id="replicas", marks=SLOW),
    pytest.param({"prefill_instances": 1}, id="split", marks=SLOW),
]


def generate(llm, prompts, params=PARAMS):
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "variant",
    ["qwen3.5", *(pytest.param(name, marks=SLOW) for name in ("qwen3", "gemma4-26b-a4b", "gpt-oss", "ministral-3"))],
)
def test_streams_go_on_from_their_blocks_and_both_tiers_still_hit(variant, layout, tmp_path, monkeypatch):
    (hook := Hook(tmp_path)).install(monkeypatch)
    folder, one_token = save_variant(tmp_path / "model", variant), SamplingParams(max_tokens=1)
    sizes = {"kv_cache_tokens": 2048, "swap_space": 0.1, "max_model_len": 512}
    with LLM(folder, device="cpu", skip_tokenizer_init=True, standby=True, **sizes, **layout) as llm:
        prompts, idle = [ids(150, number) for number in range(4)], [ids(400, ("idle", n)) for n in range(14)]
        expected = [output.outputs[0].token_ids for output in generate(llm, prompts)]
        for prompt in idle:
            generate(llm, [prompt], one_token)
        before = llm.status()
        hook.arm("disarm(); os._exit(1)", when="serving and any(chunk.end == 190 for chunk in step.chunks)")
        assert [output.outputs[0].token_ids for output in generate(llm, prompts)] == expected
        after = llm.status()
        assert after["restarts"] == 1
        # A decode engine computes a hybrid's tokens since the last state after each hand-over, too.
        assert after["recomputed_tokens"] - before["recomputed_tokens"] <= 4 * (16 + 6)
        assert min(generate(llm, [prompt], one_token)[0].num_cached_tokens for prompt in idle[::-1]) >= 368
        assert llm.status()["restored_tokens"] > after["restored_tokens"]
