"""A model that is divided among ranks gives the logits of the whole one."""

import functools
import itertools
from pathlib import Path

import msgspec
import pytest
import torch

from relight import StartupError
from relight.core.model import Recurrent
from relight.core.options import EngineOptions
from relight.core.quantization import MIN_GROUP
from relight.core.shard import max_stages
from relight.engine.startup import memory
from relight.engine.startup.device import choose_platform
from relight.engine.startup.model import BlankModel
from relight.engine.startup.rank_memory import blank_models
from relight.front.checkpoint.config import describe_model
from relight.models.layers.attention import PagedAttention
from relight.models.layers.axes import partition
from relight.models.layers.linear import Linear
from relight.models.warm_up import warm_up_gemms
from relight.ops import kernels
from relight.ops.weights import Fp8Weight
from tests.support.checkpoints import edited_copy, save_llama
from tests.support.families import VARIANTS, save_variant
from tests.support.quantized import FORMATS, STAYS_PACKED, Awq, Gptq, quantized_copy
from tests.support.ranks import Ranks, allocator, check_equals_whole

SPLITS = [(2, 1), (3, 1), (1, 2), (2, 2)]
PACKED = {"platform": STAYS_PACKED}
# Three ranks have 48 inputs from the heads, and 96, 64 and 40 of the MLP's, so groups of most sizes straddle them.
ODD = {"hidden_size": 144, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 200}
ODD |= {"vocab_size": 317, "num_hidden_layers": 3, "attention_bias": True, "mlp_bias": True}
ONE_OF_EACH = [
    "gptq-4-act-order",
    "gptq_v2-8-own-orders",
    "awq",
    "compressed-fp8-block",
    "fp8-at-load",
    "compressed-mxfp4",
]


def cases(every, quick):
    return [pytest.param(each, marks=() if each in quick else pytest.mark.slow, id=str(each)) for each in every]


def allowed(folder, splits=SPLITS):
    spec = describe_model(folder)
    return [
        (size, stages)
        for size, stages in splits
        if spec.num_heads % size == 0 and 0 in (spec.num_kv_heads % size, size % spec.num_kv_heads)
        if stages == 1 or max_stages(spec) > 1
        if all(layer.cache.kv_heads % size == 0 for layer in spec.layers if isinstance(layer.cache, Recurrent))
    ]


def blank(folder, tensor=1, stages=1, rank=0, **options):
    options = EngineOptions(str(folder), tensor_parallel_size=tensor, pipeline_parallel_size=stages, **options)
    spec = describe_model(folder)
    return BlankModel(options, spec, choose_platform(options, spec, []), rank=rank)


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("odd"), **ODD)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: save_variant(tmp_path_factory.mktemp(name), name))


def test_llama_is_the_same_under_each_split(tiny, odd):
    check_equals_whole(tiny, [(2, 1), (6, 1), (1, 2), (2, 2)])
    check_equals_whole(odd, [(3, 1), (1, 2), (3, 3)])


@pytest.mark.parametrize(
    "name",
    cases(
        VARIANTS,
        [
            "qwen3-moe-mixed",
            "phi4-mini",
            "gemma3",
            "falcon-alibi",
            "opt-350m",
            "gpt2",
            "gpt-oss",
            "gemma4-26b-a4b",
            "gemma4-e4b",
        ],
    ),
)
def test_a_family_is_the_same_under_each_split(saved, name):
    check_equals_whole(saved(name), allowed(saved(name), [*SPLITS, (3, 2)]))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("size", [5, 33])
def test_a_vocabulary_may_leave_ranks_few_tokens_or_none(tmp_path, size, tied):
    check_equals_whole(save_llama(tmp_path, vocab_size=size, tie_word_embeddings=tied), [(6, 1), (2, 2)])


