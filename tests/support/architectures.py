"""A tiny random checkpoint of any causal LM in transformers, and whether the fallback equals transformers on it."""

import copy
import dataclasses
import json
from typing import NamedTuple

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from relight.core.errors import StartupError
from relight.front.checkpoint.config import describe_model
from tests.support.checkpoints import VOCAB, ids
from tests.support.engines import LocalEngine, record
from tests.support.families import WINDOW, wandering

ARCHITECTURES = dict(sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()))
LAYERS, MAX_PARAMETERS = 4, 30_000_000
CHUNK, BLOCK = 48, 16


def sized(value, names):
    return dict.fromkeys(names.split(), value)


# A config takes those of these keys that it has.
SIZES = {
    **sized(VOCAB, "vocab_size vocab_size_per_layer_input"),
    **sized(64, "hidden_size d_model n_embd embed_dim emb_dim word_embed_proj_dim embedding_size"),
    **sized(96, "intermediate_size ffn_dim ffn_hidden_size n_inner decoder_ffn_dim encoder_ffn_dim d_ff dff"),
    **sized(96, "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size"),
    **sized(
        48, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"
    ),
    **sized(48, "moe_shared_expert_intermediate_size"),
    **sized(LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    **sized(4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads"),
    **sized(2, "num_key_value_heads num_global_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts"),
    **sized(16, "head_dim v_head_dim qk_nope_head_dim hidden_size_per_layer_input"),
    **sized(32, "kv_lora_rank q_lora_rank global_head_dim"),
    **sized(8, "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim rotary_dim"),
    **sized(1, "n_group topk_group first_k_dense_replace"),
    **sized(WINDOW, "sliding_window attention_chunk_size"),
    **sized(1024, "max_position_embeddings n_positions"),
    **sized(0, "pad_token_id"),
    **sized(1, "bos_token_id decoder_start_token_id"),
    **sized(2, "eos_token_id"),
    "is_decoder": True,
}
# Where those sizes make no valid config, or leave out what is particular to the architecture.
ROPE = {"rope_type": "default", "rope_theta": 1e4}
WINDOWED = ["sliding_attention", "full_attention"] * (LAYERS // 2)
OWN_SIZES = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [2, 3, 3]}}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 48},
    },
    "dots1": {"n_shared_experts": 1, "max_window_layers": 2},
    "gemma3n_text": {
        "layer_types": WINDOWED,
        "num_kv_shared_layers": 2,
        "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0],
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * (LAYERS // 2)},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * (LAYERS // 2)},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2},
    "qwen4_exp_text": sized(2, "indexer_n_heads indexer_compress_ratio")
    | {"indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16},
    "reformer": {"axial_pos_embds_dim": [16, 48], "axial_pos_shape": [32, 32]},
    "xmod": {"default_language": "en_XX"},
    "youtu": {"pad_token_id": None},  # transformers zeroes the padding token's row of a checkpoint as it loads it
}


def tiny_settings(config_class):
    defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
    settings = {name: size for name, size in SIZES.items() if name in defaults}
    for name in "q_lora_rank", "sliding_window", "attention_chunk_size", "top_k_experts", "num_experts":
        if name in settings and defaults[name] is None:
            del settings[name]
    if "kv_lora_rank" in defaults:  # latent attention has a key and a value for each head, and derives the head size
        settings |= {"num_key_value_heads": 4}
        settings.pop("head_dim", None)
    for name in config_class.sub_configs:
        if (part := getattr(config_class(), name, None)) is not None:
            settings[name] = tiny_settings(type(part)) | ({"model_type": part.model_type} if part.model_type else {})
    return settings | copy.deepcopy(OWN_SIZES.get(config_class.model_type, {}))


@torch.no_grad()
def save_tiny(folder, model_type, dtype=torch.float32, **changes):
    """Each matrix keeps the size of its input, so attention is sharp and every part weighs on the logits."""
    config_class = CONFIG_MAPPING[model_type]
    config = config_class(**tiny_settings(config_class) | changes)
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters() < MAX_PARAMETERS
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for tensor in {each.data_ptr(): each for each in model.state_dict().values() if each.is_floating_point()}.values():
        if tensor.dim() <= 1:  # norms start as ones and biases as zeros, which would hide mistakes
            tensor += 0.2 * torch.randn_like(tensor)
        else:
            tensor.normal_(std=1.2 / tensor.shape[-1] ** 0.5)
    model.to(dtype).save_pretrained(folder)
    return folder


def save_default_config(folder, model_type):
    (folder / "config.json").write_text(
        json.dumps({"model_type": model_type, "architectures": [ARCHITECTURES[model_type]]})
    )
    return folder


class PlainOracle:
    """transformers' eager code on one whole sequence, as a tokenizer gives it: with a mask and no positions."""

    def __init__(self, folder, device="cpu", dtype=torch.float32, **options):
        how = {"attn_implementation": "eager", "experts_implementation": "eager"}
        [name] = json.loads((folder / "config.json").read_text())["architectures"]
        kind = AutoModelForCausalLM if options else getattr(transformers, name)
        self.model = kind.from_pretrained(folder, dtype=dtype, **how, **options).to(device).eval()

    @torch.no_grad()
    def chosen(self, prompt, output):
        tokens = torch.tensor([prompt + output[:-1]], device=self.model.device)
        logits = self.model(tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
        return logits[0, len(prompt) - 1 :].float().log_softmax(-1)[range(len(output)), output].cpu()


def exercise(engine):
    """Prompts, outputs and logprobs: of a batch in chunks past the window, of a prefix hit, and of a scored text."""
    prompts = [ids(3 * WINDOW), ids(1), ids(WINDOW - 3)]
    outcomes = engine.run([wandering(prompt, 8) for prompt in prompts])
    prompts.append(prompts[0] + ids(5))
    outcomes += engine.run([wandering(prompts[-1], 4)])
    assert outcomes[-1].progress[0].num_cached >= 3 * WINDOW - BLOCK
    text = ids(2 * WINDOW, seed=1)
    [scored] = engine.run([record(text, 0, prompt_logprobs=0)])
    runs = [(prompt, outcome.tokens, outcome.logprobs) for prompt, outcome in zip(prompts, outcomes, strict=True)]
    return [*runs, (text[:1], text[1:], scored.prompt_logprobs)]


def worst_error(folder, oracle=None, **options):
    engine = LocalEngine(folder, **{"model_impl": "transformers", "max_num_batched_tokens": CHUNK} | options)
    oracle = oracle or PlainOracle(folder)
    gaps = [oracle.chosen(prompt, tokens) - torch.tensor(found) for prompt, tokens, found in exercise(engine)]
    return float(torch.cat(gaps).abs().max())


class Verdict(NamedTuple):
    error: float | None = None  # the largest difference between a logprob and transformers'
    refusal: str | None = None


def refusal(folder, **options):
    try:
        describe_model(folder, impl="transformers", **options)
    except StartupError as error:
        return str(error)
    return None


def judge(folder, model_type):
    """Where the sizes above make no checkpoint, the architecture's default config has to be refused."""
    transformers.logging.disable_progress_bar()
    try:
        save_tiny(folder, model_type)
    except Exception as error:
        if reason := refusal(save_default_config(folder, model_type)):
            return Verdict(refusal=reason)
        raise AssertionError(f"{model_type} is served, so it needs an entry in OWN_SIZES") from error
    reason = refusal(folder)
    return Verdict(refusal=reason) if reason else Verdict(error=worst_error(folder))
