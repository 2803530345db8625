"""A tiny random checkpoint of each family and variant, and how far an engine's logprobs lie from the oracle's."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.checkpoints import BOS, EOS, VOCAB, ids
from tests.support.engines import record

WINDOW = 37
TOKENS = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}


def shape(heads, head_dim, layers=2, **settings):
    sizes = {"hidden_size": heads * head_dim, "num_attention_heads": heads, "num_hidden_layers": layers}
    return sizes | {"max_position_embeddings": 1024} | TOKENS | settings


def llama_like(heads, kv_heads, head_dim, **settings):
    return shape(heads, head_dim, num_key_value_heads=kv_heads, intermediate_size=136) | settings


def own_heads(heads, kv_heads, head_dim, **settings):
    """The heads together are not as wide as the stream."""
    return llama_like(heads, kv_heads, head_dim, hidden_size=96) | {"head_dim": head_dim} | settings


def falcon(heads, head_dim, **settings):
    return "falcon", shape(heads, head_dim, ffn_hidden_size=136, **settings)


def hybrid(layer_types, key_heads=2, value_heads=4, key_dim=16, value_dim=16, **settings):
    """`layer_types` has an L for each layer with gated DeltaNet, and an F for each with full attention."""
    return own_heads(4, 2, 32, hidden_size=64, num_hidden_layers=len(layer_types)) | {
        "layer_types": [{"L": "linear_attention", "F": "full_attention"}[kind] for kind in layer_types],
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": value_dim,
        **settings,
    }


WINDOWS = {"use_sliding_window": True, "sliding_window": WINDOW}
GEMMA = {"sliding_window": WINDOW, "query_pre_attn_scalar": 144}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
GEMMA3 = GEMMA | {"layer_types": ["full_attention", "sliding_attention"], "rope_parameters": GEMMA3_ROPE}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
IN_TURN = {"multi_query": False, "parallel_attn": False, "bias": True}
SIGHT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 72}
MROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_interleaved": True}
QWEN_TEXT = {"rope_parameters": MROPE | {"mrope_section": [2, 1, 1]}, "attn_output_gate": True}
QWEN_SIGHT = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "num_position_embeddings": 4}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 32, "rope_theta": 1.5e5}
GPT_OSS = {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 64, "sliding_window": WINDOW}
GEMMA4 = {"sliding_window": WINDOW, "final_logit_softcapping": 5.0, "hidden_size_per_layer_input": 0}
GEMMA4_WIDE = GEMMA4 | {"attention_k_eq_v": True, "use_bidirectional_attention": "vision"}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 12, "top_k_experts": 3, "moe_intermediate_size": 40}
GEMMA4_EDGE = GEMMA4 | {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": VOCAB}
GEMMA4_SIGHT = SIGHT | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}
GEMMA4_SOUND = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
MINISTRAL3_ROPE = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
PIXTRAL = SIGHT | {"model_type": "pixtral"}


def gemma4(layer_types, kv_heads, head_dim, global_kv_heads=None, **settings):
    """`layer_types` has an S for each layer with a window, and an F for each with full attention and wider heads."""
    return own_heads(4, kv_heads, head_dim, num_hidden_layers=len(layer_types)) | {
        "layer_types": [{"S": "sliding_attention", "F": "full_attention"}[kind] for kind in layer_types],
        "pad_token_id": 0,
        "global_head_dim": 2 * head_dim,
        "num_global_key_value_heads": global_kv_heads,
        **settings,
    }


VARIANTS = {
    "llama-2": ("llama", llama_like(2, 2, 128)),
    "mistral": ("mistral", llama_like(4, 1, 64, sliding_window=WINDOW)),
    "mistral-nemo": ("mistral", own_heads(4, 2, 128, sliding_window=None)),
    "mistral-small-3": (
        "mistral3",
        {
            "text_config": own_heads(4, 2, 32, model_type="mistral", sliding_window=None),
            "vision_config": PIXTRAL,
            "tie_word_embeddings": False,
        },
    ),
    "ministral-3": (
        "mistral3",
        {
            "text_config": own_heads(4, 2, 128, model_type="ministral3", rope_parameters=MINISTRAL3_ROPE),
            "vision_config": PIXTRAL,
        },
    ),
    "ministral-3-text": ("ministral3", own_heads(2, 1, 64, rope_parameters=MINISTRAL3_ROPE)),
    "mixtral": ("mixtral", llama_like(2, 1, 64, num_local_experts=4, sliding_window=WINDOW)),
    "qwen2": ("qwen2", llama_like(2, 1, 64, sliding_window=WINDOW, max_window_layers=0, tie_word_embeddings=True)),
    "qwen2-window": ("qwen2", llama_like(2, 1, 128, max_window_layers=1, **WINDOWS)),
    "qwen3": ("qwen3", own_heads(4, 2, 128, attention_bias=True)),
    "qwen3-moe": ("qwen3_moe", own_heads(4, 2, 128, norm_topk_prob=True, **EXPERTS)),
    "qwen3-moe-mixed": (
        "qwen3_moe",
        own_heads(2, 1, 64, num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3], **EXPERTS, **WINDOWS),
    ),
    "qwen3.5": ("qwen3_5_text", hybrid("LLLF")),
    "qwen3.5-multimodal": (
        "qwen3_5",
        {
            "text_config": hybrid("LFL", 2, 6, 32, 32, tie_word_embeddings=True, **QWEN_TEXT),
            "vision_config": QWEN_SIGHT,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3.5-uneven": ("qwen3_5_text", hybrid("FL", 4, 4, 24, 40, linear_conv_kernel_dim=3, attention_bias=True)),
    "qwen3.5-moe": ("qwen3_5_moe_text", hybrid("LF", **SHARED_EXPERT)),
    "qwen3.5-moe-multimodal": (
        "qwen3_5_moe",
        {"text_config": hybrid("LF", **SHARED_EXPERT, **QWEN_TEXT), "vision_config": QWEN_SIGHT},
    ),
    "qwen3-next": ("qwen3_next", hybrid("LFL", mlp_only_layers=[1], norm_topk_prob=False, **SHARED_EXPERT)),
    "phi3": ("phi3", llama_like(2, 2, 96, sliding_window=WINDOW)),
    "phi4-mini": ("phi3", llama_like(3, 1, 128, partial_rotary_factor=0.75, tie_word_embeddings=True)),
    "gemma2": ("gemma2", own_heads(2, 1, 256, attn_logit_softcapping=3.0, final_logit_softcapping=5.0, **GEMMA)),
    "gemma3": ("gemma3_text", own_heads(4, 1, 256, **GEMMA3)),
    "gemma3-multimodal": ("gemma3", {"text_config": own_heads(2, 1, 128, **GEMMA3), "vision_config": SIGHT}),
    "gemma4-31b": ("gemma4", {"text_config": gemma4("SSF", 4, 256, 1, **GEMMA4_WIDE), "vision_config": GEMMA4_SIGHT}),
    "gemma4-26b-a4b": ("gemma4_text", gemma4("SFSF", 2, 32, 2, **GEMMA4_WIDE, **GEMMA4_EXPERTS)),
    "gemma4-12b": (
        "gemma4_unified",
        {
            "text_config": gemma4("SF", 2, 64, 1, **GEMMA4_WIDE),
            "vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 8, "patch_size": 2},
        },
    ),
    "gemma4-e4b": (
        "gemma4",
        {
            "text_config": gemma4("SFSF", 2, 32, num_kv_shared_layers=2, **GEMMA4_EDGE),
            "vision_config": GEMMA4_SIGHT,
            "audio_config": GEMMA4_SOUND,
        },
    ),
    "gemma4-e2b": (
        "gemma4_text",
        gemma4("SSFSSF", 1, 32, num_kv_shared_layers=3, use_double_wide_mlp=True, **GEMMA4_EDGE),
    ),
    "gpt-oss": ("gpt_oss", own_heads(8, 2, 64, rope_parameters=YARN | {"truncate": False}, **GPT_OSS)),
    "falcon-7b": falcon(71, 8),
    "falcon-40b": falcon(6, 64, new_decoder_architecture=True, num_kv_heads=2),
    "falcon-11b": falcon(4, 64, new_decoder_architecture=True, num_kv_heads=2, num_ln_in_parallel_attn=1),
    "falcon-alibi": falcon(6, 64, alibi=True, **IN_TURN),
    "falcon-alibi-12": falcon(12, 16, alibi=True, multi_query=False),
    "opt": ("opt", shape(2, 80, ffn_dim=136)),
    "opt-350m": ("opt", shape(2, 64, ffn_dim=136, do_layer_norm_before=False, word_embed_proj_dim=72)),
    "opt-bare": (
        "opt",
        shape(2, 64, ffn_dim=136, enable_bias=False, layer_norm_elementwise_affine=False, activation_function="gelu"),
    ),
    "opt-no-final-norm": ("opt", shape(2, 64, ffn_dim=136, _remove_final_layer_norm=True)),
    "gpt2": ("gpt2", shape(2, 64)),
    "gpt2-scaled-by-layer": ("gpt2", shape(2, 64, n_inner=136, scale_attn_by_inverse_layer_idx=True)),
    "starcoder": ("gpt_bigcode", shape(2, 128, n_inner=136)),
    "bigcode-all-heads": ("gpt_bigcode", shape(3, 16, multi_query=False, scale_attn_weights=False)),
}
CPU_ONLY = {"qwen3.5-uneven"}  # the kernels take DeltaNet's keys and values in one size, which is a power of two


def save_variant(folder, name, dtype=torch.float32, **changes):
    model_type, settings = VARIANTS[name]
    torch.manual_seed(0)
    kind = AutoModelForImageTextToText if "vision_config" in settings else AutoModelForCausalLM
    model = kind.from_config(AutoConfig.for_model(model_type, **copy.deepcopy(settings | changes)))
    randomize(model, model_type)
    model.to(dtype).save_pretrained(folder)
    return folder


@torch.no_grad()
def randomize(model, model_type):
    """Each matrix keeps the size of its input, so attention is sharp and every part weighs on the logits."""
    for path, parameter in model.named_parameters():
        if path.endswith("A_log"):  # the heads of a layer remember from a few tokens to a few hundred
            parameter.copy_(torch.linspace(-5, -1, len(parameter)) + 0.2 * torch.randn_like(parameter))
        elif path.endswith("sinks"):  # from next to none of a head's attention to most of it
            parameter.copy_(torch.linspace(-1, 7, len(parameter)))
        elif model_type == "gpt_oss" and path.endswith("_proj"):  # many gates reach the limit at which they are cut off
            parameter.normal_(std=(4 if "gate_up" in path else 0.1) / parameter.shape[1] ** 0.5)
        elif parameter.dim() <= 1:  # norms start as ones and biases as zeros, which would hide mistakes
            parameter += 0.2 * torch.randn_like(parameter)
        else:
            transposed = model_type == "gpt2" and ".h." in path
            parameter.normal_(std=1.2 / parameter.shape[0 if transposed else -1] ** 0.5)
        if model_type.startswith("gemma4") and path.endswith("k_norm.weight"):  # it stands in for attention's scale
            parameter *= 1.5 / len(parameter) ** 0.5
        if path.endswith("post_feedforward_layernorm_2.weight"):  # or one tie between experts would change all after it
            parameter *= 0.3
    for path, buffer in model.named_buffers():
        if path.endswith("layer_scalar"):
            buffer.uniform_(0.4, 0.9)


def wandering(prompt, max_tokens, **sampling):
    """A record whose tokens are close to random, so that their logprobs are low and show every error in the logits."""
    return record(prompt, max_tokens, temperature=50.0, **{"seed": len(prompt)} | sampling)


def run_and_score(engine, lengths, max_tokens):
    """Prompts, outputs and the outputs' logprobs: of decodes first, and then of prompts that are only scored."""
    prompts = [ids(length) for length in lengths]
    outcomes = engine.run([wandering(prompt, max_tokens) for prompt in prompts])
    assert {len(outcome.tokens) for outcome in outcomes} == {max_tokens}
    runs = [(prompt, outcome.tokens, outcome.logprobs) for prompt, outcome in zip(prompts, outcomes, strict=True)]
    text = ids(max(lengths), seed=1)
    [scored] = engine.run([record(text, 0, prompt_logprobs=0)])
    return [*runs, (text[:1], text[1:], scored.prompt_logprobs)]


def errors(oracle, runs):
    """One for each logprob of `runs`."""
    return torch.cat([oracle.chosen(prompt, tokens) - torch.as_tensor(found) for prompt, tokens, found in runs]).abs()


def check_as_close_as_transformers(name, runs, oracle, peer):
    """`runs` in bfloat16 lie about as near to the float32 `oracle` as `peer`, transformers in bfloat16, does.

    A token whose experts are nearly tied may go to another in either, so the close bound is on errors cut off at a cap.
    """
    theirs = errors(oracle, [(prompt, tokens, peer.chosen(prompt, tokens)) for prompt, tokens, _ in runs])
    ours = errors(oracle, runs)
    for who, found in ("ours", ours), ("transformers'", theirs):
        print(f"{name}, {who}: median error {found.median():.4f}, mean {found.mean():.4f}, worst {found.max():.3f}")
    most = 6 * theirs.median()
    assert ours.clamp(max=most).mean() < 1.5 * theirs.clamp(max=most).mean()
    assert ours.mean() < 3 * theirs.mean()
