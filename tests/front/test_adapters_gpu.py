"""On an H100, a request's bits depend on its own adapter, and on nothing else in its batch."""

import pytest

from benchmarks.adapters import save_random_adapter
from tests.front.test_quantized_invariance_gpu import DRAFTED_IN_ODD_CHUNKS, HYBRID, LLAMA, PLAIN, gptq
from tests.support.invariance import check_identical, requests, start_engines
from tests.support.tensors import on_hopper

pytestmark = [pytest.mark.gpu, on_hopper]

MODELS = {"dense": LLAMA, "int4 with act-order": LLAMA | gptq(4, act_order=True), "hybrid in fp8": HYBRID}
RANKS = [1, 8, 16, 16, 17, 32, 40, 64]


@pytest.mark.parametrize("model", MODELS)
def test_nothing_around_a_request_with_an_adapter_changes_a_bit(hook, tmp_path, model):
    def generate(llm, loras, salt, part=slice(None)):
        salted = [{"prompt_token_ids": prompt, "cache_salt": salt} for prompt in prompts]
        return llm.generate(salted[part], params[part], use_tqdm=False, lora_request=loras[part])

    common = {"kv_cache_memory_bytes": 2**30, "swap_space": 0, "enable_lora": True, "max_lora_rank": max(RANKS)}
    options = {"plain": common | PLAIN | {"max_loras": 8}, "few": common | DRAFTED_IN_ODD_CHUNKS | {"max_loras": 3}}
    with start_engines(tmp_path, MODELS[model] | {"vocab_size": 16384}, hook, options) as engines:
        (plain, few), (prompts, params) = engines.values(), requests()
        kinds = [save_random_adapter(tmp_path, tmp_path / str(seed), rank, seed) for seed, rank in enumerate(RANKS)]
        loras = ([*kinds, None] * 12)[:100]
        alone = [generate(plain, loras, "alone", slice(number, number + 1))[0] for number in range(100)]
        without = generate(plain, [None] * 100, "without")
        is_same = [
            one.outputs[0].logprobs == other.outputs[0].logprobs for one, other in zip(alone, without, strict=True)
        ]
        assert is_same == [lora is None for lora in loras]

        check_identical(generate(plain, loras, "batch"), alone)
        check_identical(generate(few, loras, "few slots"), alone)
        well_into_their_outputs = "serving and 1 < step.num_tokens == len(step.chunks) < 75"
        hook.arm("disarm(); os.kill(os.getpid(), signal.SIGKILL)", when=well_into_their_outputs)
        check_identical(generate(plain, loras, "killed"), alone)
        assert (plain.status()["restarts"], plain.status()["batch_invariant"]) == (1, True)
