"""Every family and variant against transformers. `-rP` prints the errors."""

import functools

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.models.falcon import modeling_falcon

from relight import StartupError
from relight.front.checkpoint.config import describe_model
from relight.models import FAMILIES
from tests.support.checkpoints import edited_copy, ids
from tests.support.engines import LocalEngine, record
from tests.support.families import (
    CPU_ONLY,
    MINISTRAL3_ROPE,
    VARIANTS,
    WINDOW,
    YARN,
    check_as_close_as_transformers,
    errors,
    run_and_score,
    save_variant,
    wandering,
)
from tests.support.oracle import NEAR_TIE, Oracle
from tests.support.vision import VISION_VARIANTS

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 48, "kv_cache_tokens": 512}
UNUSED_KV = [f"model.language_model.layers.3.self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: save_variant(tmp_path_factory.mktemp(name), name))


def unround_alibi(monkeypatch):
    """transformers rounds slope times position to bfloat16, even in float32. That is exact only while the slopes are
    powers of two and the positions below 256; elsewhere the oracle takes its slopes and multiplies them exactly."""
    rounded = modeling_falcon.build_alibi_tensor

    def exact(mask, heads, dtype):
        slopes = rounded(mask.new_ones(1, 2), heads, torch.float32)[..., 1:]
        return (slopes * torch.arange(mask.shape[1], device=mask.device)).to(dtype)

    monkeypatch.setattr(modeling_falcon, "build_alibi_tensor", exact)


def worst_error(folder, reference=None, **options):
    runs = run_and_score(LocalEngine(folder, **SMALL, **options), [1, WINDOW - 4, 90], 8)
    return errors(Oracle(reference or folder), runs).max().item()


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_equals_transformers(saved, name, monkeypatch):
    if name == "falcon-alibi-12":
        unround_alibi(monkeypatch)
    print(f"{name}: worst logprob error {(error := worst_error(saved(name))):.1e}")
    assert error < NEAR_TIE


def test_alibi_has_the_rounded_slopes_of_transformers(saved):
    """Their rounding moves a tiny model's logprobs by less than the comparison notices."""
    model = LocalEngine(saved("falcon-alibi-12"), **SMALL).engine.runner.model
    expected = modeling_falcon.build_alibi_tensor(torch.ones(1, 2, dtype=torch.long), 12, torch.float32)[:, 0, 1]
    assert torch.equal(model.transformer.h[0].self_attention.attn.slopes, expected * model.spec.head_dim**-0.5)


def test_every_family_has_a_variant(saved):
    tested = {FAMILIES[describe_model(saved(name)).architecture] for name in VARIANTS}
    with_towers = [
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[model_type] for model_type, *_ in VISION_VARIANTS.values()
    ]
    assert tested | {FAMILIES[name] for name in with_towers} == set(FAMILIES.values())


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("llama-2", {"rope_theta": 10100.0}),
        ("mistral", {"sliding_window": WINDOW + 1}),
        ("qwen2-window", {"layer_types": ["sliding_attention"] * 2}),
        ("qwen3-moe", {"norm_topk_prob": False}),
        ("phi4-mini", {"partial_rotary_factor": 1.0}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma3", {"rope_local_base_freq": 1e6, "rope_scaling": {"type": "linear", "factor": 8.0}}),
        ("gemma3-multimodal", {"query_pre_attn_scalar": 128}),
        ("ministral-3-text", {"rope_scaling": MINISTRAL3_ROPE | {"llama_4_scaling_beta": 0.0}}),
        ("gemma4-12b", {"rope_scaling": {"rope_type": "proportional", "partial_rotary_factor": 0.5}}),
        ("gemma4-26b-a4b", {"hidden_activation": "silu"}),
        ("gpt-oss", {"swiglu_limit": 8.0}),
        ("gpt-oss", {"rope_scaling": YARN}),
        ("falcon-alibi", {"alibi": False}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_the_comparison_notices_a_wrong_setting(saved, name, mistake):
    assert worst_error(saved(name), hf_overrides=mistake) > 10 * NEAR_TIE


@pytest.mark.parametrize(
    ("name", "tensor", "neutral"),
    [
        ("qwen2", "self_attn.k_proj.bias", 0),
        ("gemma4-e2b", "layer_scalar", 1),
        ("gemma4-e2b", "post_per_layer_input_norm.weight", 1),
        ("gemma4-26b-a4b", "router.scale", 1),
        ("gemma4-26b-a4b", "router.per_expert_scale", 1),
        ("gpt-oss", "self_attn.sinks", -100),
        ("gpt-oss", "mlp.router.bias", 0),
        ("gpt-oss", "mlp.experts.gate_up_proj_bias", 0),
        ("gpt-oss", "mlp.experts.down_proj_bias", 0),
    ],
)
def test_the_comparison_notices_a_lost_tensor(saved, tmp_path, name, tensor, neutral):
    lost = edited_copy(saved(name), tmp_path, tensors=lambda stored: stored[f"model.layers.1.{tensor}"].fill_(neutral))
    assert worst_error(lost, saved(name)) > 10 * NEAR_TIE


@pytest.mark.parametrize(
    ("name", "prefix", "replacement", "derived"),
    [
        ("gpt2", "transformer.", "", ["h.0.attn.bias", "h.1.attn.masked_bias"]),
        ("opt-350m", "model.", "", ["decoder.version"]),
        ("llama-2", "", "", [f"model.layers.0.self_attn.rotary_emb.{kind}" for kind in ("inv_freq", "cos_cached")]),
        ("gemma4-e2b", "model.", "model.language_model.", UNUSED_KV),
        ("gemma3", "model.", "model.language_model.", ["model.vision_tower.embeddings.weight"]),
    ],
)
def test_other_names_for_the_tensors_load(saved, tmp_path, name, prefix, replacement, derived):
    def rename(tensors):
        for stored in list(tensors):
            tensors[replacement + stored.removeprefix(prefix)] = tensors.pop(stored)
        tensors.update({each: torch.ones(1) for each in derived})

    assert worst_error(edited_copy(saved(name), tmp_path, tensors=rename), saved(name)) < NEAR_TIE


def test_a_stored_head_is_used_when_only_the_outer_config_ties_it(saved, tmp_path):
    """transformers writes that config when it saves a fine-tuned Mistral Small 3, and uses the head on loading it."""
    folder = edited_copy(saved("mistral-small-3"), tmp_path, tie_word_embeddings=True)
    assert worst_error(folder) < NEAR_TIE
    with pytest.raises(StartupError, match="differs from the embedding"):
        LocalEngine(folder, hf_overrides={"tie_word_embeddings": True})


def test_a_weight_that_is_as_long_as_the_step_is_not_taken_for_its_tokens(saved):
    folder = saved("gemma4-26b-a4b")
    engine, oracle = LocalEngine(folder, max_num_batched_tokens=128), Oracle(folder)
    for length in oracle.model.config.num_experts, oracle.model.config.hidden_size:
        engine.check_greedy(oracle, [ids(length)], 1)


def test_layers_that_share_kv_share_its_fp8_scales(saved, tmp_path):
    def with_scales(tensors):
        names = (f"model.layers.{number}.self_attn.{part}_scale" for number in range(6) for part in "kv")
        tensors.update({name: torch.tensor(0.02 * (1 + index)) for index, name in enumerate(names)})

    scaled = edited_copy(saved("gemma4-e2b"), tmp_path, tensors=with_scales)
    assert NEAR_TIE < worst_error(scaled, saved("gemma4-e2b"), kv_cache_dtype="fp8") < 0.6


@pytest.mark.parametrize("name", ["gpt2", "opt"])
def test_a_table_of_positions_serves_its_last_row(tmp_path, name):
    engine = LocalEngine(save_variant(tmp_path, name, max_position_embeddings=40), **SMALL)
    [scored] = engine.run([record(ids(40), 0, prompt_logprobs=0)])
    assert engine.ready.max_model_len == 40
    assert errors(Oracle(tmp_path), [(ids(40)[:1], ids(40)[1:], scored.prompt_logprobs)]).max() < NEAR_TIE


@pytest.mark.parametrize(
    "name", ["gemma3", "mixtral", "falcon-alibi", "opt-bare", "gpt2", "qwen3-next", "gpt-oss", "gemma4-e2b"]
)
def test_dummy_weights_give_finite_logprobs(saved, name):
    [outcome] = LocalEngine(saved(name), load_format="dummy", **SMALL).run([wandering(ids(9), 3)])
    assert len(outcome.tokens) == 3
    assert all(-10 < logprob < -3 for logprob in outcome.logprobs)


def check_in_bfloat16(folder, name, device):
    save_variant(folder, name, torch.bfloat16, **{"hidden_size": 71 * 64} if name == "falcon-7b" else {})
    # A step of more than 512 tokens is too large for a graph, so both ways to run one are taken.
    sizes = {"max_num_seqs": 8, "max_num_batched_tokens": 640, "kv_cache_tokens": 4096}
    engine = LocalEngine(folder, device=device, dtype="bfloat16", **sizes)
    assert bool(engine.ready.num_graphs) == (device == "cuda")
    *decoded, scored = run_and_score(engine, [1, 5, 63, 65, 300, 900], 40)
    oracles = Oracle(folder, device), Oracle(folder, device, torch.bfloat16)
    check_as_close_as_transformers(name, decoded, *oracles)
    check_as_close_as_transformers(f"{name} prompt", [scored], *oracles)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in VARIANTS if name not in CPU_ONLY])
def test_in_bfloat16_on_a_gpu_a_variant_is_as_close_to_float32_as_in_transformers(tmp_path, name, monkeypatch):
    unround_alibi(monkeypatch)
    check_in_bfloat16(tmp_path, name, "cuda")
