"""Quantized checkpoints give the logprobs of their dequantized twins under transformers.

The suite packs two layers of SmolLM2. This runs all of them:

    RELIGHT_TEST_SMOL_LAYERS=30 pytest -s tests/models/test_quantized.py -k smollm2
"""

import dataclasses
import itertools
import json
import os
import re
from collections import Counter
from pathlib import Path

import msgspec
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from relight import StartupError
from relight.core.messages import Kept
from relight.core.options import EngineOptions
from relight.core.quantization import Scheme
from relight.engine.startup import startup
from relight.engine.startup.device import choose_platform
from relight.front.checkpoint.config import describe_model
from relight.models.layers.linear import Linear
from relight.models.loading.linears import fill_linear
from relight.models.loading.stored import Stored
from relight.models.quantized import parameters
from relight.models.warm_up import GEMM_ROWS, warm_up_gemms
from relight.ops import reference
from relight.ops.weights import dequantize
from tests.support.checkpoints import SMOL, edited_copy, ids
from tests.support.engines import LocalEngine, record
from tests.support.families import save_variant
from tests.support.oracle import Oracle
from tests.support.quantized import (
    FORMATS,
    MATRIX,
    STAYS_PACKED,
    Awq,
    Fp4,
    Fp8,
    Gptq,
    ModelOptFp8,
    PackQuantized,
    quantized_copy,
    save,
)

PROMPTS = [ids(5), ids(70)]
SMOL_LAYERS = int(os.environ.get("RELIGHT_TEST_SMOL_LAYERS", 2))  # of 30
ONE_OF_EACH = ["gptq-4-act-order", "awq", "w4a16-asymmetric-actorder", "fp8-block", "fp8-tensor", "fp8-at-load"]


def check_equals_twin(packed, twin, options):
    """Both with the weights made dense, as the CPU runs them, and packed."""
    oracle = Oracle(twin)
    for platform in None, STAYS_PACKED:
        engine = LocalEngine(packed, platform=platform, **options)
        engine.check_greedy(oracle, PROMPTS, max_tokens=4)
    return engine


def linears(engine):
    return {path: each for path, each in engine.engine.runner.model.named_modules() if isinstance(each, Linear)}


def quantized_paths(engine):
    return {path for path, layer in linears(engine).items() if layer.quantized}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_equals_its_twin(tiny, tmp_path, name):
    engine = check_equals_twin(*quantized_copy(tiny, tmp_path, FORMATS[name]))
    assert linears(engine).keys() - quantized_paths(engine) == {"lm_head"}
    pieces = linears(engine)["model.layers.0.self_attn.qkv_proj"].pieces
    assert len(pieces) == (3 if "own-orders" in name else 1)


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    config = json.loads(Path(hf_hub_download(SMOL, "config.json")).read_text()) | {"num_hidden_layers": SMOL_LAYERS}
    tensors = load_file(hf_hub_download(SMOL, "model.safetensors"))
    kept = {name: tensors[name] for name in tensors if all(int(n) < SMOL_LAYERS for n in re.findall(r"\d+", name))}
    if SMOL_LAYERS < 30:  # the embedding would be most of what is left
        config["vocab_size"] = 2048
        kept["model.embed_tokens.weight"] = kept["model.embed_tokens.weight"][:2048]
    return save(tmp_path_factory.mktemp("smol"), config, kept)


@pytest.mark.parametrize("name", FORMATS)
def test_smollm2_equals_its_twin(smol, tmp_path, name):
    packed, twin, options = quantized_copy(smol, tmp_path, FORMATS[name])
    engine, oracle = LocalEngine(packed, **options), Oracle(twin)
    prompt = ids(40, vocab=2048)
    [outcome] = engine.check_greedy(oracle, [prompt], max_tokens=8)
    expected = oracle.logprobs(prompt, outcome.tokens)[range(8), outcome.tokens]
    print(f"{name}: logprobs within {(torch.tensor(outcome.logprobs) - expected).abs().max():.1e}")
    for folder in packed, twin:  # at full depth they are large
        (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    "family", ["mixtral", "gpt2", "falcon-40b", "falcon-alibi", "qwen3-moe-mixed", "phi3", "opt", "gemma3-multimodal"]
)
def test_a_familys_stacked_reordered_or_transposed_matrices_load_in_each_format(tmp_path, family):
    dense = save_variant(tmp_path / "dense", family)
    for name in ONE_OF_EACH if family in ("mixtral", "gpt2", "falcon-40b") else ["gptq-4-act-order", "fp8-at-load"]:
        engine = check_equals_twin(*quantized_copy(dense, tmp_path / name, FORMATS[name]))
        assert all(
            path == "lm_head" or path.endswith(".gate") for path in linears(engine).keys() - quantized_paths(engine)
        )


