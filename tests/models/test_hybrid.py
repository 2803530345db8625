"""Models with gated DeltaNet against transformers, step by step and without an engine."""

import functools
import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from relight import StartupError
from relight.core.shard import check_split
from relight.front.checkpoint.config import describe_model
from relight.models.layers.delta_net import GatedDeltaNet
from relight.models.layers.linear import Linear
from tests.support.checkpoints import VOCAB, edited_copy
from tests.support.families import save_variant
from tests.support.oracle import NEAR_TIE, Oracle
from tests.support.quantized import FORMATS, MATRIX, STAYS_PACKED, Gptq, quantized_copy
from tests.support.ranks import STEPS, Ranks, check_equals_whole, expected_logits

HYBRIDS = "qwen3.5", "qwen3.5-multimodal", "qwen3.5-uneven", "qwen3.5-moe", "qwen3.5-moe-multimodal", "qwen3-next"
BOUNDARIES = 1, 2, 3, 4, 5, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129  # of the convolution, a state and a block
NARROW = re.compile(r".*in_proj_(a|b|ba)")
PACKED = {"platform": STAYS_PACKED}
QUICK_FORMATS = {
    "qwen3.5-multimodal": ["fp8-block", "awq", "fp8-at-load"],
    "qwen3-next": ["gptq-4-act-order", "w4a16", "compressed-fp8-block"],
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: save_variant(tmp_path_factory.mktemp(name), name))


def transformers_logits(folder, schedule=STEPS):
    oracle = Oracle(folder)
    return expected_logits(lambda tokens: oracle.logits(tokens[:1], [*tokens[1:], 0]), VOCAB, schedule)


def error(logits, expected):
    return float((logits.log_softmax(-1) - expected.log_softmax(-1)).abs().max())


def in_chunks(ends):
    """Return the schedule of one sequence whose chunks end at `ends`."""
    return [((start,), (end,), False) for start, end in itertools.pairwise([0, *ends])]


def gemms(model, within):
    """Count the linear layers that the first layer's module `within` runs."""
    return sum(isinstance(each, Linear) for each in model.layers[0].get_submodule(within).modules())


@pytest.mark.parametrize("name", HYBRIDS)
def test_prompts_that_end_around_each_boundary_and_then_decode_equal_transformers(saved, name):
    ends = [[length + decodes for length in BOUNDARIES] for decodes in range(3)]
    schedule = [([0] * len(BOUNDARIES), ends[0], True), (ends[0], ends[1], False), (ends[1], ends[2], False)]
    assert error(Ranks(saved(name), schedule=schedule).logits(), transformers_logits(saved(name), schedule)) < NEAR_TIE


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next"])
def test_chunks_that_end_around_each_boundary_equal_transformers(saved, name):
    schedule = in_chunks(BOUNDARIES)
    assert error(Ranks(saved(name), schedule=schedule).logits(), transformers_logits(saved(name), schedule)) < NEAR_TIE


@pytest.mark.parametrize("name", ["qwen3.5-uneven", pytest.param("qwen3-next", marks=pytest.mark.slow)])
def test_thousands_of_tokens_with_slow_decay_equal_transformers(saved, tmp_path, name):
    """A state's half-life is from some hundred tokens to some ten thousand, and a tenth more decay shows at the end."""

    def with_decay(folder, shift):
        def slow_down(tensors):
            for key in tensors:
                tensors[key] += shift if key.endswith("A_log") else 0

        return edited_copy(saved(name), folder, tensors=slow_down, max_position_embeddings=4096)

    slow, faster = with_decay(tmp_path / "slow", -6), with_decay(tmp_path / "faster", -5.9)
    schedule = in_chunks([1000, 2047, 3990, *range(3991, 4003)])
    expected = transformers_logits(slow, schedule)
    assert error(Ranks(slow, schedule=schedule).logits(), expected) < NEAR_TIE
    assert error(Ranks(faster, schedule=schedule).logits()[-12:], expected[-12:]) > 10 * NEAR_TIE


