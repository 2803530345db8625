"""A quantized checkpoint that is damaged, mismatched or unknown is refused, naming the file, tensor or setting."""

import functools
import shutil

import pytest
import torch

from relight import StartupError
from relight.front.checkpoint.config import describe_model
from relight.front.checkpoint.quantization import read_quantization
from tests.support.checkpoints import edited_copy
from tests.support.engines import LocalEngine
from tests.support.families import save_variant
from tests.support.quantized import (
    FORMATS,
    FP8,
    Awq,
    Fp4,
    Fp8,
    Gptq,
    PackQuantized,
    compressed_config,
    modelopt_config,
    quantized_copy,
)

DOWN = "model.layers.1.mlp.down_proj"
GPTQ, ORDERED, AWQ, W4, BLOCKS = Gptq(), Gptq(order="shared"), Awq(), PackQuantized(), Fp8("fp8", (32, 32))
INT8, INT4 = {"type": "int", "num_bits": 8, "strategy": "channel"}, W4.config["config_groups"]["group_0"]["weights"]
FLOAT8 = INT8 | {"type": "float"}
NVFP4, COMPRESSED_NVFP4, MXFP4 = Fp4(), Fp4("compressed-tensors"), Fp4(numbers="mxfp4")
FLOAT4 = COMPRESSED_NVFP4.config["config_groups"]["group_0"]["weights"]
NV, MIXED = "nvfp4-pack-quantized", "MIXED_PRECISION"


