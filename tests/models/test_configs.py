"""Configs in the spellings that published checkpoints have, their length limits, and the settings that are refused."""

import json
import re

import pytest

from relight import StartupError
from relight.core.model import Paged, length_limit
from relight.core.rope import Dynamic, Linear, LongRope, Rope, Yarn
from relight.core.shard import check_split
from relight.front.checkpoint.config import describe_model
from relight.front.checkpoint.generation import read_generation_config
from relight.models import weights
from relight.models.layers.rope import Rotary
from relight.ops import reference
from tests.support.families import MINISTRAL3_ROPE

FACTORS = {"short_factor": [1.0] * 48, "long_factor": [2] * 48}
NATIVE = "original_max_position_embeddings"
REMOTE = {"auto_map": {"AutoConfig": "configuration.Config", "AutoModelForCausalLM": "modeling.Model"}}
FIRST_FALCON = {"architectures": ["RWForCausalLM"], "alibi": False, "bias": False, "parallel_attn": True} | REMOTE


def config(architecture, model_type, **settings):
    return {"architectures": [architecture], "model_type": model_type, "torch_dtype": "float16"} | settings


def sizes(hidden, layers, heads, mlp, **settings):
    names = "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"
    return dict(zip(names, (hidden, layers, heads, mlp), strict=True)) | settings


LLAMA2 = config("LlamaForCausalLM", "llama", **sizes(5120, 40, 40, 13824), max_position_embeddings=4096)
E2B = {"use_double_wide_mlp": True, "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
CONFIGS = {
    "llama-2-13b": LLAMA2 | {"rope_scaling": None, "pretraining_tp": 1},
    "codellama-7b": LLAMA2
    | sizes(4096, 32, 32, 11008, vocab_size=32016, rope_theta=10**6, max_position_embeddings=16384),
    "falcon-7b": config("FalconForCausalLM", "falcon", hidden_size=4544, num_attention_heads=71, **REMOTE),
    "first-falcon-7b": FIRST_FALCON
    | {"model_type": "RefinedWebModel", "n_head": 71, "n_layer": 32, "multi_query": True},
    "first-falcon-40b": FIRST_FALCON
    | {"model_type": "RefinedWeb", "hidden_size": 8192, "n_head": 128, "n_head_kv": 8, "n_layer": 60},
    "phi-3-128k": config("Phi3ForCausalLM", "phi3", max_position_embeddings=131072, sliding_window=262144, **REMOTE)
    | {"original_max_position_embeddings": 4096, "rope_scaling": {"type": "su"} | FACTORS},
    "qwen2.5-7b": config("Qwen2ForCausalLM", "qwen2", **sizes(3584, 28, 28, 18944), num_key_value_heads=4)
    | {"vocab_size": 152064, "rope_theta": 1e6, "sliding_window": 131072, "use_sliding_window": False},
    "qwen3-30b-a3b": config("Qwen3MoeForCausalLM", "qwen3_moe", **sizes(2048, 48, 32, 6144), head_dim=128)
    | {"num_experts": 128, "max_position_embeddings": 40960},
    "gemma-2-2b": config("Gemma2ForCausalLM", "gemma2", hidden_act="gelu_pytorch_tanh"),
    "gemma-3-4b": config("Gemma3ForConditionalGeneration", "gemma3", eos_token_id=[1, 106], vision_config={})
    | {"text_config": sizes(2560, 34, 8, 10240, rope_scaling={"rope_type": "linear", "factor": 8.0})},
    "gemma-4-e2b": config("Gemma4ForConditionalGeneration", "gemma4")
    | {"text_config": sizes(1536, 35, 8, 6144, num_key_value_heads=1, num_kv_shared_layers=20) | E2B},
    "gemma-4-12b": config("Gemma4UnifiedForConditionalGeneration", "gemma4_unified")
    | {
        "text_config": sizes(
            3840, 48, 16, 15360, num_key_value_heads=8, num_global_key_value_heads=1, attention_k_eq_v=True
        )
    },
    "gpt-oss-120b": config("GptOssForCausalLM", "gpt_oss", experts_per_token=4),
    "mistral-small-3.1": config("Mistral3ForConditionalGeneration", "mistral3")
    | {
        "text_config": sizes(5120, 40, 32, 32768, model_type="mistral", head_dim=128, vocab_size=131072, rope_theta=1e9)
    },
    "ministral-3-8b": config("Mistral3ForConditionalGeneration", "mistral3", text_config={"model_type": "ministral3"}),
    "opt-350m": config("OPTForCausalLM", "opt", hidden_size=1024, num_hidden_layers=24, num_attention_heads=16)
    | {"ffn_dim": 4096, "word_embed_proj_dim": 512, "do_layer_norm_before": False},
    "gpt2": config("GPT2LMHeadModel", "gpt2", n_ctx=1024),
}


@pytest.fixture
def describe(tmp_path):
    def described(name, overrides=None, **stored):
        (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name] | stored))
        return describe_model(tmp_path, overrides)

    return described


