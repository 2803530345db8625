"""The real GPT-2 in float32, against transformers."""

from relight.core.options import EngineOptions
from relight.front.checkpoint import hub
from relight.text.tokenizer import Tokenizer
from tests.support.engines import LocalEngine, record
from tests.support.families import errors
from tests.support.oracle import NEAR_TIE, Oracle

GPT2 = "openai-community/gpt2"
TEXTS = "The capital of France is", "A lighthouse keeper writes down the weather each morning: the wind, the waves, and"


def test_gpt2_equals_transformers():
    options = EngineOptions(GPT2)
    hub.fetch_weights(options, folder := hub.model_folder(options))
    engine = LocalEngine(folder, kv_cache_tokens=128, max_num_batched_tokens=12, max_num_seqs=2)
    oracle, prompts = Oracle(folder), list(map(Tokenizer(folder).encode, TEXTS))
    outcomes = engine.check_greedy(oracle, prompts)
    [scored] = engine.run([record(prompts[1], 0, prompt_logprobs=0)])
    runs = [(prompt, outcome.tokens, outcome.logprobs) for prompt, outcome in zip(prompts, outcomes, strict=True)]
    error = errors(oracle, [*runs, (prompts[1][:1], prompts[1][1:], scored.prompt_logprobs)]).max()
    print(f"worst logprob error {error:.1e}")
    assert error < NEAR_TIE
