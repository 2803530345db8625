"""Has ModelOpt or compressed-tensors quantize and export tiny models, and transformers score their dequantized twins.

    python tests/models/exports/write.py nvidia-modelopt|compressed-tensors

The library is no dependency of Relight's: install it apart, and put it on PYTHONPATH. It also dequantizes the twin,
except for gpt-oss, which transformers dequantizes as it loads. Each checkpoint gets a `twin.safetensors`, with the
`tokens` of a text, the `logprobs` of the whole vocabulary after each, and the library's version in its metadata.
"""

import copy
import json
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, Mxfp4Config

LIBRARY, HERE = sys.argv[1], Path(__file__).parent
TOKENS = torch.randint(16, (12,), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 16, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "hidden_size": 32}
DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
MODELS = {
    "llama": {},
    "qwen3_moe": EXPERTS,
    "qwen3_5_moe_text": EXPERTS | DELTA_NET | HYBRID | {"shared_expert_intermediate_size": 32},
    "gpt_oss": {
        "num_local_experts": 3,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 2,
        "hidden_size": 32,
        "intermediate_size": 64,
    },
}


def random_model(model_type):
    """Every part weighs on the logits, and neighbouring groups of a matrix have unlike scales."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | MODELS[model_type]))
    model.config.architectures = [type(model).__name__]
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter += 0.2 * torch.randn_like(parameter)
        else:
            parameter.normal_(std=parameter.shape[-1] ** -0.5).mul_(torch.randn_like(parameter).abs())
    return model.bfloat16().eval()


def save_scores(folder, twin):
    logprobs = twin(TOKENS[None]).logits[0].log_softmax(-1)
    save_file({"tokens": TOKENS, "logprobs": logprobs}, folder / "twin.safetensors", {LIBRARY: version(LIBRARY)})
    (folder / "generation_config.json").unlink(missing_ok=True)


def score_twin(folder, dense, matrices):
    """Score the model `dense` with the dequantized `matrices`, by their tensors' names, in the place of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        dense.save_pretrained(scratch)
        tensors = load_file(f"{scratch}/model.safetensors")
        names = {name.replace("language_model.", ""): name for name in tensors}  # writers differ in that for Qwen3.5
        for written, matrix in matrices.items():
            name = names[written.replace("language_model.", "")]
            original = tensors[name].float()
            assert 0 < (matrix - original).norm() < 0.2 * original.norm()
            tensors[name] = matrix.contiguous()
        save_file(tensors, f"{scratch}/model.safetensors", {"format": "pt"})
        save_scores(folder, AutoModelForCausalLM.from_pretrained(scratch, dtype=torch.float32))


def modelopt():
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor

    def dequantize(weight, scale, global_scale):
        if weight.dtype != torch.uint8:
            return FP8QTensor(weight.shape, torch.float32, weight).dequantize(scale=scale.view(-1, 1))
        kind, group = (MXFP4QTensor, 32) if global_scale is None else (NVFP4QTensor, 16)
        packed = kind((*weight.shape[:-1], 2 * weight.shape[-1]), torch.float32, weight)
        return packed.dequantize(scale=scale, double_scale=global_scale, block_sizes={-1: group})

    def matrices(tensors):
        for name, scale in tensors.items():
            global_scale = tensors.get(f"{name}_2")
            if name.endswith(".weight_scale"):
                weight = name.removesuffix("_scale")
                yield weight, dequantize(tensors[weight], scale, global_scale)
            elif name.endswith("_weight_scale"):  # a stack of experts, with the output features last
                stack = name.removesuffix("_weight_scale")
                yield stack, dequantize(tensors[stack].mT, scale.mT if scale.dim() else scale, global_scale).mT

    def adding(config, rules):
        return config | {"quant_cfg": config["quant_cfg"] + rules}

    # As NVIDIA's Qwen3.6: FP8 in attention and DeltaNet, and NVFP4 with 16-bit inputs in the MLPs and the head.
    nvfp4 = next(rule["cfg"] for rule in mtq.NVFP4_DEFAULT_CFG["quant_cfg"] if "cfg" in rule)
    mixed = []
    for modules in "*mlp.experts.*", "*mlp.shared_expert.*", "lm_head.":
        mixed.append({"quantizer_name": f"{modules}weight_quantizer*", "cfg": nvfp4, "enable": True})
        mixed.append({"quantizer_name": f"{modules}input_quantizer*", "enable": False})
    for name, model_type, config in [
        ("nvfp4", "llama", adding(mtq.NVFP4_DEFAULT_CFG, mtq.FP8_KV_CFG["quant_cfg"])),
        ("nvfp4-experts", "qwen3_moe", mtq.NVFP4_EXPERTS_ONLY_CFG),
        ("nvfp4-gpt-oss", "gpt_oss", mtq.NVFP4_EXPERTS_ONLY_CFG),
        ("fp8-gpt-oss", "gpt_oss", mtq.FP8_DEFAULT_CFG),
        ("mxfp4", "llama", mtq.MXFP4_MLP_WEIGHT_ONLY_CFG),
        ("mxfp4-experts", "qwen3_moe", mtq.W4A8_MXFP4_FP8_CFG),
        ("mixed", "qwen3_5_moe_text", adding(mtq.FP8_DEFAULT_CFG, mixed)),
        ("fp8", "llama", adding(mtq.FP8_DEFAULT_CFG, mtq.FP8_KV_CFG["quant_cfg"])),
        ("fp8-channel", "llama", mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG),
    ]:
        folder, model = HERE / f"modelopt-{name}", random_model(model_type)
        dense = copy.deepcopy(model)
        mtq.quantize(model, copy.deepcopy(config), lambda model: model(TOKENS[None]))
        shutil.rmtree(folder, ignore_errors=True)
        export_hf_checkpoint(model, export_dir=folder)
        score_twin(folder, dense, dict(matrices(load_file(folder / "model.safetensors"))))
    gpt_oss(MXFP4QTensor)


