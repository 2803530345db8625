"""What FP8 costs in accuracy: a fixed text is scored on the CPU, dense and with each kind of rounding.

python -m benchmarks.quantization_error HuggingFaceTB/SmolLM2-135M-Instruct
"""

import dataclasses
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

from relight.core.options import EngineOptions
from relight.core.record import Record, Sampling
from relight.engine.startup.device import choose_platform
from relight.engine.startup.startup import start_engine
from relight.front.checkpoint import hub
from relight.front.checkpoint.config import describe_model
from relight.text.tokenizer import Tokenizer

PASSAGES, LENGTH = 16, 512
ROUNDINGS = (), ("weights",), ("weights", "activations"), ("cache",), ("weights", "activations", "cache")


def passages(folder: Path) -> list[list[int]]:
    """Evenly spaced through the Python language reference, as `help()` has it."""
    tokenizer = Tokenizer(folder, False).hf
    texts = dict.fromkeys(topics[name] for name in sorted(topics))
    tokens = [token for text in texts for token in tokenizer.encode(text, verbose=False)]
    stride = len(tokens) // PASSAGES
    return [tokens[start : start + LENGTH] for start in range(0, PASSAGES * stride, stride)]


@torch.inference_mode()
def score(folder: Path, prompts: list[list[int]], rounded: tuple[str, ...]) -> Tensor:
    """The logprob of each token but the first of a passage. The reference operations round as the kernels do."""
    quantization, cache = "fp8" if "weights" in rounded else None, "fp8" if "cache" in rounded else "auto"
    options = EngineOptions(str(folder), device="cpu", quantization=quantization, kv_cache_dtype=cache, max_num_seqs=1)
    spec, activations = describe_model(folder), "activations" in rounded
    platform = choose_platform(options, spec, [])
    platform = dataclasses.replace(platform, fp8_gemms=activations, packs_for_cpu=not activations)
    engine, _ = start_engine(options, spec, platform, [])
    logprobs = []
    for number, prompt in enumerate(prompts):
        engine.scheduler.submit(Record(id=number, prompt=prompt, sampling=Sampling(max_tokens=0, prompt_logprobs=0)))
        while engine.busy:
            logprobs += [ranking.logprob for item in engine.advance() for ranking in item.prompt_logprobs or ()]
    return torch.tensor(logprobs, dtype=torch.float64)


if __name__ == "__main__":
    folder = hub.model_folder(model := EngineOptions(sys.argv[1]))
    hub.fetch_weights(model, folder)
    prompts, dense = passages(folder), None
    print("| In FP8 | Mean logprob error | 99th percentile | Perplexity | Change |\n|---|---|---|---|---|")
    for rounded in ROUNDINGS:
        found = score(folder, prompts, rounded)
        dense = found if dense is None else dense
        error, change = (found - dense).abs(), (dense - found).mean().expm1()
        figures = f"{error.mean():.3f} | {error.quantile(0.99):.2f} | {(-found.mean()).exp():.2f} | {change:+.1%}"
        print(f"| {', '.join(rounded) or 'nothing'} | {figures} |", flush=True)
