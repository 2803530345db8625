"""Model families over shared layers. This file imports no torch, so the front may read it."""

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from relight.models.base import CausalLM


class Family(NamedTuple):
    model_type: str  # transformers' name for its config
    module: str  # in `families`
    name: str  # of the class there
    overflows_float16: bool = False  # its activations can exceed 65,504


# By a checkpoint's `architectures` entry.
FAMILIES = {
    "LlamaForCausalLM": Family("llama", "llama", "Llama"),
    "LLaMAForCausalLM": Family("llama", "llama", "Llama"),  # as the first conversions spell it
    "MistralForCausalLM": Family("mistral", "mistral", "Mistral"),
    "MixtralForCausalLM": Family("mixtral", "mixtral", "Mixtral"),
    "Qwen2ForCausalLM": Family("qwen2", "qwen2", "Qwen2"),
    "Qwen3ForCausalLM": Family("qwen3", "qwen3", "Qwen3"),
    "Qwen3MoeForCausalLM": Family("qwen3_moe", "qwen3_moe", "Qwen3Moe"),
    "Phi3ForCausalLM": Family("phi3", "phi3", "Phi3"),
    "Gemma2ForCausalLM": Family("gemma2", "gemma2", "Gemma2", overflows_float16=True),
    "Gemma3ForCausalLM": Family("gemma3_text", "gemma3", "Gemma3", overflows_float16=True),
    "Gemma3ForConditionalGeneration": Family("gemma3_text", "gemma3", "Gemma3", overflows_float16=True),
    "FalconForCausalLM": Family("falcon", "falcon", "Falcon"),
    "RWForCausalLM": Family("falcon", "falcon", "Falcon"),
    "OPTForCausalLM": Family("opt", "opt", "OPT"),
    "GPT2LMHeadModel": Family("gpt2", "gpt2", "GPT2"),
    "GPTBigCodeForCausalLM": Family("gpt_bigcode", "gpt_bigcode", "GPTBigCode"),
}


def family_class(architecture: str) -> "type[CausalLM]":
    family = FAMILIES[architecture]
    found: type[CausalLM] = getattr(import_module(f"relight.models.families.{family.module}"), family.name)
    return found