def test_a_tied_pair_may_be_stored_under_the_heads_name(saved, tmp_path):
    def rename(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    check_equals_whole(edited_copy(saved("qwen2"), tmp_path, tensors=rename), [(2, 2)])


@pytest.mark.parametrize("name", cases(FORMATS, ONE_OF_EACH))
def test_a_format_is_the_same_with_groups_that_straddle_ranks(odd, tmp_path, name):
    packed, _, options = quantized_copy(odd, tmp_path, FORMATS[name])
    check_equals_whole(packed, [(3, 2)], **options)
    for model in check_equals_whole(packed, [(3, 1)], **PACKED | options).models:
        pieces = [piece for each in model.modules() if isinstance(each, Linear) for piece in each.pieces]
        blocks = [piece for piece in pieces if isinstance(piece, Fp8Weight) and len(piece.scales) > 1]
        assert all(piece.group % MIN_GROUP == 0 for piece in blocks)


@pytest.mark.parametrize(
    "case",
    cases(
        itertools.product(
            ["mixtral", "qwen3-moe", "phi3", "gemma3-multimodal", "falcon-40b", "falcon-alibi", "opt", "gpt2"], FORMATS
        ),
        [("mixtral", "gptq-4-act-order"), ("falcon-40b", "awq")],
    ),
)
def test_a_familys_stacked_reordered_or_transposed_matrices_are_divided_in_each_format(saved, tmp_path, case):
    family, name = case
    format = Gptq(8, 48, order="shared") if "own" in name and family in ("mixtral", "qwen3-moe") else FORMATS[name]
    packed, _, options = quantized_copy(saved(family), tmp_path, format)
    check_equals_whole(packed, allowed(packed, [(2, 2), (3, 1), (4, 1)]), **PACKED | options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "folder", sorted(file.parent for file in Path(__file__).parent.glob("layouts/*/config.json")), ids=lambda p: p.name
)
def test_a_librarys_checkpoint_is_divided(folder):
    two_heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": describe_model(folder).head_dim // 2}
    check_equals_whole(folder, [(2, 1)], hf_overrides=two_heads, **PACKED)


def test_a_dense_matrix_may_feed_one_with_act_order(odd, tmp_path):
    format, row_parallel = Gptq(order="own"), ("o_proj", "down_proj")
    only = {
        "choose": lambda module: module.endswith(row_parallel) and format,
        "modules_in_block_to_quantize": [row_parallel],
    }
    check_equals_whole(quantized_copy(odd, tmp_path, format, **only)[0], [(3, 1)], **PACKED)


def test_fp8_inputs_are_scaled_by_rank_and_stay_as_near_to_the_exact_ones(odd):
    options = {"quantization": "fp8", "platform": STAYS_PACKED | {"fp8_gemms": True}}
    exact = Ranks(odd, quantization="fp8").logits()
    whole, split = ((Ranks(odd, size, **options).logits() - exact).abs().mean() for size in (1, 3))
    assert 0 < split < 1.2 * whole < exact.std()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", cases(["gptq-4-act-order", "compressed-fp8-block"], ["gptq-4-act-order"]))
def test_a_quantized_head_is_divided(tiny, tmp_path, name, tied):
    format, settings = FORMATS[name], {"lm_head": True} if "gptq" in name else {"ignore": []}
    packed, _, _ = quantized_copy(
        tiny, tmp_path, format, choose=lambda each: "embed" not in each and format, **settings
    )
    folder = edited_copy(packed, tmp_path / "edited", tie_word_embeddings=tied)
    assert check_equals_whole(folder, [(6, 1), (2, 2)], **PACKED).models[0].lm_head.quantized


@pytest.mark.parametrize("format", [Awq(), Gptq(order="shared")], ids=["awq", "act-order"])
def test_scales_after_an_activation_follow_their_features(saved, tmp_path, format):
    scales = {"transformer.h.1.mlp.act.scales": torch.linspace(0.5, 2, 136)}
    packed, _, _ = quantized_copy(saved("starcoder"), tmp_path, format)
    check_equals_whole(edited_copy(packed, tmp_path / "scaled", tensors=lambda each: each.update(scales)), [(2, 2)])


def test_each_stage_has_its_own_layers_cache_scales(tiny, tmp_path):
    scales = {f"model.layers.{n}.self_attn.{kind}_scale": torch.tensor(0.1 + n) for n in (0, 1) for kind in "kv"}
    folder = edited_copy(tiny, tmp_path, tensors=lambda tensors: tensors.update(scales))
    check_equals_whole(folder, [(1, 2)], kv_cache_dtype="fp8")
    for model in Ranks(folder, 2, 2, kv_cache_dtype="fp8").models:
        [attention] = (each for each in model.modules() if isinstance(each, PagedAttention))
        assert attention.cache_scales.tolist() == pytest.approx([0.1 + model.shard.stage] * 2)


@pytest.mark.parametrize("quantization", [None, "gptq", "fp8"])
@pytest.mark.parametrize("name", cases(["qwen2", "mixtral", "falcon-40b", "opt-350m", "gpt2"], ["qwen2"]))
def test_dummy_weights_are_the_same_model_under_each_split(saved, name, quantization):
    check_equals_whole(saved(name), [(1, 2), (2, 1), (2, 2)], load_format="dummy", quantization=quantization, **PACKED)


def test_dummy_weights_with_act_order_are_all_filled(saved):
    overrides = {"quantization_config": FORMATS["gptq-4-act-order"].config}
    options = {"load_format": "dummy", "hf_overrides": overrides} | PACKED
    check_equals_whole(saved("mixtral"), [(1, 2)], **options)
    assert Ranks(saved("mixtral"), 2, 2, **options).logits().std() > 0


@pytest.mark.parametrize("name", ["gptq-4-act-order", "compressed-fp8-block"])
@torch.inference_mode()
def test_a_rank_runs_alone_until_it_is_connected(odd, tmp_path, name):
    ranks = Ranks(quantized_copy(odd, tmp_path, FORMATS[name])[0], 3, 3, **PACKED)
    for model in ranks.models:
        warm_up_gemms(model, 8, 8)
        logits = ranks.steps(model)
        assert logits.isfinite().all() if model.shard.is_last else logits is None
        assert sum(isinstance(each, PagedAttention) for each in model.modules()) == 1
        assert (model.embedding.weight.dtype, model.embedding.weight.device.type) == (torch.float32, "cpu")


@pytest.mark.parametrize("format", [None, "gptq-4-act-order", "fp8-block", "modelopt-nvfp4"])
def test_a_rank_of_a_large_model_holds_its_share_of_the_bytes(tiny, tmp_path, format):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "num_key_value_heads": 8}
    sizes |= {"head_dim": 128, "num_hidden_layers": 4, "vocab_size": 32001}
    folder = edited_copy(tiny, tmp_path, **sizes, quantization_config=format and FORMATS[format].config)
    whole = blank(folder, load_format="dummy")
    for tensor, stages in (4, 1), (1, 2), (2, 2):
        for rank in range(tensor * stages):
            own = blank(folder, tensor, stages, rank, load_format="dummy")
            assert own.weight_bytes * tensor * stages == pytest.approx(whole.weight_bytes, rel=0.03)
            assert (own.num_parameters, own.describe()) == (whole.num_parameters, whole.describe())