@pytest.mark.parametrize(
    ("name", "millions", "positions"),
    [
        ("llama-2-13b", 13016, 4096),
        ("codellama-7b", 6739, 16384),
        ("falcon-7b", 6922, 2048),
        ("first-falcon-7b", 6922, 2048),
        ("first-falcon-40b", 41303, 2048),
        ("phi-3-128k", 3821, 131072),
        ("qwen2.5-7b", 7616, 32768),
        ("qwen3-30b-a3b", 30532, 40960),
        ("gemma-2-2b", 2614, 8192),
        ("gemma-3-4b", 3880, 131072),
        ("gemma-4-e2b", 4629, 131072),
        ("gemma-4-12b", 11907, 262144),
        ("gpt-oss-120b", 116829, 131072),
        ("mistral-small-3.1", 23572, 131072),
        ("ministral-3-8b", 8490, 262144),
        ("opt-350m", 331, 2048),
        ("gpt2", 124, 1024),
    ],
)
def test_a_published_shape_has_its_size_and_its_length(describe, name, millions, positions):
    spec = describe(name)
    assert round(weights.count(weights.build(spec, reference)) / 1e6) == millions
    assert length_limit(spec, None) == positions


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama-2-13b", {"architectures": ["LLaMAForCausalLM"], "pad_token_id": -1, "sliding_window": 0}),
        ("llama-2-13b", {"use_cache": None, "initializer_range": 2, "max_position_embeddings": 4096.0}),
        ("llama-2-13b", {"output_attentions": True, "attn_implementation": "flash_attention_2"}),
        ("qwen2.5-7b", {"sliding_window": 0, "attention_dropout": None}),
        ("gemma-2-2b", {"final_logit_softcapping": 30, "query_pre_attn_scalar": 256.0}),
    ],
)
def test_a_harmless_spelling_changes_nothing(describe, name, settings):
    spec, plain = describe(name, **settings), describe(name)
    assert (spec.rope, spec.max_positions) == (plain.rope, plain.max_positions)
    assert {key for key, value in plain.config.items() if spec.config[key] != value} <= {"architectures"}


def test_each_layer_has_its_own_window_and_rope(describe):
    spec = describe("gemma-3-4b", {"sliding_window": 1024})
    assert [layer.cache for layer in spec.layers[:6]] == [Paged(4, 256, 1024)] * 5 + [Paged(4, 256)]
    assert [layer.rope.rope_theta for layer in spec.layers[:6]] == [1e4] * 5 + [1e6]
    assert spec.layers[5].rope == spec.rope


def test_a_window_that_hides_nothing_is_none_but_keeps_its_layers_rope(describe):
    first = describe("gemma-3-4b", {"sliding_window": 131072}).layers[0]
    assert (first.cache.window, first.rope.rope_theta) == (0, 1e4)
    assert {layer.cache.window for layer in describe("llama-2-13b", sliding_window=8).layers} == {0}


def test_cutting_the_layers_cuts_their_types(describe):
    kinds = ["full_attention", "sliding_attention"] * 13
    assert describe("gemma-2-2b", {"num_hidden_layers": 3}, layer_types=kinds).config["layer_types"] == kinds[:3]


def test_yarns_attn_factor_multiplies_its_amplitude(describe):
    """DeepSeek-R1-0528-Qwen3-8B's, which brings it back to 1."""
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    spec = describe("qwen2.5-7b", rope_scaling=scaling | {"attn_factor": 0.8782488562869419})
    assert Rotary(spec.rope, spec.head_dim).amplitude == pytest.approx(1)


def test_yarn_without_a_factor_reaches_the_declared_length(describe):
    scaling = {"type": "yarn", "original_max_position_embeddings": 4096.0}
    assert describe("codellama-7b", rope_scaling=scaling).rope.factor == 4


def test_a_declared_length_below_a_trained_scalings_native_one_is_the_limit(describe):
    scaling = LLAMA3 | {"low_freq_factor": 1, "original_max_position_embeddings": 8192}
    assert describe("llama-2-13b", rope_scaling=scaling).max_positions == 4096


