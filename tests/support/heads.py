"""Tiny random targets with draft heads, in the published layouts."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from tests.support.families import VARIANTS, save_variant

HEADS = {"mtp": "qwen3.5", "assistant": "gemma4-26b-a4b", "dflash": "qwen3", "dflash2": "qwen3.5"}  # with a target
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
    return add_mtp(save_variant(folder, variant, **changes), variant, stacked=stacked)


def add_mtp(folder, variant, *, stacked=False):
    add_tensors(folder, mtp_tensors(folder, stacked=stacked))
    if variant != "qwen3-next":  # whose published config says nothing of its head
        edit_text_config(folder, mtp_num_hidden_layers=1, mtp_use_dedicated_embeddings=False)
    return folder


@torch.no_grad()
def save_assistant(folder, variant="gemma4-26b-a4b", *, ordered=False):
    """Save an assistant for a `variant` of Gemma 4. It has fewer heads and a narrower stream."""
    model_type, settings = VARIANTS[variant]
    target = settings.get("text_config", settings)
    kind = "gemma4_unified" if model_type == "gemma4_unified" else "gemma4"
    text = copy.deepcopy(target) | {
        "model_type": f"{kind}_text",
        "hidden_size": 48,
        "num_attention_heads": max(2, target["num_key_value_heads"]),
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "final_logit_softcapping": None,
        **dict.fromkeys(("hidden_size_per_layer_input", "vocab_size_per_layer_input"), 0),
        **dict.fromkeys(("enable_moe_block", "use_double_wide_mlp"), False),
    }
    clusters = {"use_ordered_embeddings": ordered, "num_centroids": 16, "centroid_intermediate_top_k": 5}
    config = AutoConfig.for_model(
        f"{kind}_assistant", text_config=text, backbone_hidden_size=target["hidden_size"], **clusters
    )
    model = AutoModelForCausalLM.from_config(config)
    torch.manual_seed(1)
    randomize(dict(model.named_parameters()))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.4, 0.9)
        elif name.endswith("token_ordering"):
            buffer.copy_(torch.randperm(len(buffer)))
    model.save_pretrained(folder)
    return folder


def save_dflash(folder, target, *, version=1, **changes):
    """Save a DFlash head for the model in the folder `target`, as z-lab lays it out.

    Version 1 has a causal layer with a window, and one without that sees both ways. Version 2 has two with a window,
    which both see both ways.
    """
    text = AutoConfig.from_pretrained(target).get_text_config()
    size, vocab_size = text.hidden_size, text.vocab_size
    own = {"mask_token_id": vocab_size - 1, "target_layer_ids": sorted({0, text.num_hidden_layers - 2})}
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "block_size": 6,
        "dflash_config": own,
        "head_dim": 16,
        "hidden_size": size,
        "intermediate_size": 96,
        "layer_types": ["sliding_attention", "full_attention"],
        "max_position_embeddings": 1024,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
        "num_key_value_heads": 2,
        "num_target_layers": text.num_hidden_layers,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "sliding_window": 21,
        "use_sliding_window": True,
        "vocab_size": vocab_size,
    }
    shapes = {"fc.weight": (size, size * len(own["target_layer_ids"])), "hidden_norm.weight": (size,)}
    if version == 2:
        config |= {"architectures": ["DFlash2DraftModel"], "is_causal": False, "layer_types": ["sliding_attention"] * 2}
        own |= {"block_size": config.pop("block_size"), "conv_group_size": 16, "conv_kernel_size": 2}
        own |= {"selector_rank": 8, "selector_top_k": 16}
        for conv in (f"layers.{number}.{part}_conv" for number in range(2) for part in ("attention", "mlp")):
            shapes |= {f"{conv}.base_kernel": (2, 2, size), f"{conv}.kernel_projection.weight": (size // 4, size)}
        shapes |= {f"candidate_selector.{side}cessor_codebook": (vocab_size, 8) for side in ("prede", "suc")}
        shapes["candidate_selector.hidden_projection.weight"] = 8, size
    config |= changes
    tensors = AutoModel.from_config(AutoConfig.for_model(**copy.deepcopy(config))).state_dict()
    del tensors["embed_tokens.weight"]
    torch.manual_seed(1)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = randomize(tensors | {name: torch.empty(shape) for name, shape in shapes.items()})
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_pair(folder, head, variant=None, **settings):
    """Save a target with a `head` of `HEADS`. Return the target's folder, and the `speculative_model` that drafts."""
    variant = variant or HEADS[head]
    if head == "mtp":
        return save_with_mtp(folder, variant, **settings), "mtp"
    target = save_variant(folder / "target", variant)
    if head == "assistant":
        return target, str(save_assistant(folder / "head", variant, **settings))
    return target, str(save_dflash(folder / "head", target, version=2 if head == "dflash2" else 1, **settings))