@pytest.mark.parametrize("experts", ["experts", "moe.experts"])
def test_gemma_4s_experts_load_under_either_published_name(tmp_path, experts):
    def split(tensors):
        for name in [name for name in tensors if name.endswith("experts.down_proj")]:
            layer = name.removesuffix("experts.down_proj")
            gates, ups = tensors.pop(f"{layer}experts.gate_up_proj").chunk(2, 1)
            for part, stack in {"gate": gates, "up": ups, "down": tensors.pop(name)}.items():
                tensors |= {f"{layer}{experts}.{i}.{part}_proj.weight": each.clone() for i, each in enumerate(stack)}

    dense = edited_copy(save_variant(tmp_path / "stacked", "gemma4-26b-a4b"), tmp_path / "dense", tensors=split)
    only_experts = {"choose": lambda module: ".experts." in module and Fp4(), "ignore": ["*.mlp*", "*.self_attn*"]}
    packed, twin, _ = quantized_copy(dense, tmp_path, Fp4(), **only_experts)
    ours, theirs = (LocalEngine(folder).run([record(ids(30), 3)])[0] for folder in (packed, twin))
    assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


def test_parts_with_their_own_orders_keep_their_biases(tmp_path):
    dense = save_variant(tmp_path / "dense", "qwen2")
    check_equals_twin(*quantized_copy(dense, tmp_path, FORMATS["gptq_v2-8-own-orders"]))


@pytest.mark.parametrize("family", ["mixtral", "qwen3-moe"])
def test_experts_load_as_transformers_holds_them(tmp_path, family):
    oracle, fused = Oracle(save_variant(tmp_path, family)), tmp_path / "fused"
    oracle.model.save_pretrained(fused, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(fused / "model.safetensors"))
    LocalEngine(fused).check_greedy(oracle, PROMPTS, max_tokens=4)


def inside(module):
    return MATRIX.fullmatch(f"{module}.weight")


def test_gptqs_rules_for_single_modules_and_its_quantized_head_are_honoured(tiny, tmp_path):
    def choose(module):
        if "layers.0.mlp" in module or "embed" in module:
            return None
        return Gptq(bits=8, group=64) if module.endswith("o_proj") else Gptq()

    dynamic = {r"-:.*\.0\.mlp": {}, r"+:.*o_proj": {"bits": 8, "group_size": 64, "mse": 2.0}}
    engine = check_equals_twin(*quantized_copy(tiny, tmp_path, Gptq(), choose=choose, dynamic=dynamic, lm_head=True))
    assert "lm_head" in quantized_paths(engine)
    assert engine.ready.quantization == "gptq int4 int8"


@pytest.mark.parametrize(
    ("format", "settings"),
    [
        (Awq(), {"modules_to_not_convert": ["mlp", "gate"]}),
        (Gptq(), {"modules_in_block_to_quantize": [["q_proj", "k_proj", "v_proj"], ["self_attn.o_proj"]]}),
        (Fp8("fp8", "tensor"), {"ignored_layers": ["model.layers.0.mlp", "model.layers.1.mlp."]}),
        (Fp8("fp8", (32, 32)), {"modules_to_not_convert": ["lm_head", "model.layers.*.mlp"]}),
        (PackQuantized(), {"ignore": ["lm_head", "re:.*mlp"]}),
        (Fp4(), {"ignore": ["lm_head", "model.layers.0.mlp*", "*.1.mlp.*", "model.layers.1.self"]}),
        (ModelOptFp8(scales=(128, 128)), {"ignore": ["mlp"]}),
    ],
)
def test_what_the_config_leaves_out_stays_dense(tiny, tmp_path, format, settings):
    choose = {"choose": lambda module: "self_attn" in module and format}
    engine = check_equals_twin(*quantized_copy(tiny, tmp_path, format, **choose, **settings))
    assert len(quantized_paths(engine)) == 4


def test_the_most_specific_target_wins_and_names_are_the_checkpoints(tmp_path):
    formats = {
        "Linear": PackQuantized(),
        "re:layers.1": PackQuantized(8),
        "layers.1.mlp.down_proj": PackQuantized(4, -1),
    }
    groups = {name: each.config["config_groups"]["group_0"] | {"targets": [name]} for name, each in formats.items()}

    def drop_prefix(tensors):  # as a checkpoint that was saved without its head names them
        for name in list(tensors):
            tensors[name.removeprefix("model.")] = tensors.pop(name)

    def choose(module):
        return inside(module) and formats.get(module, formats["re:layers.1" if ".1." in module else "Linear"])

    tied = save_variant(tmp_path / "tied", "qwen2")
    bare = edited_copy(tied, tmp_path / "bare", tensors=drop_prefix)
    check_equals_twin(*quantized_copy(bare, tmp_path, PackQuantized(), choose=choose, config_groups=groups, ignore=[]))