@torch.inference_mode()
def test_only_a_ranks_own_weights_have_to_fit(tiny, monkeypatch):
    whole, half = blank(tiny, device="cpu"), blank(tiny, 2, device="cpu")
    monkeypatch.setattr(memory, "free_memory", lambda _: 0.6 * whole.weight_bytes)
    half.load(allocator("cpu"))
    with pytest.raises(StartupError, match="the weights need"):
        whole.load(allocator("cpu"))


def test_rank_0_alone_has_the_draft_model_and_all_of_it(tiny):
    options = EngineOptions(str(tiny), tensor_parallel_size=2, speculative_model=str(tiny), num_speculative_tokens=2)
    spec = msgspec.structs.replace(describe_model(tiny), draft=describe_model(tiny))
    platform = choose_platform(options, spec, [])
    (_, draft), [worker] = (blank_models(options, spec, platform, rank=rank) for rank in (0, 1))
    assert draft.weight_bytes == blank(tiny).weight_bytes
    assert worker.model.shard.tensor_rank == 1


UP, BIAS = "model.layers.2.mlp.up_proj.weight", "model.layers.0.mlp.down_proj.bias"


@pytest.mark.parametrize(
    ("edit", "message", "refusing"),
    [
        (lambda t: t.pop(UP), f"lacks {UP}", [0, 1, 2]),
        (lambda t: t.update({UP: t[UP][:-1]}), r"has shape \[199, 144\]", [0, 1, 2]),
        (lambda t: t.pop(BIAS), f"lacks {BIAS}", [3]),
        (lambda t: t.pop("model.embed_tokens.weight"), "lacks model.embed_tokens", [3, 4, 5]),
        (lambda t: t.update({"model.layers.1.extra": torch.ones(1)}), "unknown tensors", [3, 4, 5]),
        (lambda t: t.update({"model.layers.10.extra": torch.ones(1)}), "unknown tensors", [0, 1, 2, 3, 4, 5]),
    ],
)
@torch.inference_mode()
def test_a_wrong_tensor_is_refused_by_the_ranks_that_it_concerns(odd, tmp_path, edit, message, refusing):
    folder = edited_copy(odd, tmp_path, tensors=edit)
    for rank in range(6):
        own = blank(folder, 3, 2, rank, device="cpu")
        if rank in refusing:
            with pytest.raises(StartupError, match=message):
                own.load(allocator("cpu"))
        else:
            own.load(allocator("cpu"))


