"""Tiny random targets with draft heads, in the published layouts."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel

from tests.support.families import save_variant

MTP_NORMS = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"


def randomize(tensors, norms_at=1.0):
    """Each matrix keeps the size of its input, and no norm is left as it starts, which would hide mistakes."""
    for name, tensor in tensors.items():
        if tensor.dim() > 1:
            tensor.normal_(std=1.2 / tensor.shape[-1] ** 0.5)
        else:
            tensor.normal_(norms_at * ("norm" in name), 0.2)
    return tensors


def edit_text_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))


def add_tensors(folder, tensors):
    file = folder / "model.safetensors"
    save_file(load_file(file) | tensors, file, {"format": "pt"})


def mtp_tensors(folder, *, stacked=False):
    """Random tensors for the MTP head of the model in `folder`. Its experts are `stacked`, or one by one."""
    config = AutoConfig.from_pretrained(folder).get_text_config()
    last = max(number for number, kind in enumerate(config.layer_types) if kind == "full_attention")
    layer, size = AutoModel.from_config(config).layers[last], config.hidden_size
    tensors = {f"mtp.layers.0.{name}": tensor for name, tensor in layer.state_dict().items()}
    tensors |= {f"mtp.{name}.weight": torch.empty(size) for name in MTP_NORMS}
    tensors["mtp.fc.weight"] = torch.empty(size, 2 * size)
    torch.manual_seed(1)
    randomize(tensors, norms_at=0.0)
    experts = "mtp.layers.0.mlp.experts"
    if f"{experts}.down_proj" in tensors and not stacked:
        gates, ups = tensors.pop(f"{experts}.gate_up_proj").chunk(2, 1)
        for name, stack in {"gate": gates, "up": ups, "down": tensors.pop(f"{experts}.down_proj")}.items():
            tensors |= {f"{experts}.{number}.{name}_proj.weight": each.clone() for number, each in enumerate(stack)}
    return tensors


def save_with_mtp(folder, variant="qwen3.5", *, stacked=False, **changes):
    """Save a hybrid `variant` with its MTP head. `speculative_model="mtp"` drafts with that."""
    save_variant(folder, variant, **changes)
    add_tensors(folder, mtp_tensors(folder, stacked=stacked))
    if variant != "qwen3-next":  # whose published config says nothing of its head
        edit_text_config(folder, mtp_num_hidden_layers=1, mtp_use_dedicated_embeddings=False)
    return folder
