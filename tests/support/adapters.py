"""Adapters that PEFT saves, and PEFT's own forward pass as their judge."""

import json
import shutil
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from relight import LoRARequest
from relight.front.adapters.registry import Adapters
from tests.support.engines import describe
from tests.support.oracle import Oracle

ATTENTION, MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
# Eight that differ in every way that is supported. A name that a model lacks is passed over.
KINDS = [
    {},
    {"r": 1, "target_modules": ["q_proj", "v_proj", "in_proj_qkv"]},
    {"r": 16, "lora_alpha": 4, "use_rslora": True},
    {"r": 17, "target_modules": MLP},
    {"r": 32, "lora_alpha": 64, "target_modules": ["k_proj", "up_proj", "in_proj_z", "in_proj_a"]},
    {"rank_pattern": {"v_proj": 20, r"1\.mlp\.gate_proj": 3},
     "alpha_pattern": {r"layers\.0\..*_proj": 3.5, "o_proj": 20}},
    {"r": 4, "layers_to_transform": [1], "target_modules": [*ATTENTION, *MLP, "out_proj", "in_proj_b"]},
    {"r": 5, "use_rslora": True, "rank_pattern": {"down_proj": 24}, "alpha_pattern": {"up_proj": 2}},
]  # fmt: skip


def projections(model):
    """Name the linear layers of the language model, but for its head and any experts."""
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"
        if not any(part in name for part in ("lm_head", "vis", "audio", "projector", "experts"))
    ]


def save_adapter(base, folder, seed=0, strength=0.3, **settings):
    """Each update is `strength` times as large as its input, so that a missing or misplaced one shows plainly."""
    import peft

    model = Oracle(base).model
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):  # about transposed weights, patterns and the hub
        config = peft.LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": projections(model)} | settings)
        adapted = peft.get_peft_model(model, config)
        for layer in adapted.modules():
            if isinstance(layer, peft.tuners.lora.Linear):
                a, b = layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data
                a.normal_(std=a.shape[1] ** -0.5)
                b.normal_(std=strength / layer.scaling["default"] / len(a) ** 0.5)
        adapted.save_pretrained(folder)
    return folder


def save_kinds(base, root, **settings):
    return [save_adapter(base, root / str(seed), seed, **kind | settings) for seed, kind in enumerate(KINDS)]


def edited_adapter(source, target, *, tensors=None, **config):
    """A copy with other config values, and with `tensors(dict)` applied to its weights."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    file = target / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    if tensors:
        stored = load_file(source / "adapter_model.safetensors")
        tensors(stored)
        save_file(stored, target / "adapter_model.safetensors")
    return target


def request_for(folder, number=1):
    return folder and LoRARequest(Path(folder).name, number, folder)


class PeftOracle(Oracle):
    def __init__(self, base, adapter):
        import peft

        super().__init__(base)
        if adapter:
            with warnings.catch_warnings(action="ignore"):
                self.model = peft.PeftModel.from_pretrained(self.model, adapter).eval()


class Reader:
    """Reads adapters as the front of `base` does, for the records of a `LocalEngine`."""

    def __init__(self, base, **options):
        self.adapters = Adapters(*describe(base, {"enable_lora": True} | options), tokenizer=None)

    def __call__(self, folder):
        return folder and self.adapters.resolve(request_for(folder)).adapter
