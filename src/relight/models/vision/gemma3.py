"""Gemma 3's tower: SigLIP, and an average over squares of patches. Pan and scan adds crops of a wide picture."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec
import torch
from torch import Tensor, nn

from relight.core.model import ModelSpec
from relight.models.layers.norm import Norm
from relight.models.vision.base import Count, Pixels, Positive, Tile, Tower, Width
from relight.models.vision.layers import group_squares
from relight.models.vision.siglip import Siglip, SiglipConfig
from relight.ops import Ops

# The words with which the model was trained to see a picture and its crops.
BEFORE_ORIGINAL, BEFORE_CROPS = "Here is the original image ", " and here are some crops to help you see better"


class Gemma3VisionConfig(SiglipConfig):
    PROCESSOR = "gemma3.Gemma3ImageProcessorPil"
    OPTIONS: ClassVar = {
        "do_pan_and_scan": bool,
        "pan_and_scan_min_crop_size": Width,
        "pan_and_scan_max_num_crops": Annotated[int, msgspec.Meta(ge=1, le=64)],
        "pan_and_scan_min_ratio_to_activate": Positive,
    }

    def __init__(self, config: dict[str, Any], processor: dict[str, Any]) -> None:
        super().__init__(config, processor)
        size = dict.fromkeys(("height", "width"), self.settings.image_size)
        self.require_in_processor("size", {"height": 224, "width": 224}, size)
        self.image_token = self.token("image_token_index", "image_token_id", default=262144)
        self._opener = self.token("boi_token_index", "boi_token_id", default=255999)
        self._closer = self.token("eoi_token_index", "eoi_token_id", default=256000)

    @staticmethod
    def respell(processor: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        """Add the defaults of pan and scan, which transformers has outside the image processor."""
        defaults = {"min_crop_size": 256, "max_num_crops": 4, "min_ratio_to_activate": 1.2}
        given = {key: value for key, value in processor.items() if value is not None}
        return {f"pan_and_scan_{key}": value for key, value in defaults.items()} | given | options

    def read_token_side(self) -> int:
        return math.isqrt(msgspec.convert(self.config.get("mm_tokens_per_image", 256), Count))

    @property
    def placeholder(self) -> int:
        return self._opener

    def split(self, outputs: Mapping[str, Any]) -> list[Tile]:
        return self.tiles(outputs["pixel_values"])

    def text(self, tiles: list[Tile], outputs: Mapping[str, Any]) -> list[str | int]:
        image: list[str | int] = [
            "\n\n",
            self._opener,
            *[self.image_token] * self.max_image_tokens,
            self._closer,
            "\n\n",
        ]
        crops: list[str | int] = [" ", *image] * (len(tiles) - 1)
        return [BEFORE_ORIGINAL, *image, BEFORE_CROPS, *crops] if crops else image


class Projector(nn.Module):
    def __init__(self, width: int, eps: float, out_features: int, ops: Ops) -> None:
        super().__init__()
        self.mm_input_projection_weight = nn.Parameter(torch.empty(width, out_features))
        self.mm_soft_emb_norm = Norm(width, eps, ops, "rms_offset")

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.mm_soft_emb_norm(x, None)[0] @ self.mm_input_projection_weight
        return out


class Gemma3Tower(Tower):
    CONFIG = Gemma3VisionConfig
    # SigLIP's pooling head, which a checkpoint may have kept, is not used.
    STORED = re.compile(r"(model\.)?(?=multi_modal_projector\.|vision_tower\.(?!(vision_model\.)?head\.))")

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        assert spec.vision
        config = Gemma3VisionConfig(spec.vision.config, spec.vision.processor)
        settings, self.side = config.settings, config.token_side
        self.vision_tower = Siglip(settings, ops)
        self.multi_modal_projector = Projector(settings.hidden_size, settings.layer_norm_eps, spec.hidden_size, ops)

    @classmethod
    def rename(cls, stored: str) -> str | None:
        return super().rename(stored.replace("vision_tower.vision_model.", "vision_tower."))

    def count_values(self, num_tokens: int) -> int:
        return 3 * self.vision_tower.settings.image_size**2

    def forward(self, pixels: Pixels) -> Tensor:
        grid = self.vision_tower(pixels)
        out: Tensor = self.multi_modal_projector(group_squares(grid, len(grid) // self.side).mean(1))
        return out