def test_gemma_3_takes_its_text_model_from_a_multimodal_config(describe):
    spec = describe("gemma-3-4b", {"rope_local_base_freq": 500})
    assert (type(spec.rope), spec.rope.rope_theta, spec.rope.factor) == (Linear, 1e6, 8)
    assert (type(spec.layers[0].rope), spec.layers[0].rope.rope_theta) == (Rope, 500)
    assert (read_generation_config(spec).eos_ids, spec.stored_dtype) == ({1, 106}, "float16")


def test_an_override_within_text_config_keeps_the_family_and_the_quantization_that_are_stored_there(describe):
    text = {"model_type": "ministral3", "quantization_config": {"quant_method": "fp8"}}
    spec = describe("ministral-3-8b", {"text_config": {"num_hidden_layers": 2}}, text_config=text)
    assert (spec.architecture, spec.num_layers) == ("Ministral3ForCausalLM", 2)
    assert spec.quantization == describe("ministral-3-8b", text_config=text).quantization is not None


@pytest.mark.parametrize("name", ["su", "yarn", "longrope"])
def test_each_of_phi_3s_names_means_longrope(describe, name):
    rope = describe("phi-3-128k", rope_scaling={"type": name} | FACTORS).rope
    assert (type(rope), rope.native, rope.factor) == (LongRope, 4096, 32)


@pytest.mark.parametrize("as_override", [False, True])
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("type_key", ["type", "rope_type"])
def test_every_spelling_of_a_scaling_is_read_and_keeps_the_models_theta(describe, as_override, key, type_key):
    scaling = {key: {type_key: "dynamic", "factor": 2}}
    spec = describe("codellama-7b", scaling) if as_override else describe("codellama-7b", **scaling)
    assert spec.rope == Dynamic(rope_theta=1e6, factor=2, original_max_position_embeddings=16384)


def test_an_override_replaces_the_stored_scaling_whole(describe):
    stored = {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 8, "rope_theta": 77.0}}
    assert type(describe("llama-2-13b", {"rope_theta": 5}, **stored).rope) is Yarn
    for scaling, kind in ({"type": "linear", "factor": 3}, Linear), (None, Rope):
        rope = describe("llama-2-13b", {"rope_scaling": scaling}, **stored).rope
        assert (type(rope), rope.rope_theta) == (kind, 77)


def test_an_override_may_use_the_common_name_of_a_size(describe):
    assert describe("gpt2", {"num_hidden_layers": 3}, n_layer=12).num_layers == 3
    assert describe("first-falcon-7b", {"num_hidden_layers": 3}).num_layers == 3


