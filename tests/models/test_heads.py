"""Draft heads against their oracles, in each layout and format. `tests/engine` has them at work in an engine."""

import functools
import importlib.util
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from relight import StartupError
from relight.models import weights
from tests.support.checkpoints import edited_copy
from tests.support.head_oracles import oracle_for
from tests.support.head_ranks import PROMPTS, RULED_OUT, HeadRanks
from tests.support.heads import HEADS, save_pair
from tests.support.quantized import FORMATS, MATRIX, quantized_copy

SCALED = {"input_embedding_scale": 1.5, "output_multiplier": 0.7, "mask_token_id": 5, "target_layer_ids": [2, 0]}
CASES = {
    "mtp": ("mtp", None, {}),
    "mtp, tied and multimodal": ("mtp", "qwen3.5-multimodal", {}),
    "mtp, with biases": ("mtp", "qwen3.5-uneven", {}),
    "mtp, experts one by one": ("mtp", "qwen3.5-moe", {}),
    "mtp, stacked experts": ("mtp", "qwen3.5-moe-multimodal", {"stacked": True}),
    "mtp of qwen3-next": ("mtp", "qwen3-next", {"mlp_only_layers": []}),
    "assistant": ("assistant", None, {}),
    "assistant, unified": ("assistant", "gemma4-12b", {}),
    "assistant, ordered": ("assistant", "gemma4-e2b", {"ordered": True}),
    "dflash": ("dflash", None, {}),
    "dflash, scaled": ("dflash", "gemma4-26b-a4b", {"dflash_config": SCALED, "final_logit_softcapping": 3.0}),
    "dflash, causal with biases": ("dflash", "gpt-oss", {"is_causal": True, "attention_bias": True}),
    "dflash, multiplied at the top": ("dflash", None, {"output_multiplier": 0.7}),
    "dflash2": ("dflash2", None, {}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        head, variant, settings = CASES[name]
        return save_pair(tmp_path_factory.mktemp("pair"), head, variant, **settings)

    return save


def check_against_oracle(ranks, pair, tolerance=1e-3):
    oracle = oracle_for(*pair)
    expected = torch.stack([oracle.draft(prompt, ranks.num_drafts) for prompt in PROMPTS]).clamp(min=RULED_OUT)
    torch.testing.assert_close(ranks.logits(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_draft_logits_equal_the_oracles(saved, name):
    check_against_oracle(HeadRanks(*saved(name)), saved(name))


@pytest.mark.parametrize("name", ["mtp, stacked experts", "assistant, ordered", "dflash", "dflash2"])
def test_so_do_those_of_two_ranks(saved, name):
    check_against_oracle(HeadRanks(*saved(name), tensor=2), saved(name))


@pytest.mark.parametrize("count", [1, 15])
def test_dflash2_takes_a_block_of_any_length(saved, count):
    check_against_oracle(HeadRanks(*saved("dflash2"), num_speculative_tokens=count), saved("dflash2"))


def test_padding_that_is_no_whole_block_reaches_no_sequence(saved):
    [head] = HeadRanks(*saved("dflash2")).heads.values()
    convolve, x = head.layers[0].mlp_conv, torch.randn(12, head.spec.hidden_size)
    padded = torch.cat([x, torch.full_like(x[:9], torch.nan)])
    with torch.inference_mode():
        torch.testing.assert_close(convolve(padded, torch.sin)[:12], convolve(x, torch.sin))


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter, about infinities
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", HEADS)
def test_the_kernels_draft_as_the_references_do(saved, name, device):
    from relight.ops import kernels

    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the kernels are not interpreted where there is a GPU")
    ranks = HeadRanks(*saved(name), device=device, dtype="float32", platform={"ops": kernels})
    torch.testing.assert_close(ranks.logits(), HeadRanks(*saved(name)).logits(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", ["mtp", "assistant, ordered", "dflash2"])
def test_dummy_weights_draft_alike_on_one_rank_and_on_two(saved, name):
    one, two = (HeadRanks(*saved(name), tensor, load_format="dummy").logits() for tensor in (1, 2))
    torch.testing.assert_close(one, two, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["mtp", "dflash"])
def test_a_head_holds_no_copy_of_its_targets_vocabulary(saved, name):
    [head] = HeadRanks(*saved(name)).heads.values()
    assert all(head.spec.vocab_size not in parameter.shape for parameter in weights.blanks(head))


@pytest.mark.parametrize(
    ("name", "format", "in_head"),
    [
        ("mtp", "fp8-block", True),
        ("mtp", "gptq-4", False),
        ("mtp", "w4a16", False),
        ("mtp", "gptq-4-act-order", True),
        ("mtp, experts one by one", "fp8-tensor", True),
        ("mtp, experts one by one", "modelopt-nvfp4", False),
        ("mtp", "modelopt-nvfp4", True),
    ],
)
def test_a_quantized_checkpoints_head_loads_as_it_is_stored(saved, tmp_path, name, format, in_head):
    """The config's rules cover the head either way, as they do where it was put back after quantizing."""
    folder, _ = saved(name)

    def choose(module):
        is_chosen = MATRIX.fullmatch(f"{module}.weight") and (in_head or not module.startswith("mtp."))
        return is_chosen and FORMATS[format]

    packed, twin, _ = quantized_copy(folder, tmp_path, FORMATS[format], choose=choose)
    ranks = HeadRanks(packed, "mtp", tensor=2)
    assert bool(ranks.blanks[1].storage.schemes) == in_head
    torch.testing.assert_close(ranks.logits(), HeadRanks(twin, "mtp").logits(), atol=2e-3, rtol=0)


def test_dense_stacked_experts_load_beside_a_model_in_awq(saved, tmp_path):
    (folder, _), narrow = saved("mtp, stacked experts"), ["in_proj_a", "in_proj_b"]

    def choose(module):
        is_wide = MATRIX.fullmatch(f"{module}.weight") and module.split(".")[-1] not in narrow
        return is_wide and "language_model" in module and FORMATS["awq"]

    packed, twin, _ = quantized_copy(folder, tmp_path, FORMATS["awq"], choose=choose, modules_to_not_convert=narrow)
    torch.testing.assert_close(HeadRanks(packed, "mtp").logits(), HeadRanks(twin, "mtp").logits(), atol=2e-3, rtol=0)


def test_a_quantized_dflash_head_loads(saved, tmp_path):
    (target, head), format = saved("dflash2"), FORMATS["w4a16"]
    packed, twin, _ = quantized_copy(
        Path(head), tmp_path, format, choose=lambda module: module.endswith("_proj") and format
    )
    found, expected = (HeadRanks(target, str(each)).logits() for each in (packed, twin))
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


def test_the_assistant_reads_an_fp8_cache_with_its_targets_scales(saved, tmp_path):
    target, head = saved("assistant")

    def add_scales(tensors):
        for number in range(4):
            tensors |= {f"model.layers.{number}.self_attn.{part}_scale": torch.tensor(1 / 16) for part in "kv"}

    scaled = HeadRanks(edited_copy(target, tmp_path, tensors=add_scales), head, kv_cache_dtype="fp8")
    assert scaled.blanks[0].storage.cache_scales
    plain = HeadRanks(target, head, kv_cache_dtype="fp8")  # a power of two changes only the smallest values' rounding
    assert (scaled.logits() - plain.logits())[:, 0].abs().mean() < 0.1


def test_an_mtp_head_may_lie_in_a_file_beside_a_model_of_one_file(saved, tmp_path):
    folder, _ = saved("mtp")
    tensors = load_file(edited_copy(folder, tmp_path) / "model.safetensors")
    files = {name: "model_mtp.safetensors" if name.startswith("mtp.") else "model.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensor.clone() for name, tensor in tensors.items() if files[name] == file}, tmp_path / "new")
        (tmp_path / "new").replace(tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert torch.equal(HeadRanks(tmp_path, "mtp").logits(), HeadRanks(folder, "mtp").logits())


@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        (
            "mtp",
            lambda tensors: tensors.pop("mtp.layers.0.self_attn.k_proj.weight"),
            r"lacks mtp.layers.0.self_attn.k_proj",
        ),
        ("mtp", lambda tensors: tensors.update({"mtp.extra.weight": torch.ones(1)}), "unknown tensors: mtp.extra"),
        ("dflash", lambda tensors: tensors.update({"lm_head.weight": torch.ones(1)}), "unknown tensors: lm_head"),
        ("dflash2", lambda tensors: tensors.pop("layers.1.mlp_conv.base_kernel"), "lacks model.layers.1.mlp_conv"),
        (
            "assistant, ordered",
            lambda tensors: tensors["masked_embedding.token_ordering"].add_(1),
            "token_ordering in .* has indices outside 0 to 319",
        ),
    ],
)
def test_a_heads_tensors_must_all_be_known_and_there(saved, tmp_path, name, edit, words):
    target, head = saved(name)
    edited = edited_copy(target if head == "mtp" else Path(head), tmp_path, tensors=edit)
    with pytest.raises(StartupError, match=words):
        HeadRanks(*((edited, head) if head == "mtp" else (target, str(edited))))