@pytest.fixture(scope="module")
def packed(tiny, tmp_path_factory):
    return functools.cache(lambda format: quantized_copy(tiny, tmp_path_factory.mktemp("format"), format)[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("gptq", "it must be a JSON object"),
        ({"load_in_4bit": True}, "quant_method must be 'gptq' or 'awq' or .*, got None"),
        ({"quant_method": "bitsandbytes"}, "quant_method must be .*, got 'bitsandbytes'"),
        (GPTQ.config | {"bits": 3}, "bits must be 4 or 8, got 3"),
        (GPTQ.config | {"group_size": 0}, "group_size must be a positive integer, or -1, got 0"),
        (GPTQ.config | {"checkpoint_format": "marlin"}, "checkpoint_format must be 'gptq' or 'gptq_v2', got 'marlin'"),
        (GPTQ.config | {"is_marlin_format": True}, "is_marlin_format is not supported"),
        (GPTQ.config | {"rotation": "hadamard"}, "rotation is not supported"),
        (GPTQ.config | {"pack_dtype": "int16"}, "pack_dtype must be 'int32'"),
        (GPTQ.config | {"desc_act": "yes"}, "desc_act must be true or false"),
        (GPTQ.config | {"dynamic": {"(": {}}}, "dynamic must be made of regular expressions"),
        (GPTQ.config | {"dynamic": {".*": {"adapter": {"rank": 8}}}}, "adapter is not supported"),
        (AWQ.config | {"version": "gemv"}, "version must be 'gemm', got 'gemv'"),
        (AWQ.config | {"zero_point": False}, "zero_point must be True"),
        (AWQ.config | {"bits": 8}, "bits must be 4, got 8"),
        (AWQ.config | {"modules_to_not_convert": "gate"}, "modules_to_not_convert must be a list"),
        (BLOCKS.config | {"weight_block_size": [16, 16]}, "weight_block_size must be .* a multiple of 32"),
        (BLOCKS.config | {"fmt": "e5m2"}, "fmt must be 'e4m3'"),
        (W4.config | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config is not supported"),
        (W4.config | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config is not supported"),
        (W4.config | {"format": "marlin-24"}, "format must be 'pack-quantized', got 'marlin-24'"),
        (W4.config | {"config_groups": {}}, "config_groups must be at least one group"),
        (W4.config | {"config_groups": {"a": {"targets": ["Embedding"], "weights": INT4}}}, "targets .*'Embedding'"),
        (W4.config | {"kv_cache_scheme": INT8}, "kv_cache_scheme.type must be 'float', got 'int'"),
        (W4.config | {"kv_cache_scheme": FLOAT8 | {"strategy": "attn_head"}}, "kv_cache_scheme.strategy must be"),
        (compressed_config("pack-quantized", INT8, INT8), "group_0.input_activations.type must be 'float', got 'int'"),
        (compressed_config("int-quantized", INT4, INT8), "group_0.weights.num_bits must be 8, got 4"),
        (compressed_config("int-quantized", INT8, FLOAT8), "group_0.input_activations.type must be 'int'"),
        (compressed_config("int-quantized", INT8 | {"symmetric": False}), "group_0.weights.symmetric must be True"),
        (compressed_config("int-quantized", INT8 | {"strategy": "tensor"}), "group_0.weights.strategy must be"),
        (compressed_config("int-quantized", INT8 | {"actorder": "group"}), "group_0.weights.actorder must be"),
        (compressed_config("pack-quantized", INT4, FLOAT8), "input_activations is not supported"),
        (compressed_config("mxfp6-pack-quantized", FLOAT8 | {"num_bits": 6}), "group_0.weights.num_bits must be 8"),
        (compressed_config("float-quantized", FLOAT4), "group_0.format must be 'nvfp4-pack-quantized' or 'mxfp4-"),
        (compressed_config("mxfp4-pack-quantized", FLOAT4), "group_0.weights.group_size must be 32, got 16"),
        (compressed_config(NV, FLOAT4 | {"strategy": "group"}), "group_0.weights.strategy must be 'tensor_group'"),
        (compressed_config(NV, FLOAT4 | {"symmetric": False}), "group_0.weights.symmetric must be True"),
        (compressed_config(NV, FLOAT4 | {"actorder": "group"}), "group_0.weights.actorder must be"),
        (modelopt_config(None), "quant_algo must be 'FP8' or .* 'MIXED_PRECISION', got None"),
        (modelopt_config("NVFP4_AWQ"), "quant_algo must be .*, got 'NVFP4_AWQ'"),
        (modelopt_config("NVFP4", group_size=32), "group_size must be 16, got 32"),
        (modelopt_config("NVFP4", pre_quant_scale=True), "pre_quant_scale is not supported"),
        (modelopt_config("FP8", kv_cache_scheme="NVFP4"), "kv_cache_scheme must be 'FP8', got 'NVFP4'"),
        (modelopt_config("FP8", kv_cache_scheme=INT8), "kv_cache_scheme.type must be 'float', got 'int'"),
        (modelopt_config("FP8", kv_cache_quant_algo="INT8"), "kv_cache_quant_algo must be 'FP8', got 'INT8'"),
        (modelopt_config("FP8", ignore="lm_head"), "ignore must be a list"),
        (modelopt_config(MIXED), "quantized_layers must be a JSON object"),
        (modelopt_config(MIXED, quantized_layers={}), "quantized_layers must be at least one module"),
        (modelopt_config(MIXED, quantized_layers={"*": {}}), "quantized_layers must be keyed by the names"),
        (modelopt_config(MIXED, quantized_layers={"a": {"quant_algo": "MXFP8"}}), r".*\['a'\].quant_algo .* 'MXFP8'"),
        ({"quant_method": "mxfp4", "dequantize": True}, "dequantize is not supported"),
    ],
)
def test_an_unknown_setting(tiny, tmp_path, settings, message):
    with pytest.raises(StartupError, match=f"quantization_config of .*config.json: {message}"):
        LocalEngine(edited_copy(tiny, tmp_path, quantization_config=settings))


@pytest.mark.parametrize(
    ("format", "settings", "message"),
    [
        (GPTQ, GPTQ.config | {"bits": 8}, r"qweight in .* has shape \[12, 96\], but the config implies \[24, 96\]"),
        (GPTQ, GPTQ.config | {"group_size": 64}, r"qzeros in .* has shape \[3, 12\], but the config implies \[2, 12\]"),
        (GPTQ, GPTQ.config | {"group_size": 33}, "g_idx in .* has uneven groups, but the config's group size is 33"),
        (GPTQ, GPTQ.config | {"checkpoint_format": "gptq_v2"}, "qzeros .* zero points of checkpoint_format 'gptq',"),
        (Gptq(version="gptq_v2"), GPTQ.config, "qzeros .* zero points of checkpoint_format 'gptq_v2',"),
        (GPTQ, GPTQ.config | {"lm_head": True}, r"lacks lm_head.qweight, and has .weight there"),
        (GPTQ, GPTQ.config | {"dynamic": {"-:.*k_proj": {}}}, "treats .*v_proj and .*k_proj differently"),
        (GPTQ, AWQ.config, "qweight in .* has shape"),
        (GPTQ, None, "lacks .*q_proj.weight, and has .g_idx, .qweight, .qzeros, .scales there"),
        (W4, PackQuantized(symmetric=False).config, "lacks .*weight_zero_point"),
        (PackQuantized(symmetric=False), W4.config, "weight_zero_point in .* is stored as torch.int32"),
        (PackQuantized(order="shared"), W4.config, "weight_g_idx in .* reorders the inputs"),
        (BLOCKS, FORMATS["fp8-block"].config, r"weight_scale_inv in .* has shape \[3, 3\]"),
        (BLOCKS, None, "q_proj.weight in .* is stored as torch.float8_e4m3fn, but the config implies"),
        (NVFP4, MXFP4.config, "weight_scale in .* is stored as .*e4m3fn, but the config implies torch.uint8"),
        (NVFP4, COMPRESSED_NVFP4.config, "lacks .*weight_packed, and has .weight, .weight_scale, .weight_scale_2"),
        (NVFP4, None, "q_proj.weight in .* is stored as torch.uint8"),
        (Fp8(None), BLOCKS.config, "q_proj.weight in .* is stored as torch.float32, but the config implies .*float8"),
    ],
)
def test_a_config_that_is_not_the_tensors(packed, tmp_path, format, settings, message):
    with pytest.raises(StartupError, match=message):
        LocalEngine(edited_copy(packed(format), tmp_path, quantization_config=settings))


def first(value):
    def change(tensor):
        changed = tensor.float()
        changed.view(-1)[0] = value
        return changed.to(tensor.dtype)

    return change


@pytest.mark.parametrize(
    ("format", "kind", "change", "message"),
    [
        (GPTQ, "qweight", lambda words: words[:-1], r"has shape \[19, 96\]"),
        (GPTQ, "qweight", torch.Tensor.float, "is stored as torch.float32, but the config implies torch.int32"),
        (GPTQ, "scales", first(torch.inf), "has scales that are not finite"),
        (GPTQ, "scales", lambda scales: scales.float() + 1e5, "has a scale of 100000, .* use --dtype bfloat16"),
        (GPTQ, "bias", lambda _: torch.ones(96), "is not all zeros, but the config gives this layer no bias"),
        (ORDERED, "g_idx", first(5), "names groups outside 0 to 4"),
        (ORDERED, "g_idx", first(-1), "names groups outside 0 to 4"),
        (ORDERED, "g_idx", torch.zeros_like, "has uneven groups"),
        (AWQ, "scales", first(torch.nan), "has scales that are not finite"),
        (W4, "weight_shape", lambda shape: shape.flip(0), r"is \[160, 96\], but the config implies \[96, 160\]"),
        (W4, "weight_zero_point", lambda _: torch.ones(96, 5).char(), "is not all zeros, but the config says symm"),
        (BLOCKS, "weight", first(torch.nan), "has values that are not finite"),
        (BLOCKS, "weight", lambda values: values.to(torch.float8_e5m2), f"is stored as .*e5m2, .* implies {FP8}"),
        (BLOCKS, "input_scale", lambda _: torch.tensor(torch.nan), "has scales that are not finite"),
        (NVFP4, "weight_scale", first(torch.nan), "has scales that are negative or not finite"),
        (NVFP4, "weight_scale", first(-1), "has scales that are negative or not finite"),
        (NVFP4, "weight_scale_2", first(torch.inf), "has scales that are not finite"),
        (COMPRESSED_NVFP4, "weight_global_scale", first(0), "is not positive"),
        (MXFP4, "weight_scale", first(255), "has scales that are negative or not finite"),
        (MXFP4, "weight", lambda octets: octets[:, 1:].clone(), r"has shape \[96, 79\]"),
        (Fp8(None), "weight", first(torch.inf), "has values that are not finite"),
    ],
)
def test_a_damaged_tensor(packed, tmp_path, format, kind, change, message):
    name, options = f"{DOWN}.{kind}", {} if format.config else {"quantization": "fp8"}
    edited_copy(packed(format), tmp_path, tensors=lambda tensors: tensors.update({name: change(tensors.get(name))}))
    with pytest.raises(StartupError, match=f"{name} in .*model.safetensors {message}"):
        LocalEngine(tmp_path, dtype="float16", **options)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(f"{DOWN}.qzeros"), f"lacks {DOWN}.qzeros"),
        (lambda tensors: tensors.pop(f"{DOWN}.g_idx"), f"lacks {DOWN}.g_idx"),
        (lambda tensors: tensors.update({f"{DOWN}.weight": torch.ones(96, 160)}), f"unknown tensors: {DOWN}.weight"),
    ],
)
def test_a_missing_or_unknown_tensor(packed, tmp_path, edit, message):
    with pytest.raises(StartupError, match=message):
        LocalEngine(edited_copy(packed(ORDERED), tmp_path, tensors=edit))