def test_a_router_that_the_checkpoint_has_quantized_is_loaded_so(tmp_path):
    dense = save_variant(tmp_path / "dense", "mixtral")
    copy = quantized_copy(dense, tmp_path, Gptq(), choose=lambda module: ".layers." in module and Gptq())
    assert "model.layers.0.block_sparse_moe.gate" in quantized_paths(check_equals_twin(*copy))


@pytest.mark.parametrize(
    ("format", "file", "settings"),
    [
        (Gptq(), "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False, "damp_percent": 0.01}),
        (Gptq(), "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True, "static_groups": True}),
        (Awq(), "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_an_old_checkpoint_has_its_own_config_file_biases_of_zeros_and_no_g_idx(tiny, tmp_path, format, file, settings):
    def age(tensors):
        for name in [name for name in tensors if name.endswith(".scales")]:
            tensors[name.replace("scales", "bias")] = torch.zeros(tensors[name].shape[1]).half()
            tensors.pop(name.replace("scales", "g_idx"), None)

    packed, twin, _ = quantized_copy(tiny, tmp_path, format)
    old = edited_copy(packed, tmp_path / "old", tensors=age, quantization_config=None)
    (old / file).write_text(json.dumps(settings))
    name = "gptq_model-4bit-32g" if isinstance(format, Gptq) else "llama-w4-g32"
    (old / "model.safetensors").rename(old / f"{name}.safetensors")
    check_equals_twin(old, twin, {})


@pytest.mark.parametrize("borrows", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_zero_point_of_0_leaves_its_neighbours_as_they_are(tiny, tmp_path, bits, borrows):
    def make_positive(tensors):
        tensors["model.layers.0.self_attn.v_proj.weight"][::3].abs_()

    dense = edited_copy(tiny, tmp_path / "dense", tensors=make_positive)
    packed, twin, _ = quantized_copy(dense, tmp_path, Gptq(bits, symmetric=False, borrows=borrows))
    LocalEngine(packed).check_greedy(Oracle(twin), PROMPTS, max_tokens=4)


@pytest.mark.parametrize("desc_act", [None, False])
def test_g_idx_decides_the_order_whatever_the_config_says(tiny, tmp_path, desc_act):
    check_equals_twin(*quantized_copy(tiny, tmp_path, Gptq(group=40, order="shared"), desc_act=desc_act, sym=None))


def test_awqs_scales_after_an_activation_are_divided_out(tmp_path):
    scales, mlp = torch.linspace(0.5, 2, 136), "transformer.h.1.mlp"
    packed, twin, _ = quantized_copy(save_variant(tmp_path / "dense", "starcoder"), tmp_path, Awq())

    def with_scales(name, values):
        return edited_copy(packed, tmp_path / name, tensors=lambda each: each.update({f"{mlp}.act.scales": values}))

    folded = edited_copy(twin, tmp_path / "folded", tensors=lambda each: each[f"{mlp}.c_proj.weight"].div_(scales))
    check_equals_twin(with_scales("scaled", scales), folded, {})
    with pytest.raises(StartupError, match=r"act\.scales in .* not positive and finite"):
        LocalEngine(with_scales("damaged", scales - 0.5))


def test_fp8_activations_are_used_only_where_the_device_and_the_checkpoint_have_them(tiny, tmp_path):
    logprobs = {}
    for inputs, able in ("dynamic", True), ("dynamic", False), (None, True):
        packed, _, _ = quantized_copy(tiny, tmp_path, Fp8("compressed-tensors", inputs=inputs))
        engine = LocalEngine(packed, platform=STAYS_PACKED | {"fp8_gemms": able})
        assert engine.ready.fp8_activations == bool(inputs and able)
        assert any("only the weights" in notice for notice in engine.ready.notices) == (not able)
        logprobs[inputs, able] = engine.run([record(ids(30), 1)])[0].logprobs[0]
    assert logprobs["dynamic", False] == logprobs[None, True]
    assert 1e-4 < abs(logprobs["dynamic", True] - logprobs[None, True]) < 0.5


@pytest.mark.parametrize("name", [*FORMATS, "gptq_marlin", "awq_marlin", "modelopt", "modelopt_fp4", "mxfp4"])
def test_dummy_weights_have_the_spread_of_dense_ones(tiny, tmp_path, name):
    config = FORMATS[name].config if name in FORMATS else None
    options = {"hf_overrides": {"quantization_config": config}} if config else {"quantization": name.split("-")[0]}
    (tmp_path / "config.json").write_text((tiny / "config.json").read_text())
    engine = LocalEngine(tmp_path, load_format="dummy", platform=STAYS_PACKED, **options)
    layer = linears(engine)["model.layers.1.mlp.gate_up_proj"]
    [matrix] = layer.pieces
    weight = dequantize(matrix, layer.in_features, torch.float32)
    assert layer.quantized
    assert (weight.mean(), weight.std()) == (pytest.approx(0, abs=5e-4), pytest.approx(0.02, abs=1e-3))
    assert len(engine.run([record(ids(9), 2)])[0].tokens) == 2


@torch.inference_mode()
def test_an_engine_that_maps_a_keepers_memory_opens_no_file(tmp_path):
    packed, twin, _ = quantized_copy(save_variant(tmp_path / "dense", "mixtral"), tmp_path, FORMATS["gptq-4-act-order"])
    options, spec = EngineOptions(str(packed), device="cpu", kv_cache_tokens=512), describe_model(packed)
    platform = dataclasses.replace(choose_platform(options, spec, []), **STAYS_PACKED)
    kept = msgspec.msgpack.decode(msgspec.msgpack.encode(startup.start_keeper(options, spec, platform, [])), type=Kept)
    (packed / "model.safetensors").unlink()
    LocalEngine(packed, platform=STAYS_PACKED, kept=kept).check_greedy(Oracle(twin), PROMPTS, max_tokens=4)


@torch.inference_mode()
def test_the_warm_up_runs_each_kind_of_gemm_with_each_number_of_rows(tmp_path, monkeypatch):
    dense = save_variant(tmp_path / "dense", "mixtral")
    choose = {"choose": lambda module: inside(module) and Gptq(8 if "layers.1." in module else 4)}
    packed, _, _ = quantized_copy(dense, tmp_path, Gptq(), **choose, dynamic={"model.layers.1": {"bits": 8}})
    model, calls = LocalEngine(packed, platform=STAYS_PACKED).engine.runner.model, []
    monkeypatch.setattr(reference, "linear", lambda x, matrix, *_: calls.append((len(x), getattr(matrix, "bits", 32))))
    monkeypatch.setattr(
        reference, "experts", lambda x, _, matrix, *__: calls.append((len(x), f"experts {matrix.bits}"))
    )
    warm_up_gemms(model, max(GEMM_ROWS), max(GEMM_ROWS))
    kinds = {4: 2, 8: 2, 32: 2, "experts 4": 1, "experts 8": 1}  # the dense ones are the head and the routers
    assert Counter(kind for rows, kind in calls if rows == min(GEMM_ROWS)) == kinds
    assert set(calls) >= set(itertools.product(GEMM_ROWS, kinds))


class LargestAllocation(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function._schema.returns[0].alias_info:
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


@pytest.mark.parametrize("kept", [[range(7, 200)], [range(90), range(120, 200)]], ids=["a run", "scattered"])
@torch.no_grad()
def test_a_large_matrix_of_4_bit_floats_is_never_unpacked_whole(tmp_path, monkeypatch, kept):
    """The head of Qwen3.6-27B would take 6 GiB, which a card of 24 does not have beside the weights."""
    monkeypatch.setattr(parameters, "WEIGHTS_AT_A_TIME", 2**12)
    tensors, twin = Fp4().pack("head", torch.randn(200, 256))
    file = save(tmp_path, {}, {f"model.head.{kind}": each for kind, each in tensors.items()}) / "model.safetensors"
    with torch.device("meta"):
        layer = Linear(256, 200, reference)
    layer.keep_outputs(kept)
    layer.quantize(Scheme.fp4("nvfp4"))
    layer.to_empty(device="cpu")
    stored = Stored([file], str)
    for kind in tensors:
        stored.peek(f"model.head.{kind}")
    with LargestAllocation() as largest:
        fill_linear(layer, "model.head", stored)
    assert largest.nbytes == parameters.WEIGHTS_AT_A_TIME
    torch.testing.assert_close(layer(torch.eye(256)).T, twin[layer.output_indices()])


@torch.inference_mode()
def test_parts_with_their_own_orders_may_be_interleaved(tmp_path):
    order, format = [0, 8, 9, 1, 2, 3, 10, 11, 4, 5, 6, 7, 15, 14, 13, 12], Gptq(order="own")
    stored = {part: format.pack(part, torch.randn(8, 64)) for part in "ab"}
    tensors = {f"model.{part}.{kind}": each for part, (own, _) in stored.items() for kind, each in own.items()}
    with torch.device("meta"):
        layer = Linear(64, {"a": 8, "b": 8}, reference, stored_order=order)
    layer.quantize(Scheme("gptq", bits=4, group=32, reordered=True))
    layer.to_empty(device="cpu")
    fill_linear(layer, "model.ab", Stored([save(tmp_path, {}, tensors) / "model.safetensors"], str))
    assert torch.equal(layer(torch.eye(64)).T, torch.cat([twin for _, twin in stored.values()])[order])
