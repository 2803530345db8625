"""Every causal LM in transformers equals it through the fallback, or is refused by name."""

import pytest
import transformers
from huggingface_hub import snapshot_download

from relight import LLM, SamplingParams
from tests.fallback.write_list import PAGE, listed
from tests.support.architectures import ARCHITECTURES, judge
from tests.support.oracle import NEAR_TIE, Oracle

IN_CI = {
    "gpt_neox": "partial RoPE, layer norms, and renamed tensors",
    "cohere2": "interleaved RoPE, windows, a tied head and scaled logits",
    "olmo3": "norms of whole queries and keys, and windows",
    "gemma2": "both soft caps",
    "gpt_oss": "sinks, and transposed experts with biases",
    "deepseek_v3": "latent attention, and experts that are stacked as they load",
    "granitemoe": "multipliers, and experts under other names",
    "diffllama": "two calls of attention in each layer",
    "bert": "learned positions, and a head with a tied bias",
    "gemma3": "a vision tower that is left out",
}
DRAFT_HEADS = "gemma4_assistant", "gemma4_unified_assistant"
PYTHIA = "EleutherAI/pythia-160m"


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=() if name in IN_CI else pytest.mark.slow) for name in ARCHITECTURES]
)
def test_it_equals_transformers_or_is_refused_by_name(tmp_path, model_type):
    error, refusal = judge(tmp_path, model_type)
    print(refusal or f"the largest error is {error:.1e}")
    if refusal:
        assert model_type not in IN_CI
        is_head = model_type in DRAFT_HEADS
        words = "is a draft head and cannot run by itself" if is_head else "is not supported through transformers: "
        assert words in refusal
        assert "cannot be checked" not in refusal
    else:
        assert error < NEAR_TIE
    version, served, _ = listed(PAGE.read_text())
    if version == transformers.__version__:
        assert (model_type in served) == (refusal is None)


def test_the_manual_lists_every_architecture():
    version, served, refused = listed(PAGE.read_text())
    assert len(served) >= 60
    assert served.isdisjoint(refused)
    if version == transformers.__version__:
        assert served | refused == set(ARCHITECTURES)


@pytest.mark.slow
def test_the_real_pythia():
    folder = snapshot_download(PYTHIA, allow_patterns=["*.json", "*.safetensors"])
    prompts = ["The capital of France is", "def fibonacci(n):\n" * 30]
    with LLM(PYTHIA, device="cpu", kv_cache_tokens=2048, max_num_batched_tokens=64) as llm:
        outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=24, logprobs=0), use_tqdm=False)
    print(outputs[0].outputs[0].text)
    Oracle(folder).check_outputs(outputs)
