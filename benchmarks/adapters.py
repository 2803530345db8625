"""What LoRA costs the `batch` workload: with slots that nothing uses, and with every request on one of 16 adapters.

    python -m benchmarks.adapters llama-8b

The weights and the adapters are random. Each adapter has rank 16 on every projection, and is in its slot before the
timing starts. Rates are medians, by the wall clock around `LLM.generate`.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from relight import LLM, LoRARequest, SamplingParams
from relight.bench.workloads import SHAPES, WORKLOADS

NUM_ADAPTERS, RANK = 16, 16
NOT_ADAPTED = "lm_head", "experts", "shared_expert_gate", "mlp.gate"


def save_random_adapter(model: Path, folder: Path, rank: int, seed: int) -> LoRARequest:
    """Write an adapter for every projection of a model of which only the config exists."""
    with torch.device("meta"):
        layers = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).named_modules()
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, layer in layers:
        if isinstance(layer, torch.nn.Linear) and not name.endswith(NOT_ADAPTED):
            for side, shape in ("A", (rank, layer.in_features)), ("B", (layer.out_features, rank)):
                values = torch.randn(shape, generator=generator) * (0.1 / shape[1]) ** 0.5
                tensors[f"base_model.model.{name}.lora_{side}.weight"] = values.bfloat16()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return LoRARequest(folder.name, 1 + seed, str(folder))


def rate(llm: LLM, loras: list[LoRARequest | None], runs: range) -> float:
    workload = WORKLOADS["batch"]
    llm.generate([[1]] * len(loras), SamplingParams(max_tokens=8), use_tqdm=False, lora_request=loras)
    settings: dict[str, Any] = {"temperature": workload.temperature, "ignore_eos": True}
    params = [SamplingParams(max_tokens=length, **settings) for _, length in workload.lengths()]
    chosen, rates = [loras[number % len(loras)] for number in range(len(params))], []
    for run in runs:
        prompts, began = workload.prompts(run, llm.spec.vocab_size), time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False, lora_request=chosen)
        rates.append(workload.score(time.perf_counter() - began))
        assert all(each.outputs[0].finish_reason == "length" for each in outputs)
    return statistics.median(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="Take the median of N runs. Default: 3.")
    arguments = parser.parse_args()
    first, later = range(arguments.runs), range(arguments.runs, 2 * arguments.runs)
    options: dict[str, Any] = {"load_format": "dummy", "skip_tokenizer_init": True}
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("config.json").write_text(json.dumps(SHAPES[arguments.shape]))
        loras = [save_random_adapter(folder, folder / str(seed), RANK, seed) for seed in range(NUM_ADAPTERS)]
        with LLM(folder, **options) as llm:
            base = rate(llm, [None], first)
            print(f"without LoRA: {base:,.0f} tokens/s, on {llm.engine_info.device_name}")
        with LLM(folder, enable_lora=True, max_loras=NUM_ADAPTERS, max_lora_rank=RANK, **options) as llm:
            for label, found in ("unused", rate(llm, [None], first)), ("in use", rate(llm, [*loras], later)):
                print(f"{NUM_ADAPTERS} slots {label}: {found:,.0f} tokens/s, which is {found / base:.1%}")


if __name__ == "__main__":
    main()
