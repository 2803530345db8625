"""The built-in model shapes and workloads."""

import random
from dataclasses import dataclass
from typing import Any, Literal

FIRST_ID, LAST_ID = 10, 10000


def _llama(*, hidden: int, layers: int, head_dim: int, mlp: int, rope_factor: float, tied: bool) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": head_dim,
        "intermediate_size": mlp,
        "vocab_size": 128256,
        "tie_word_embeddings": tied,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": rope_factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    }


def _qwen2(*, hidden: int, layers: int, kv_heads: int, mlp: int) -> dict[str, Any]:
    return {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // 128,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": 152064,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 32768,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
    }


def _qwen_fp8(*dense: str) -> dict[str, Any]:
    """Describe Qwen's FP8 format, in which the head, the routers and these modules stay dense."""
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head", "mlp.gate", *dense],
    }


def _qwen3_5(*, hidden: int, layers: int, heads: int, kv_heads: int, value_heads: int, **mlp: int) -> dict[str, Any]:
    has_experts = "num_experts" in mlp
    return mlp | {
        "architectures": ["Qwen3_5MoeForCausalLM" if has_experts else "Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_moe_text" if has_experts else "qwen3_5_text",
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "full_attention_interval": 4,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "mtp_num_hidden_layers": 1,
        "vocab_size": 248320,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 262144,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000000.0, "partial_rotary_factor": 0.25},
        "quantization_config": _qwen_fp8("in_proj_a", "in_proj_b", "shared_expert_gate"),
    }


def _gemma4(*, hidden: int, layers: int, heads: int, mlp: int, **experts: int) -> dict[str, Any]:
    return experts | {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "head_dim": 256,
        "num_global_key_value_heads": heads // 8,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "intermediate_size": mlp,
        "enable_moe_block": bool(experts),
        "hidden_size_per_layer_input": 0,
        "vocab_size": 262144,
        "tie_word_embeddings": True,
        "final_logit_softcapping": 30.0,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 262144,
    }


def _gpt_oss(*, layers: int, experts: int) -> dict[str, Any]:
    """Describe the model in OpenAI's format, which has the experts in MXFP4 and all else dense."""
    dense = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "dtype": "bfloat16",
        "hidden_size": 2880,
        "num_hidden_layers": layers,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "intermediate_size": 2880,
        "num_local_experts": experts,
        "num_experts_per_tok": 4,
        "vocab_size": 201088,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 150000.0,
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": dense},
    }


