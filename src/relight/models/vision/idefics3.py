"""The tower of SmolVLM and Idefics3: SigLIP for each tile of a picture, with each square of patches made one token."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec
import torch
from torch import Tensor

from relight.core.model import ModelSpec
from relight.models.vision import siglip
from relight.models.vision.base import Count, Pixels, Tile, Tower, Width
from relight.models.vision.layers import Dense, group_squares
from relight.ops import Ops

BORDER, WHOLE = "<fake_token_around_image>", "<global-img>"


class Size(msgspec.Struct, forbid_unknown_fields=True):
    longest_edge: Annotated[int, msgspec.Meta(ge=1, le=4096)]


class Settings(siglip.Settings):
    hidden_size: Width = 1152
    num_attention_heads: Count = 16
    patch_size: Count = 32


class Idefics3VisionConfig(siglip.SiglipConfig):
    PROCESSOR = "idefics3.Idefics3ImageProcessorPil"
    CALL: ClassVar = {"return_row_col_info": True, "do_pad": False}  # one picture's tiles all have one size
    OPTIONS: ClassVar = {"size": Size, "do_image_splitting": bool}
    SETTINGS = Settings

    def __init__(self, config: dict[str, Any], processor: dict[str, Any]) -> None:
        super().__init__(config, processor)
        self.require_in_processor("max_image_size", {"longest_edge": 364}, {"longest_edge": self.settings.image_size})
        self.image_token = self.token("image_token_id", default=128257)

    def read_token_side(self) -> int:
        return self.settings.side // msgspec.convert(self.config.get("scale_factor", 2), Count)

    def split(self, outputs: Mapping[str, Any]) -> list[Tile]:
        return self.tiles(outputs["pixel_values"][0])

    def text(self, tiles: list[Tile], outputs: Mapping[str, Any]) -> list[str | int]:
        [[num_rows]], [[num_columns]] = outputs["rows"], outputs["cols"]
        image, pieces = [self.image_token] * self.max_image_tokens, list[str | int]()
        for row in range(1, num_rows + 1):
            for column in range(1, num_columns + 1):
                pieces += [BORDER, f"<row_{row}_col_{column}>", *image]
            pieces.append("\n\n" if row == num_rows else "\n")
        return [*pieces, BORDER, WHOLE, *image, BORDER]


class SmolVLMVisionConfig(Idefics3VisionConfig):
    PROCESSOR = "smolvlm.SmolVLMImageProcessorPil"


class Idefics3Tower(Tower):
    CONFIG: ClassVar[type[Idefics3VisionConfig]] = Idefics3VisionConfig
    STORED = re.compile(r"(model\.)?((?=vision_model\.)|connector\.(modality_projection\.)?)")

    positions: Tensor

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        assert spec.vision
        config = self.CONFIG(spec.vision.config, spec.vision.processor)
        settings, self.side = config.settings, config.token_side
        self.vision_model = siglip.Siglip(settings, ops)
        self.proj = Dense(settings.hidden_size * (settings.side // self.side) ** 2, spec.hidden_size, bias=False)
        self.register_buffer("positions", _positions(settings.side))

    def count_values(self, num_tokens: int) -> int:
        return 3 * self.vision_model.settings.image_size**2

    def forward(self, pixels: Pixels) -> Tensor:
        grid = self.vision_model(pixels, self.positions)
        out: Tensor = self.proj(group_squares(grid, len(grid) // self.side).flatten(1))
        return out


class SmolVLMTower(Idefics3Tower):
    CONFIG = SmolVLMVisionConfig


def _positions(side: int) -> Tensor:
    """Return each patch's row in the table of embeddings.

    The model finds it from the patch's share of the way along each side. Unless `side` is a power of two, float32
    rounds some of those into the cell before.
    """
    with torch.device("cpu"):
        shares = torch.arange(side, dtype=torch.float32) * (1 / torch.tensor(side))
        cells = torch.bucketize(shares, torch.arange(1 / side, 1.0, 1 / side), right=True)
    return (cells[:, None] * side + cells).flatten()