def gpt_oss(mxfp4):
    """transformers packs MXFP4 only with kernels from the hub, so ModelOpt packs it and transformers reads it."""
    folder, model = HERE / "gpt-oss", random_model("gpt_oss")
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        stack = tensors.pop(name).mT.contiguous()
        packed, scales = mxfp4.quantize(stack, 32)
        tensors[f"{name}_blocks"] = packed._quantized_data.unflatten(2, (-1, 16))
        tensors[f"{name}_scales"] = scales.view(*stack.shape[:2], -1)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    dense = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": Mxfp4Config(dense).to_dict()}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    twin = AutoModelForCausalLM.from_pretrained(folder, quantization_config=Mxfp4Config(dequantize=True)).float()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert (ours - theirs).norm() <= 0.2 * ours.norm()
    save_scores(folder, twin)


def compressed_tensors():
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    for name, model_type, presets in [
        ("nvfp4", "llama", {"NVFP4": "Linear"}),
        ("mxfp4", "llama", {"MXFP4A16": "Linear"}),
        (
            "mixed",
            "qwen3_moe",
            {"FP8_DYNAMIC": "re:.*attn.*_proj", "NVFP4A16": "re:.*(gate|up)_proj", "MXFP4": "re:.*down_proj"},
        ),
    ]:
        folder, dense, matrices = HERE / f"compressed-tensors-{name}", random_model(model_type), {}
        dense.save_pretrained(folder)
        model = as_stored(load_file(folder / "model.safetensors"))
        groups = {preset: preset_name_to_scheme(preset, [target]) for preset, target in presets.items()}
        apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
        for path, layer in model.named_modules():
            if not hasattr(layer, "quantization_scheme"):
                continue
            how, weight, global_scale = layer.quantization_scheme.weights, layer.weight.data, None
            if hasattr(layer, "weight_global_scale"):
                global_scale = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
            if hasattr(layer, "input_global_scale"):
                layer.input_global_scale.data.fill_(300.0)
            blocks = weight.view(*layer.weight_scale.shape, -1)
            scale, zero = calculate_qparams(blocks.amin(2), blocks.amax(2), how, global_scale)
            layer.weight_scale.data = scale
            matrices[f"{path}.weight"] = fake_quantize(weight, scale, zero, how, global_scale=global_scale)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        tensors = {name: each.contiguous() for name, each in model.state_dict().items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        compressor.update_config(folder)
        score_twin(folder, dense, matrices)


def as_stored(tensors):
    """Return modules that hold a checkpoint's tensors. Each expert gets its own linear layers, as in llm-compressor."""
    model = torch.nn.Module()
    for name, tensor in tensors.items():
        *parents, leaf, _ = name.split(".")
        module = model
        for part in parents:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        layer = (
            torch.nn.Linear(*tensor.shape[::-1], bias=False)
            if leaf.endswith(("_proj", "lm_head"))
            else torch.nn.Module()
        )
        layer.weight = torch.nn.Parameter(tensor.float())
        module.add_module(leaf, layer)
    return model


with torch.no_grad():
    {"nvidia-modelopt": modelopt, "compressed-tensors": compressed_tensors}[LIBRARY]()