LLAMA_2_13B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float16",
    "hidden_size": 5120,
    "num_hidden_layers": 40,
    "num_attention_heads": 40,
    "num_key_value_heads": 40,
    "intermediate_size": 13824,
    "vocab_size": 32000,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 4096,
}
FALCON_7B = {
    "architectures": ["FalconForCausalLM"],
    "model_type": "falcon",
    "dtype": "bfloat16",
    "hidden_size": 4544,
    "num_hidden_layers": 32,
    "num_attention_heads": 71,
    "multi_query": True,
    "parallel_attn": True,
    "new_decoder_architecture": False,
    "alibi": False,
    "bias": False,
    "vocab_size": 65024,
    "tie_word_embeddings": True,
    "layer_norm_epsilon": 1e-5,
    "max_position_embeddings": 2048,
}
OPT_6_7B = {
    "architectures": ["OPTForCausalLM"],
    "model_type": "opt",
    "dtype": "float16",
    "hidden_size": 4096,
    "word_embed_proj_dim": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "ffn_dim": 16384,
    "activation_function": "relu",
    "do_layer_norm_before": True,
    "vocab_size": 50272,
    "tie_word_embeddings": True,
    "max_position_embeddings": 2048,
}
QWEN3_30B_A3B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "intermediate_size": 6144,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "vocab_size": 151936,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
    "quantization_config": _qwen_fp8(),
}
SHAPES = {  # each is a config.json
    "llama-8b": _llama(hidden=4096, layers=32, head_dim=128, mlp=14336, rope_factor=8.0, tied=False),
    "llama-1b": _llama(hidden=2048, layers=16, head_dim=64, mlp=8192, rope_factor=32.0, tied=True),
    "llama-13b": LLAMA_2_13B,
    "falcon-7b": FALCON_7B,
    "opt-6.7b": OPT_6_7B,
    "qwen2-7b": _qwen2(hidden=3584, layers=28, kv_heads=4, mlp=18944),
    "qwen2-72b": _qwen2(hidden=8192, layers=80, kv_heads=8, mlp=29568),
    "qwen3-30b-a3b": QWEN3_30B_A3B,
    "qwen3.8-27b": _qwen3_5(hidden=5120, layers=64, heads=24, kv_heads=4, value_heads=48, intermediate_size=17408),
    "qwen3.6-35b-a3b": _qwen3_5(
        hidden=2048,
        layers=40,
        heads=16,
        kv_heads=2,
        value_heads=32,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    "gemma4-31b": _gemma4(hidden=5376, layers=60, heads=32, mlp=21504),
    "gemma4-26b-a4b": _gemma4(
        hidden=2816, layers=30, heads=16, mlp=2112, num_experts=128, top_k_experts=8, moe_intermediate_size=704
    ),
    "gpt-oss-20b": _gpt_oss(layers=24, experts=32),
    "gpt-oss-120b": _gpt_oss(layers=36, experts=128),
}

Figure = Literal["output tokens/s", "prompt tokens/s", "seconds"]


@dataclass(frozen=True)
class Workload:
    requests: int
    prompt_len: int | tuple[int, int]  # fixed, or drawn from this range
    output_len: int | tuple[int, int]
    figure: Figure = "output tokens/s"
    temperature: float = 0.0
    shared_len: int = 0  # the tokens at the start of each prompt that all of them have in common
    samples: int = 1  # of each prompt

    def lengths(self) -> list[tuple[int, int]]:
        """Return the length of each request's prompt, and of each of its samples. They are the same in every run."""
        rng = random.Random(0)

        def draw(length: int | tuple[int, int]) -> int:
            return length if isinstance(length, int) else rng.randint(*length)

        lengths = []
        for _ in range(self.requests):
            prompt_len = draw(self.prompt_len)
            random_ids(rng, prompt_len)  # the workload is defined with the ids drawn here, which moves the generator
            lengths.append((prompt_len, draw(self.output_len)))
        return lengths

    def prompts(self, run: int, vocab_size: int) -> list[list[int]]:
        """Draw new ids for each run, so that no run finds the prefixes of another in the cache."""
        rng = random.Random(run + 1)
        shared = random_ids(rng, self.shared_len, vocab_size)
        return [shared + random_ids(rng, length - len(shared), vocab_size) for length, _ in self.lengths()]

    @property
    def prompt_tokens(self) -> int:
        return sum(prompt for prompt, _ in self.lengths())

    @property
    def output_tokens(self) -> int:
        return self.samples * sum(output for _, output in self.lengths())

    def score(self, seconds: float) -> float:
        if self.figure == "seconds":
            return seconds
        return (self.output_tokens if self.figure == "output tokens/s" else self.prompt_tokens) / seconds


def random_ids(rng: random.Random, count: int, vocab_size: int = LAST_ID) -> list[int]:
    return [rng.randrange(FIRST_ID, min(LAST_ID, vocab_size)) for _ in range(count)]


WORKLOADS = {
    "single": Workload(1, 128, 256),
    "batch": Workload(256, (100, 1024), (100, 1024), temperature=0.6),
    "prefill": Workload(16, 4096, 1, "prompt tokens/s"),
    "long": Workload(1, 32000, 1, "seconds"),
    "agents": Workload(64, 16384 + 256, 256, temperature=0.6, shared_len=16384),
    "samples": Workload(4, 2048, 256, temperature=0.6, samples=64),
    "cpu-single": Workload(1, 128, 128),
    "cpu-batch": Workload(32, (32, 256), (32, 128)),
}
