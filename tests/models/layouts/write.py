"""Has each format's own library write a tiny checkpoint, and say what its matrices multiply to.

    python tests/models/layouts/write.py auto-gptq|gptqmodel|autoawq|compressed-tensors|transformers|nvidia-modelopt

The library is no dependency of Relight's: install it apart, and put it on PYTHONPATH. Each checkpoint gets a
`products.safetensors`, with each dequantized matrix times `probe`, and the library's version in its metadata.
"""

import copy
import json
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file

LIBRARY = sys.argv[1]
WIDTH, MLP = 64, 32


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": MLP, "num_attention_heads": 1, "head_dim": 32}
    config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    config.architectures = ["LlamaForCausalLM"]
    model = transformers.LlamaForCausalLM(config)
    for layer in layers(model).values():  # so that no two groups have the same scale
        layer.weight.data *= torch.rand(layer.out_features, 1) + 2 * torch.rand(layer.in_features) + 0.2
    return model


def layers(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def save(name, model, matrices, settings=None):
    folder = Path(__file__).parent / name
    if settings:
        model.config.quantization_config = settings
    model.config.save_pretrained(folder)
    tensors = {name: each.contiguous() for name, each in model.state_dict().items() if name != "lm_head.weight"}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    probe = torch.randn(WIDTH, 2, generator=torch.Generator().manual_seed(1))
    products = {name: matrix.float() @ probe[: matrix.shape[1]] for name, matrix in matrices.items()}
    save_file(products | {"probe": probe}, folder / "products.safetensors", {LIBRARY: version(LIBRARY)})
    return folder


def auto_gptq():
    """It needs transformers 4. Its own calibration, on random inputs of uneven sizes, gives the act-order."""
    from auto_gptq import BaseQuantizeConfig
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    for name, bits, group, options in [
        ("auto-gptq-4-act-order", 4, 16, {"desc_act": True, "sym": False}),
        ("auto-gptq-4-static-groups", 4, 32, {"desc_act": True, "static_groups": True}),
        ("auto-gptq-8-channel", 8, -1, {"desc_act": False}),
    ]:
        config, model, matrices = BaseQuantizeConfig(bits, group, **options), llama(), {}
        for path, layer in layers(model).items():
            torch.manual_seed(len(path) if path.endswith(("o_proj", "down_proj")) else 0)
            inputs, solver = torch.randn(1, 256, layer.in_features) * torch.rand(layer.in_features), GPTQ(layer)
            solver.quantizer.configure(bits, perchannel=True, sym=config.sym, mse=False)
            solver.add_batch(inputs, None)
            with mock.patch("torch.cuda.synchronize"):
                found = solver.fasterquant(
                    group_size=group, actorder=config.desc_act, static_groups=config.static_groups
                )
            packed = QuantLinear(bits, group, layer.in_features, layer.out_features, bias=True)  # as it always saves
            packed.pack(layer.half(), *found)
            model.set_submodule(path, packed)
            matrices[path] = copy.deepcopy(packed).float()(torch.eye(layer.in_features)).T
        config.save_pretrained(save(name, model, matrices))


def gptqmodel():
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for format, bits in ("gptq", 4), ("gptq_v2", 4):
        config = QuantizeConfig(
            bits=bits, group_size=16, sym=False, desc_act=True, format=format, offload_to_disk=False
        )
        model, matrices = llama(), {}
        for path, layer in layers(model).items():
            lines, depth = layer.weight.shape
            zeros = torch.randint(2**bits, (lines, depth // 16))
            zeros[::3] = 0  # the first format stores these as -1
            scales, groups = (torch.rand(zeros.shape) + 1) * 0.1 / 2**bits, torch.randperm(depth).int() // 16
            packed = TorchLinear(bits, 16, False, True, depth, lines)
            packed.pack_original(layer, scales, zeros, groups)
            reader = copy.deepcopy(packed)
            reader.scales = reader.scales.float()
            with mock.patch.object(reader, "optimize"):  # it would compile
                reader.post_init()
            matrices[path] = reader.dequantize_weight().T
            if format == "gptq":
                convert_gptq_v2_to_v1_format_module(packed, config)
            model.set_submodule(path, packed)
        settings = config.to_dict() | {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}  # its `save` adds this mark
        save(f"gptqmodel-{format}-{bits}", model, matrices, json.loads(json.dumps(settings)))


def autoawq():
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, matrices = llama(), {}
    quantizer = SimpleNamespace(group_size=32, w_bit=4, zero_point=True)
    for path, layer in layers(model).items():
        layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(quantizer, layer.weight.data)
        packed = WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        model.set_submodule(path, packed)
        matrices[path] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).T
    save("autoawq", model, matrices, AwqConfig(q_group_size=32).to_transformers_dict())


def compressed_tensors():
    """Version 0.12 still has act-order in groups, which later ones no longer write."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    fp8, groups = {"type": "float", "num_bits": 8}, {"num_bits": 4, "strategy": "group", "group_size": 16}
    variants = {
        "w4a16": {"weights": groups},
        "w8a16-asymmetric": {"weights": {"num_bits": 8, "strategy": "channel", "symmetric": False}},
        "w8a8": {
            "weights": {"num_bits": 8, "strategy": "channel"},
            "input_activations": {"num_bits": 8, "strategy": "token", "dynamic": True},
        },
        "w8a8-static": {"weights": groups | {"num_bits": 8}, "input_activations": {"num_bits": 8, "symmetric": False}},
        "fp8-static": {"weights": fp8, "input_activations": fp8},
        "fp8-channel": {"weights": fp8 | {"strategy": "channel"}},
        "fp8-block": {
            "weights": fp8 | {"strategy": "block", "block_structure": [16, 32]},
            "input_activations": fp8 | {"strategy": "group", "group_size": 32, "dynamic": True},
        },
    }
    if old := version(LIBRARY).startswith("0.12."):
        variants = {"w4a16-actorder": {"weights": groups | {"symmetric": False, "actorder": "group"}}}
    for name, scheme in variants.items():
        model, matrices, cache = llama(), {}, fp8 if name == "fp8-static" else None
        schemes = {"group_0": {"targets": ["Linear"]} | scheme}
        config = QuantizationConfig(config_groups=schemes, ignore=["lm_head"], kv_cache_scheme=cache)
        apply_quantization_config(model, config)
        for path, layer in layers(model).items():
            how, weight, ordered = layer.quantization_scheme.weights, layer.weight.data, {}
            if hasattr(layer, "weight_g_idx"):
                layer.weight_g_idx.data = ordered["g_idx"] = torch.randperm(layer.in_features).int() // 16
                weight = weight[:, layer.weight_g_idx.argsort()]
            rows, columns = (*layer.weight_scale.shape, 1)[:2]
            blocks = weight.view(rows, len(weight) // rows, columns, -1)
            found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), how)
            layer.weight_scale.data, layer.weight_zero_point.data = (x.view(layer.weight_scale.shape) for x in found)
            matrices[path] = fake_quantize(layer.weight, layer.weight_scale, layer.weight_zero_point, how, **ordered)
        for path, parameter in model.named_parameters():
            if path.endswith(("input_scale", "k_scale", "v_scale")):
                parameter.data.fill_(0.25 if path.endswith("k_scale") else 0.5)
        compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized" if old else None)
        compressor.compress_model(model)
        compressor.update_config(save(f"compressed-tensors-{name}", model, matrices))


def fine_grained_fp8():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    for name, block in ("block", (16, 32)), ("tensor", None):
        config, model, matrices = transformers.FineGrainedFP8Config(weight_block_size=block), llama(), {}
        quantizer = SimpleNamespace(quantization_config=config)
        for path, layer in layers(model).items():
            tensors = Fp8Quantize(quantizer).convert({"layer.weight": layer.weight.data})
            tensors = {name.removeprefix("layer."): tensor for name, tensor in tensors.items()}
            matrices[path] = Fp8Dequantize(quantizer).convert(tensors)["weight"]
            for kind, tensor in tensors.items():
                setattr(layer, kind, torch.nn.Parameter(tensor, requires_grad=False))
        save(f"transformers-fp8-{name}", model, matrices, config)


WRITERS = {
    "auto-gptq": auto_gptq,
    "gptqmodel": gptqmodel,
    "autoawq": autoawq,
    "compressed-tensors": compressed_tensors,
    "transformers": fine_grained_fp8,
}
with torch.no_grad():
    WRITERS[LIBRARY]()