@pytest.mark.parametrize(
    ("width", "count", "lengths"),
    [(11008, 4, [2816, 2816, 2688, 2688]), (768, 4, [192] * 4), (200, 3, [96, 64, 40]), (40, 3, [16, 16, 8])],
)
def test_a_width_is_cut_between_groups_unless_that_is_far_from_even(width, count, lengths):
    assert list(map(len, partition(width, count))) == lengths


def test_every_width_is_cut_into_runs_that_the_kernels_take():
    for count in range(2, 17):
        with pytest.raises(StartupError, match=f"tensor_parallel_size {count} exceeds the width"):
            partition(count - 1, count)
        for width in range(count, 600):
            runs = partition(width, count)
            assert list(itertools.chain(*runs)) == list(range(width))
            assert all(run[0] % MIN_GROUP == 0 or run[0] // MIN_GROUP == run[-1] // MIN_GROUP for run in runs)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.parametrize("name", ["gptq-4-act-order", "gptq-4", "compressed-fp8-block", "compressed-mxfp4"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_interpreted_kernels_take_quantized_shards(tmp_path, family, name):
    small = {"num_hidden_layers": 1, "hidden_size": 96, "num_attention_heads": 2, "intermediate_size": 136}
    dense = save_variant(tmp_path / "dense", "llama-2" if family == "llama" else family, **small)
    packed, _, _ = quantized_copy(dense, tmp_path, FORMATS[name])
    found = Ranks(packed, 2, platform=STAYS_PACKED | {"ops": kernels}).logits()
    torch.testing.assert_close(found, Ranks(packed).logits(), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about infinities
@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-26b-a4b", "gemma4-e4b", "ministral-3-text"])
def test_a_family_gives_the_same_logits_with_the_interpreted_kernels(saved, name):
    found = Ranks(saved(name), platform=STAYS_PACKED | {"ops": kernels}).logits()
    torch.testing.assert_close(found, Ranks(saved(name)).logits(), atol=1e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.usefixtures("_leave_the_card_empty")
@pytest.mark.parametrize(
    ("family", "name"),
    [
        *itertools.product(["odd"], [None, "gptq-4", "gptq-4-act-order", "compressed-fp8-block", "fp8-at-load"]),
        ("odd", "compressed-mxfp4"),
        ("mixtral", "modelopt-nvfp4"),
        ("mixtral", "gptq-4-act-order"),
        ("mixtral", "fp8-block"),
        ("falcon-alibi", None),
    ],
)
def test_shards_on_the_gpu_are_as_close_to_float32_as_the_whole_model_is(odd, saved, tmp_path, family, name):
    """A token whose experts are nearly tied may go to another, so this compares medians."""
    folder, options = odd if family == "odd" else saved(family), {}
    if name:
        folder, _, options = quantized_copy(folder, tmp_path, FORMATS[name])
    exact, device = Ranks(folder, **options).logits(), {"device": "cuda", "dtype": "float16"} | options
    whole, split = (
        (Ranks(folder, *sizes, **device).logits().cpu() - exact).abs().median()
        for sizes in ((1, 1), (3 if family == "odd" else 2, 2))
    )
    print(f"{family}, {name}: median error {split:.4f} in shards, and {whole:.4f} whole")
    assert split < 2 * whole < exact.std()