@pytest.mark.parametrize(
    ("name", "scaling", "positions"),
    [
        ("llama-2-13b", {"type": "linear", "factor": 8}, 32768),
        ("llama-2-13b", {"type": "dynamic", "factor": 8}, 32768),
        ("llama-2-13b", {"type": "yarn", "factor": 8, "finetuned": True}, 32768),
        ("llama-2-13b", {"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}, 32768),
        ("falcon-7b", {"type": "dynamic", "factor": 4.0}, 8192),
        ("qwen3-30b-a3b", {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, 131072),
        ("gemma-3-4b", {"type": "linear", "factor": 16}, 262144),
    ],
)
def test_the_length_limit_follows_from_the_scaling(describe, name, scaling, positions):
    assert length_limit(describe(name, {"rope_scaling": scaling}), None) == positions


LINEAR = {"rope_scaling": {"type": "linear", "factor": 4.0}}
CHUNKS = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}
MILLION = {"max_position_embeddings": 1010000, "dual_chunk_attention_config": CHUNKS}


@pytest.mark.parametrize(
    ("name", "stored", "default", "positions"),
    [
        ("codellama-7b", LINEAR, 16384, 65536),
        ("codellama-7b", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, 16384, 65536),
        ("llama-2-13b", LINEAR | {"max_sequence_length": 16384}, 16384, 16384),  # as Vicuna's 16k models have it
        ("llama-2-13b", {"rope_scaling": LINEAR["rope_scaling"] | {NATIVE: 4096}}, 16384, 16384),
        ("qwen2.5-7b", {"rope_scaling": {"type": "yarn", "factor": 4.0, NATIVE: 32768}}, 131072, 131072),
        ("falcon-7b", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}, 8192, 8192),
        ("qwen2.5-7b", MILLION, 262144, 1010000),
        ("qwen2.5-7b", {"dual_chunk_attention_config": CHUNKS}, 32768, 32768),
    ],
)
def test_the_default_length_is_one_that_the_config_states(describe, name, stored, default, positions):
    spec = describe(name, **stored)
    assert (length_limit(spec, None), spec.max_positions) == (default, positions)
    assert length_limit(spec, positions) == positions


def test_the_users_own_scaling_gives_its_whole_length(describe):
    assert length_limit(describe("codellama-7b", LINEAR, **LINEAR), None) == 65536
    assert length_limit(describe("codellama-7b", {"rope_theta": 5.0}, **LINEAR), None) == 16384
    assert length_limit(describe("qwen2.5-7b", {"rope_parameters": {"rope_theta": 5.0}}, **MILLION), None) == 262144


@pytest.mark.parametrize(
    ("name", "scaling", "length"),
    [
        ("llama-2-13b", None, 60000),
        ("falcon-7b", {"type": "dynamic", "factor": 4.0}, 60000),
        ("qwen3-30b-a3b", {"type": "yarn", "factor": 1.5, "original_max_position_embeddings": 32768}, 60000),
        ("gemma-3-4b", {"type": "linear", "factor": 8}, 200000),
    ],
)
def test_a_length_past_the_positions_is_refused_with_a_remedy_that_works(describe, name, scaling, length):
    spec = describe(name, {"rope_scaling": scaling})
    words = f"max_model_len {length} exceeds this model's {spec.max_positions} positions; lower it, or extend them with"
    with pytest.raises(StartupError, match=words) as refusal:
        length_limit(spec, length)
    remedy = json.loads(re.search(r"--rope-scaling '(.*)'$", str(refusal.value))[1])
    assert length_limit(describe(name, {"rope_scaling": remedy}), length) == length


def test_a_model_whose_layers_share_more_than_the_stream_has_no_pipeline(describe):
    check_split(describe("gemma-4-12b"), 2, 2)
    check_split(describe("gemma-4-e2b"), 2, 1)
    with pytest.raises(StartupError, match=r"pipeline_parallel_size 2 cannot be used .*num_kv_shared_layers"):
        check_split(describe("gemma-4-e2b"), 1, 2)


@pytest.mark.parametrize(("name", "reason"), [("opt-350m", "no RoPE to scale"), ("phi-3-128k", "was trained for")])
def test_no_scaling_is_offered_where_none_would_do(describe, name, reason):
    with pytest.raises(StartupError, match=f"lower it .*{reason}"):
        length_limit(describe(name), 200000)


LLAMA3 = {"type": "llama3", "factor": 8, "low_freq_factor": 4, "high_freq_factor": 4}
BY_LAYER = {"sliding_attention": {"rope_type": "dynamic", "factor": 2}}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama-2-13b", {"rope_scaling": {"type": "mrope"}}, "RoPE type 'mrope' .* are default, linear, dynamic"),
        ("llama-2-13b", {"rope_scaling": {"factor": 2}}, "type 'default': .*unknown field `factor`"),
        ("llama-2-13b", {"rope_scaling": {"type": "linear"}}, "missing required field `factor`"),
        ("llama-2-13b", {"rope_scaling": {"type": "linear", "factor": 0.5}}, ">= 1.0 - at `factor`"),
        ("llama-2-13b", {"rope_scaling": {"type": "linear", "factor": float("nan")}}, "at `factor`"),
        ("llama-2-13b", {"rope_scaling": {"type": "yarn", "factor": "4"}}, "got `str` - at `factor`"),
        ("llama-2-13b", {"rope_scaling": {"type": "yarn", "factor": 4, "beta_slow": 64}}, "at least beta_slow 64"),
        ("llama-2-13b", {"rope_scaling": LLAMA3}, "high_freq_factor 4 must be above low_freq_factor 4"),
        ("llama-2-13b", {"rope_scaling": {"type": "longrope"} | FACTORS}, "64 entries each, got 48 and 48"),
        ("llama-2-13b", {"rope_scaling": "linear"}, "rope_scaling must be a JSON object"),
        ("llama-2-13b", {"rope_theta": 0}, "at `rope_theta`"),
        ("llama-2-13b", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5 is supported only for Phi-3"),
        ("llama-2-13b", {"rope_parameters": BY_LAYER}, "each type of layer .* only for Gemma 3"),
        ("llama-2-13b", {"is_causal": False}, "is_causal is false"),
        ("llama-2-13b", {"intermediate_size": -1}, "intermediate_size must be an integer from 1"),
        ("llama-2-13b", {"intermediate_size": 2**31 - 1}, "intermediate_size must be an integer from 1 to 1048576"),
        ("qwen2.5-7b", {"num_hidden_layers": 10**9}, "num_hidden_layers must be an integer from 1 to 2048"),
        ("qwen3-30b-a3b", {"num_experts": 10**9}, "num_local_experts must be an integer from 1 to 2048"),
        ("gemma-3-4b", {"sliding_window_pattern": 0}, "sliding_window_pattern must be an integer from 1"),
        ("llama-2-13b", {"rms_norm_eps": -1.0}, "rms_norm_eps must be at least 0"),
        ("falcon-7b", {"rope_scaling": {"type": "dynamic", "factor": 2}, "alibi": True}, "no RoPE, so rope_scaling"),
        ("falcon-7b", {"num_attention_heads": 70}, "70 does not divide hidden_size 4544"),
        ("falcon-7b", {"new_decoder_architecture": True, "parallel_attn": False}, "needs parallel_attn"),
        ("falcon-7b", {"num_ln_in_parallel_attn": 2}, "num_ln_in_parallel_attn is 2"),
        ("phi-3-128k", {"partial_rotary_factor": 0.1}, "even number of dimensions"),
        ("qwen2.5-7b", {"layer_types": ["sliding_attention"] * 28}, "sliding_window is null or not in use"),
        ("qwen2.5-7b", {"layer_types": ["chunked_attention"] * 28}, "layer_types has 'chunked_attention'"),
        ("qwen2.5-7b", {"dual_chunk_attention_config": {"local_size": 8}}, "chunk_size must be an integer"),
        ("qwen3-30b-a3b", {"num_experts_per_tok": 129}, "129 exceeds this model's 128 experts"),
        ("gemma-2-2b", {"sliding_window": 0}, "sliding_window must be an integer from 1"),
        ("gemma-2-2b", {"use_bidirectional_attention": True}, "use_bidirectional_attention is true"),
        ("gemma-3-4b", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0 is not supported"),
        ("gemma-3-4b", {"rope_parameters": BY_LAYER}, "not supported for sliding_attention layers"),
        ("gemma-4-12b", {"use_bidirectional_attention": "all"}, 'use_bidirectional_attention is "all"'),
        ("gemma-4-12b", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0 is not supported"),
        ("gemma-4-12b", {"num_global_key_value_heads": 3}, "num_global_key_value_heads 3 does not divide"),
        ("gemma-4-12b", {"global_head_dim": 0}, "global_head_dim must be an integer from 1"),
        ("gemma-4-12b", {"num_kv_shared_layers": 48}, "num_kv_shared_layers must be an integer from 0 to 47"),
        ("gemma-4-e2b", {"num_kv_shared_layers": 32}, "leaves no layer with full_attention"),
        ("gemma-4-e2b", {"num_global_key_value_heads": 2}, "counts only with attention_k_eq_v"),
        ("gemma-4-e2b", {"per_layer_config": {"04": {"head_dim": 512}}}, "per_layer_config may only give all"),
        ("gemma-4-e2b", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input must be an integer from 262144"),
        ("gemma-4-e2b", {"enable_moe_block": True}, "num_experts must be an integer"),
        ("gemma-4-e2b", {"rope_scaling": {"type": "yarn", "factor": 2}}, "or with the RoPE type 'proportional'"),
        ("gpt-oss-120b", {"hidden_act": "gelu"}, "hidden_act 'gelu' is not supported in gpt-oss"),
        ("gpt-oss-120b", {"swiglu_limit": 0.0}, "swiglu_limit must be at least"),
        ("mistral-small-3.1", {"rope_scaling": MINISTRAL3_ROPE}, "llama_4_scaling_beta is supported only for Min"),
        ("opt-350m", {"ffn_dim": 0}, "ffn_dim must be an integer from 1"),
        ("gemma-2-2b", {"final_logit_softcapping": 0.0}, "final_logit_softcapping must be at least"),
        ("opt-350m", {"activation_function": "mish"}, "activation_function 'mish'"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention is true"),
        ("gpt2", {"rope_scaling": {"type": "linear", "factor": 2}}, "no RoPE, so rope_scaling"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(describe, name, settings, message):
    for overrides, stored in (None, settings), (settings, {}):
        with pytest.raises(StartupError, match=f"{message}|hf_overrides has {next(iter(settings))}"):
            describe(name, overrides, **stored)
