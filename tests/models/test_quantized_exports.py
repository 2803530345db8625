"""Models that ModelOpt and compressed-tensors exported give the logprobs of their dequantized twins."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from relight import StartupError
from tests.support.checkpoints import edited_copy
from tests.support.engines import LocalEngine, describe, record
from tests.support.quantized import STAYS_PACKED
from tests.support.ranks import check_equals_whole

EXPORTS = Path(__file__).parent / "exports"  # `write.py` there makes them
KINDS = {
    "compressed-tensors-mixed": "compressed-tensors fp8 mxfp4 nvfp4",
    "compressed-tensors-mxfp4": "compressed-tensors mxfp4",
    "compressed-tensors-nvfp4": "compressed-tensors nvfp4",
    "gpt-oss": "mxfp4",
    "modelopt-fp8": "modelopt fp8",
    "modelopt-fp8-channel": "modelopt fp8",
    "modelopt-fp8-gpt-oss": "modelopt fp8",
    "modelopt-mixed": "modelopt fp8 nvfp4",
    "modelopt-mxfp4": "modelopt mxfp4",
    "modelopt-mxfp4-experts": "modelopt mxfp4",
    "modelopt-nvfp4": "modelopt nvfp4",
    "modelopt-nvfp4-experts": "modelopt nvfp4",
    "modelopt-nvfp4-gpt-oss": "modelopt nvfp4",
}
FP4_INPUTS = {
    "compressed-tensors-mixed",
    "compressed-tensors-nvfp4",
    "modelopt-mxfp4-experts",
    "modelopt-nvfp4",
    "modelopt-nvfp4-experts",
    "modelopt-nvfp4-gpt-oss",
}


def errors(engine, name):
    """Return the difference from the twin of every logprob of the vocabulary, after each token of the twin's text."""
    twin = load_file(EXPORTS / name / "twin.safetensors")
    tokens, expected = twin["tokens"].tolist(), twin["logprobs"]
    [outcome] = engine.run([record([*tokens, 0], 0, prompt_logprobs=expected.shape[1])])
    rankings = [ranking for progress in outcome.progress for ranking in progress.prompt_logprobs or ()]
    found = torch.tensor(
        [[logprob for _, logprob in sorted(zip(each.top_ids, each.top_logprobs, strict=True))] for each in rankings]
    )
    return (found - expected).abs()


@pytest.mark.parametrize("name", KINDS)
def test_an_export_equals_its_twin(name):
    for platform in None, STAYS_PACKED:
        engine = LocalEngine(EXPORTS / name, platform=platform)
        worst = errors(engine, name).max()
        assert worst < 2e-5
    print(f"{name}: logprobs within {worst:.1e}")
    assert engine.ready.quantization == KINDS[name]
    assert any("only the weights are 4-bit" in notice for notice in engine.ready.notices) == (name in FP4_INPUTS)


@pytest.mark.parametrize("name", ["modelopt-mixed", "compressed-tensors-mixed", "gpt-oss"])
def test_an_export_is_divided_among_ranks(name):
    splits = [(2, 1)] if name == "compressed-tensors-mixed" else [(2, 2)]  # that one has one layer
    check_equals_whole(EXPORTS / name, splits, platform=STAYS_PACKED)


@pytest.mark.parametrize("name", ["modelopt-fp8", "modelopt-nvfp4-experts", "modelopt-mixed"])
def test_modelopts_settings_may_be_in_either_file_alone(tmp_path, name):
    in_config = edited_copy(EXPORTS / name, tmp_path / "in config")
    (in_config / "hf_quant_config.json").unlink(missing_ok=True)
    in_own_file = edited_copy(EXPORTS / name, tmp_path / "in its own file", quantization_config=None)
    shutil.copy(EXPORTS / name / "hf_quant_config.json", in_own_file)
    for folder in in_config, in_own_file:
        assert errors(LocalEngine(folder), name).max() < 2e-5


def test_early_versions_of_modelopt_name_no_method_and_no_head(tmp_path):
    edited_copy(EXPORTS / "modelopt-fp8", tmp_path, quantization_config={"quant_algo": "FP8", "kv_cache_scheme": "FP8"})
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert errors(LocalEngine(tmp_path), "modelopt-fp8").max() < 2e-5


def test_the_cache_scales_that_modelopt_wrote_are_read():
    stored = load_file(EXPORTS / "modelopt-nvfp4" / "model.safetensors")
    expected = [stored[f"model.layers.0.self_attn.{part}_proj.{part}_scale"].item() for part in "kv"]
    model = LocalEngine(EXPORTS / "modelopt-nvfp4", kv_cache_dtype="fp8").engine.runner.model
    assert model.model.layers[0].self_attn.attn.cache_scales.tolist() == expected != [1, 1]


def test_through_transformers_a_checkpoint_with_cache_scales_takes_a_16_bit_cache_only(tmp_path):
    folder, fp8_cache = EXPORTS / "modelopt-nvfp4", {"model_impl": "transformers", "kv_cache_dtype": "fp8"}
    assert errors(LocalEngine(folder, model_impl="transformers"), "modelopt-nvfp4").max() < 2e-5
    with pytest.raises(StartupError, match=r"kv_cache_dtype 'fp8' cannot be used .* scales for the cache"):
        describe(folder, fp8_cache)  # which comes before the weights are downloaded
    edited_copy(folder, tmp_path, quantization_config={"quant_algo": "NVFP4"})
    (tmp_path / "hf_quant_config.json").unlink(missing_ok=True)
    with pytest.raises(StartupError, match=r"unknown tensors: .*k_scale"):
        LocalEngine(tmp_path, **fp8_cache)


def test_modelopt_may_have_calibrated_the_cache_alone(tiny, tmp_path):
    settings = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (edited_copy(tiny, tmp_path) / "hf_quant_config.json").write_text(json.dumps(settings))
    assert LocalEngine(tmp_path).ready.quantization is None


@pytest.mark.gpu
@pytest.mark.usefixtures("_leave_the_card_empty")
@pytest.mark.parametrize("name", KINDS)
def test_an_export_is_as_close_to_its_twin_on_the_gpu_as_the_reference_is(name):
    """A token whose experts are nearly tied may go to another, so this compares medians."""
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "max_model_len": 256, "swap_space": 0}
    engine = LocalEngine(EXPORTS / name, device="cuda", dtype="bfloat16", **sizes)
    peer = LocalEngine(
        EXPORTS / name, dtype="bfloat16", platform=STAYS_PACKED | {"fp8_gemms": engine.ready.fp8_activations}
    )
    ours, theirs = errors(engine, name).median(), errors(peer, name).median()
    print(f"{name}: median error {ours:.4f}, and {theirs:.4f} with the reference")
    assert ours < 3 * theirs < 0.4  # unrelated logits would differ by about 1