@pytest.mark.parametrize(
    ("tensor", "mistake"),
    [
        ("linear_attn.A_log", lambda x: x + 0.05),
        ("linear_attn.A_log", lambda x: x.flip(0)),
        ("linear_attn.dt_bias", lambda x: x + 0.05),
        ("linear_attn.in_proj_a.weight", torch.zeros_like),
        ("linear_attn.in_proj_b.weight", torch.neg),
        ("linear_attn.in_proj_z.weight", lambda x: x.roll(16, 0)),
        ("linear_attn.conv1d.weight", lambda x: x.flip(2)),
        ("linear_attn.conv1d.weight", lambda x: x * torch.tensor([0, 1, 1, 1])),
        ("linear_attn.norm.weight", lambda x: x + 1),
        ("self_attn.q_proj.weight", lambda x: (x.view(4, 2, -1) * torch.tensor([[1], [-1]])).view_as(x)),
        ("self_attn.q_norm.weight", lambda x: x - 1),
        ("mlp.shared_expert_gate.weight", torch.neg),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_comparison_notices_a_wrong_gate_decay_or_convolution(saved, tmp_path, tensor, mistake):
    def spoil(tensors):
        name = min(name for name in tensors if name.endswith(tensor))
        tensors[name] = mistake(tensors[name]).contiguous()

    wrong = edited_copy(saved("qwen3.5-moe"), tmp_path, tensors=spoil)
    assert error(Ranks(wrong).logits(), transformers_logits(saved("qwen3.5-moe"))) > 10 * NEAR_TIE


@pytest.mark.parametrize(
    ("name", "splits"), [("qwen3.5", [(2, 2), (1, 4)]), ("qwen3.5-uneven", [(4, 2)]), ("qwen3-next", [(2, 3)])], ids=str
)
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_ranks_and_stages_give_the_whole_models_logits(saved, name, splits, load_format):
    check_equals_whole(saved(name), splits, load_format=load_format)


def test_a_key_head_is_never_divided_or_repeated(saved):
    with pytest.raises(StartupError, match=r"size 4 cannot divide this model's 2 DeltaNet key heads .* are 1, 2$"):
        check_split(describe_model(saved("qwen3.5")), 4, 1)


def test_stacked_experts_load_and_the_mtp_head_is_skipped(saved, tmp_path):
    folder = saved("qwen3.5-moe-multimodal")

    def as_published(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            del tensors[name]
        for name, stack in Oracle(folder).model.state_dict().items():
            if ".experts." in name:
                tensors[name.replace("model.", "model.language_model.", 1)] = stack
        tensors.update({name: torch.ones(1) for name in ("mtp.fc.weight", "mtp.layers.0.mlp.experts.down_proj")})

    stacked = edited_copy(folder, tmp_path, tensors=as_published)
    names = load_file(stacked / "model.safetensors").keys()
    assert {"model.language_model.layers.0.mlp.experts.gate_up_proj", "model.visual.pos_embed.weight"} <= names
    assert error(Ranks(stacked).logits(), transformers_logits(folder)) < NEAR_TIE


def test_the_decays_parameters_stay_exact_in_bfloat16(saved):
    stored = load_file(saved("qwen3.5") / "model.safetensors")
    ranks = Ranks(saved("qwen3.5"), dtype="bfloat16")
    layer = ranks.models[0].layers[0].linear_attn
    for name in "A_log", "dt_bias":
        [exact] = [stored[key] for key in stored if key.endswith(f"layers.0.linear_attn.{name}")]
        assert torch.equal(getattr(layer, name), exact)
    assert ranks.logits().dtype == layer.conv1d.weight.dtype == torch.bfloat16


def test_dummy_heads_remember_from_one_token_to_a_thousand(saved):
    ranks = Ranks(saved("qwen3.5"), load_format="dummy", hf_overrides={"linear_num_value_heads": 64})
    layers = [each for each in ranks.models[0].modules() if isinstance(each, GatedDeltaNet)]
    lifetimes = torch.cat([1 / (layer.A_log.exp() * F.softplus(layer.dt_bias)) for layer in layers])
    assert 0.6 < lifetimes.min() < 2
    assert 100 < lifetimes.max() < 1000
    assert ranks.logits().std() > 0.1


@pytest.mark.parametrize(
    ("family", "name"),
    [
        pytest.param(family, name, marks=() if name in QUICK_FORMATS.get(family, []) else pytest.mark.slow)
        for family in ("qwen3.5-multimodal", "qwen3.5-moe", "qwen3-next")
        for name in FORMATS
    ],
)
def test_a_format_with_dense_gates_equals_its_twin(saved, tmp_path, family, name):
    format = Gptq(8, 48, order="shared") if "own" in name and "multimodal" not in family else FORMATS[name]

    def choose(module):
        return MATRIX.fullmatch(f"{module}.weight") and not NARROW.match(module) and "visual" not in module and format

    packed, twin, options = quantized_copy(saved(family), tmp_path, format, choose=choose)
    expected = transformers_logits(twin)
    for ranks in Ranks(packed, **options), Ranks(packed, 2, **PACKED | options):
        assert error(ranks.logits(), expected) < NEAR_TIE
    assert ranks.models[0].layers[0].linear_attn.in_proj.quantized is not None
    assert gemms(ranks.models[0], "linear_attn") == 3


@pytest.mark.parametrize(("family", "name"), [("qwen3.5", "gptq_v2-8-own-orders"), ("qwen3-next", "fp8-block")])
def test_gates_that_are_quantized_like_their_neighbours_share_their_gemm(saved, tmp_path, family, name):
    packed, twin, _ = quantized_copy(saved(family), tmp_path, FORMATS[name])
    ranks = Ranks(packed, 2, **PACKED)
    assert error(ranks.logits(), transformers_logits(twin)) < NEAR_TIE
    assert gemms(ranks.models[0], "linear_attn") == 2


def test_dense_projections_of_one_input_take_one_gemm(saved):
    [model] = Ranks(saved("qwen3.5-moe")).models
    assert (gemms(model, "linear_attn"), gemms(model, "mlp.gates")) == (2, 1)


def every_layer(*modules):
    return [f"model.language_model.layers.{number}.{module}" for number in range(2) for module in modules]


GATES = "linear_attn.in_proj_a", "linear_attn.in_proj_b", "mlp.gate", "mlp.shared_expert_gate"
ATTENTION = [f"self_attn.{part}_proj" for part in "qkvo"]
DELTA_NET = [f"linear_attn.{part}" for part in ("in_proj_qkv", "in_proj_z", "out_proj")]
QWEN_FP8 = ["lm_head", "model.language_model.embed_tokens", "model.visual.merger.linear_fc1", "mtp.fc"]
QWEN_GPTQ = "lm_head", "model.language_model.embed_tokens", "-:.*attn.*", "-:.*shared_expert.*", "-:.*mtp.*"
COMMUNITY_AWQ = ["visual", "linear_attn", "self_attn", "shared_expert", "mlp.gate", "model.layers.0.", "mtp"]
# A format, the published way to say what it leaves dense, and the modules that are then quantized.
PUBLISHED_LISTS = [
    (
        "fp8-block",
        {"modules_to_not_convert": QWEN_FP8 + every_layer("linear_attn.conv1d", *GATES)},
        r".*proj(_qkv|_z)?",
    ),
    ("gptq-4", {"dynamic": {pattern: {} for pattern in (*QWEN_GPTQ, "-:.*visual.*")}}, r".*\.experts\..*"),
    ("awq", {"modules_to_not_convert": COMMUNITY_AWQ}, r".*layers\.1\.mlp\.experts\..*"),
    ("w4a16", {"ignore": ["lm_head", *every_layer(*GATES, *DELTA_NET, *ATTENTION)]}, r".*expert.*proj"),
]


@pytest.mark.parametrize(("name", "settings", "quantized"), PUBLISHED_LISTS, ids=[each[0] for each in PUBLISHED_LISTS])
def test_a_published_list_of_dense_modules_is_followed(saved, tmp_path, name, settings, quantized):
    def choose(module):
        return "visual" not in module and re.fullmatch(quantized, module) and FORMATS[name]

    packed, twin, _ = quantized_copy(
        saved("qwen3.5-moe-multimodal"), tmp_path, FORMATS[name], choose=choose, **settings
    )
    ranks = Ranks(packed, **PACKED)
    assert error(ranks.logits(), transformers_logits(twin)) < NEAR_TIE
    assert ranks.blanks[0].storage.schemes
    assert Ranks(packed, load_format="dummy", **PACKED).blanks[0].storage == ranks.blanks[0].storage


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layer_types": ["linear_attention"] * 2}, "none of the 2 layers has full_attention"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "layer_types has 'sliding_attention'"),
        ({"linear_num_value_heads": 3}, "linear_num_key_heads 2 does not divide linear_num_value_heads 3"),
        ({"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim must be"),
        ({"linear_conv_kernel_dim": 17}, "linear_conv_kernel_dim must be"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu' is not supported in gated DeltaNet"),
        ({"attn_output_gate": False}, "attn_output_gate must be True"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type must be 'silu' or 'swish'"),
        ({"norm_topk_prob": False}, "norm_topk_prob must be True"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers must be"),
        ({"shared_expert_intermediate_size": 0}, "shared_expert_intermediate_size must be"),
        ({"rope_parameters": {"rope_theta": 1e7, "mrope_order": "hw"}}, "unknown field `mrope_order`"),
    ],
    ids=lambda value: "" if isinstance(value, str) else next(iter(value)),
)
def test_a_config_that_describes_another_model_is_refused(saved, tmp_path, settings, message):
    with pytest.raises(StartupError, match=message):
        describe_model(edited_copy(saved("qwen3.5-moe"), tmp_path, **settings))


def test_qwen3_next_is_read_in_its_published_spelling(saved, tmp_path):
    """Its config is older than `layer_types` and `rope_parameters`."""
    older = {"layer_types": None, "rope_parameters": None, "rope_scaling": None, "use_sliding_window": False}
    older |= {"num_hidden_layers": 6, "full_attention_interval": 3, "rope_theta": 10**7, "partial_rotary_factor": 0.25}
    spec = describe_model(edited_copy(saved("qwen3-next"), tmp_path, **older))
    assert [number for number, layer in enumerate(spec.layers) if layer.rope] == [2, 5]
    assert (spec.rope.rope_theta, spec.rope.width(spec.head_dim)) == (1e7, 8)


def test_an_override_that_layer_types_would_hide_is_refused(saved):
    with pytest.raises(StartupError, match="full_attention_interval 2 disagrees with layer_types"):
        describe_model(saved("qwen3.5"), {"full_attention_interval": 2})


def test_yarn_as_qwen_advises_it_equals_transformers(saved, tmp_path):
    rope = {"mrope_interleaved": True, "mrope_section": [2, 1, 1], "rope_type": "yarn", "rope_theta": 1e4}
    rope |= {"partial_rotary_factor": 0.25, "factor": 4.0, "original_max_position_embeddings": 1024}
    ranks = Ranks(saved("qwen3.5"), hf_overrides={"text_config": {"rope_parameters": rope}})
    expected = transformers_logits(edited_copy(saved("qwen3.5"), tmp_path, rope_parameters=rope))
    assert error(ranks.logits(), expected) < NEAR_TIE < error(Ranks(saved("qwen3.5")).logits(), expected) / 10
    assert ranks.models[0].spec.max_positions == 4096