@pytest.mark.parametrize("name", ["model.safetensors", "quantize_config.json"])
def test_a_truncated_file(packed, tmp_path, name):
    edited_copy(packed(GPTQ), tmp_path, quantization_config=None)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-10])
    with pytest.raises(StartupError, match=f"cannot read .*{name}"):
        LocalEngine(tmp_path)


def test_an_expert_whose_gate_and_up_have_different_orders(tmp_path):
    folder, _, _ = quantized_copy(save_variant(tmp_path, "mixtral"), tmp_path, Gptq(order="own"))
    with pytest.raises(StartupError, match=r"experts.0.w3.g_idx in .* differs from that of 0.w1"):
        LocalEngine(folder)


def test_the_flag_must_name_the_checkpoints_method(tiny, packed):
    assert LocalEngine(packed(GPTQ), quantization="gptq_marlin").ready.types == "float32 (gptq int4 weights)"
    for flag in "awq", "fp8":
        with pytest.raises(StartupError, match=f"quantization '{flag}' does not match .* quant_method is 'gptq'"):
            LocalEngine(packed(GPTQ), quantization=flag)
    with pytest.raises(StartupError, match="quantization 'awq' needs a checkpoint in that format"):
        LocalEngine(tiny, quantization="awq")


def test_the_flag_may_have_each_of_vllms_names_for_modelopt(tiny, packed):
    for flag in "modelopt", "modelopt_fp4", "modelopt_mixed":
        assert LocalEngine(packed(NVFP4), quantization=flag).ready.types == "float32 (modelopt nvfp4 weights)"
    with pytest.raises(StartupError, match=r"quantization 'mxfp4' does not match .* quant_method is 'modelopt'"):
        LocalEngine(packed(NVFP4), quantization="mxfp4")
    with pytest.raises(StartupError, match="quantization 'modelopt_fp4' needs a checkpoint in that format"):
        LocalEngine(tiny, quantization="modelopt_fp4")


def test_modelopts_own_file_is_refused_before_any_weight_is_needed(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(StartupError, match=r"hf_quant_config.json: quant_algo must be .*, got 'W4A8_AWQ'"):
        describe_model(tmp_path)


@pytest.mark.parametrize(("bound", "rounded"), [(1200.0, False), (None, True)])
def test_activations_are_not_rounded_without_the_bound_that_the_checkpoint_asks_for(tmp_path, bound, rounded):
    settings = {"quant_method": "fbgemm_fp8", "activation_scale_ub": bound}
    rules = read_quantization(tmp_path, {"quantization_config": settings}).rules
    assert [rule.scheme.activations for rule in rules if rule.scheme] == [rounded]
