"""Model families over shared layers. This file imports no torch, and a family's module only once it is asked for.

A family is one file in `families`, whose docstring says how to write one. No other code has a branch by family.

- Its `FamilyConfig` turns the checkpoint's config into a `LayerSpec` for each layer: the heads, the RoPE and the cache,
  which is `Paged` or `Recurrent`. The front reads these into a `ModelSpec`, from which all else follows.
- Its `CausalLM` takes a `ModelInput` and returns a `ModelOutput`.
- Each linear layer declares how it shards. `parallel` and `quantized` then reduce a model that has no memory yet, so a
  family knows nothing of ranks or formats.
"""

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from relight.models.base import CausalLM


class Family(NamedTuple):
    model_type: str  # transformers' name for the config, whose class fills in the defaults
    module: str  # absolute, or relative to `relight.models.families`
    class_name: str

    def load(self) -> "type[CausalLM]":
        """Import the family's module, and return its model class."""
        found: type[CausalLM] = getattr(import_module(self.module, "relight.models.families"), self.class_name)
        return found


# By a checkpoint's `architectures` entry.
FAMILIES = {
    "LlamaForCausalLM": Family("llama", ".llama", "Llama"),
    "LLaMAForCausalLM": Family("llama", ".llama", "Llama"),  # as the first conversions spell it
    "MistralForCausalLM": Family("mistral", ".mistral", "Mistral"),
    "Ministral3ForCausalLM": Family("ministral3", ".ministral3", "Ministral3"),
    "MixtralForCausalLM": Family("mixtral", ".mixtral", "Mixtral"),
    "Qwen2ForCausalLM": Family("qwen2", ".qwen2", "Qwen2"),
    "Qwen3ForCausalLM": Family("qwen3", ".qwen3", "Qwen3"),
    "Qwen3MoeForCausalLM": Family("qwen3_moe", ".qwen3_moe", "Qwen3Moe"),
    "Qwen3NextForCausalLM": Family("qwen3_next", ".qwen3_next", "Qwen3Next"),
    "Qwen3_5ForCausalLM": Family("qwen3_5_text", ".qwen3_5", "Qwen35"),
    "Qwen3_5ForConditionalGeneration": Family("qwen3_5_text", ".qwen3_5", "Qwen35"),
    "Qwen3_5MoeForCausalLM": Family("qwen3_5_moe_text", ".qwen3_5", "Qwen35Moe"),
    "Qwen3_5MoeForConditionalGeneration": Family("qwen3_5_moe_text", ".qwen3_5", "Qwen35Moe"),
    "Qwen2_5_VLForConditionalGeneration": Family("qwen2_5_vl_text", ".qwen2_5_vl", "Qwen25VL"),
    "Qwen3VLForConditionalGeneration": Family("qwen3_vl_text", ".qwen3_vl", "Qwen3VL"),
    "Qwen3VLMoeForConditionalGeneration": Family("qwen3_vl_moe_text", ".qwen3_vl", "Qwen3VLMoe"),
    "Phi3ForCausalLM": Family("phi3", ".phi3", "Phi3"),
    "Gemma2ForCausalLM": Family("gemma2", ".gemma2", "Gemma2"),
    "Gemma3ForCausalLM": Family("gemma3_text", ".gemma3", "Gemma3"),
    "Gemma3ForConditionalGeneration": Family("gemma3_text", ".gemma3", "Gemma3"),
    "Gemma4ForCausalLM": Family("gemma4_text", ".gemma4", "Gemma4"),
    "Gemma4ForConditionalGeneration": Family("gemma4_text", ".gemma4", "Gemma4"),
    "Gemma4UnifiedForCausalLM": Family("gemma4_unified_text", ".gemma4", "Gemma4Unified"),
    "Gemma4UnifiedForConditionalGeneration": Family("gemma4_unified_text", ".gemma4", "Gemma4Unified"),
    "Idefics3ForConditionalGeneration": Family("llama", ".idefics3", "Idefics3"),
    "SmolVLMForConditionalGeneration": Family("llama", ".idefics3", "SmolVLM"),
    "GptOssForCausalLM": Family("gpt_oss", ".gpt_oss", "GptOss"),
    "FalconForCausalLM": Family("falcon", ".falcon", "Falcon"),
    "RWForCausalLM": Family("falcon", ".falcon", "Falcon"),
    "OPTForCausalLM": Family("opt", ".opt", "OPT"),
    "GPT2LMHeadModel": Family("gpt2", ".gpt2", "GPT2"),
    "GPTBigCodeForCausalLM": Family("gpt_bigcode", ".gpt_bigcode", "GPTBigCode"),
}
# Encoders, which are always pooling models. A checkpoint may name one with any head, as in `BertForMaskedLM`.
ENCODERS = {
    "BertModel": Family("bert", ".bert", "Bert"),
    "RobertaModel": Family("roberta", ".roberta", "Roberta"),
    "XLMRobertaModel": Family("xlm-roberta", ".roberta", "Roberta"),
}
# Draft heads. An MTP head lies in the checkpoint of its target, and the others have an `architectures` entry.
MTP_HEAD = "MTP"
HEADS = {
    MTP_HEAD: Family("", "..heads.mtp", "MTP"),
    "Gemma4AssistantForCausalLM": Family("gemma4_text", "..heads.gemma4_assistant", "Assistant"),
    "Gemma4UnifiedAssistantForCausalLM": Family("gemma4_unified_text", "..heads.gemma4_assistant", "Assistant"),
    "DFlashDraftModel": Family("qwen3", "..heads.dflash", "DFlash"),
    "DFlash2DraftModel": Family("qwen3", "..heads.dflash2", "DFlash2"),
}
MTP_TARGETS = {"qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"}  # by their `model_type`
# Architectures that wrap more than one text model: each one's entry above, by the `model_type` of its `text_config`.
WRAPPERS = {
    "Mistral3ForConditionalGeneration": {"mistral": "MistralForCausalLM", "ministral3": "Ministral3ForCausalLM"}
}
# Architectures that may wrap any text model, with the `model_type` of the one that their entry above runs.
TEXT_TYPES = {"Idefics3ForConditionalGeneration": "llama", "SmolVLMForConditionalGeneration": "llama"}
