"""The towers of the shapes that have one, with their image processors' settings, as they are published."""

import json
from pathlib import Path
from typing import Any

from relight.bench.workloads import SHAPES

ENCODER = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
HALVES = dict.fromkeys(("image_mean", "image_std"), (0.5, 0.5, 0.5))
# The architecture, the tower, the image processor, and what the text model has only beside a tower.
TOWERS = {
    "qwen3.8-27b": (
        "Qwen3_5ForConditionalGeneration",
        ENCODER | {"depth": 27, "num_heads": 16},
        HALVES | {"patch_size": 16, "size": {"shortest_edge": 2**16, "longest_edge": 2**24}},
        {},
    ),
    "gemma4-31b": (
        "Gemma4ForConditionalGeneration",
        ENCODER
        | dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 16)
        | {"num_hidden_layers": 27, "head_dim": 72, "standardize": True},
        {"max_soft_tokens": 280},
        {"use_bidirectional_attention": "vision"},
    ),
}


def save_with_tower(folder: Path, shape: str, text: dict[str, Any] | None = None) -> Path:
    """Write the configs of a shape that sees, for dummy weights. `text` changes the text model's settings."""
    architecture, tower, processor, beside = TOWERS[shape]
    config = {
        "architectures": [architecture],
        "text_config": SHAPES[shape] | beside | (text or {}),
        "vision_config": tower,
        "image_token_id": 3,
        "boi_token_id": 4,
        "eoi_token_id": 5,  # which any vocabulary has
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder
