"""The tower of Qwen3-VL and of the Qwen3.5 family: any size of image, with each square of patches merged into a token.

Qwen3-VL's also gives the features of some inner blocks, which the language model's first layers add (DeepStack).
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relight.core.model import ModelSpec
from relight.models.layers.mlp import ACTIVATIONS
from relight.models.layers.norm import Norm
from relight.models.vision.base import Count, Pixels, Positive, Tile, Tower, VisionConfig, Width
from relight.models.vision.layers import (
    Dense,
    Table,
    attend,
    axial_angles,
    grid_positions,
    group_squares,
    in_parts,
    look_up,
)
from relight.ops import Ops, reference
from relight.ops.layout import KVCache
from relight.ops.settings import Angles

EPS = 1e-6
MAX_ASPECT_RATIO = 200  # the processor refuses a thinner picture
Area = Annotated[int, msgspec.Meta(ge=1, le=2**28)]  # in pixels
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Size(msgspec.Struct, forbid_unknown_fields=True):
    """The bounds on a resized picture's area, under the processor's names for them."""

    shortest_edge: Area
    longest_edge: Area


class RopeSettings(msgspec.Struct):
    rope_theta: Positive = 10000.0


class Settings(msgspec.Struct):
    depth: Count = 27
    hidden_size: Width = 1152
    hidden_act: str = "gelu_pytorch_tanh"
    intermediate_size: Width = 4304
    num_heads: Count = 16
    in_channels: Literal[3] = 3
    patch_size: Count = 16
    spatial_merge_size: Count = 2
    temporal_patch_size: Count = 2
    num_position_embeddings: Width = 2304
    deepstack_visual_indexes: tuple[int, ...] = 8, 16, 24
    rope_parameters: RopeSettings | None = None


class QwenVisionConfig(VisionConfig):
    PROCESSOR = "qwen2_vl.Qwen2VLImageProcessorPil"
    CALL: ClassVar = {"temporal_patch_size": 1}  # the tower repeats the one frame itself
    OPTIONS: ClassVar = {"min_pixels": Area, "max_pixels": Area, "size": Size}
    SETTINGS: ClassVar[type[Settings]] = Settings
    HAS_DEEPSTACK: ClassVar[bool] = True

    def __init__(self, config: dict[str, Any], processor: dict[str, Any]) -> None:
        super().__init__(config, processor)
        self.settings = settings = self.read(self.SETTINGS)
        self.check_blocks(settings.hidden_act, settings.hidden_size, settings.num_heads)
        self.require_in_processor("patch_size", 14, settings.patch_size)
        self.require_in_processor("merge_size", 2, settings.spatial_merge_size)
        if not self.HAS_DEEPSTACK:
            settings.deepstack_visual_indexes = ()
        deep = list(settings.deepstack_visual_indexes)
        if deep != sorted(set(deep) & set(range(settings.depth))):
            raise ValueError(f"deepstack_visual_indexes {deep} must ascend, and name blocks of the {settings.depth}")
        self.image_token = self.token("image_token_id", default=151655)
        size = msgspec.convert(processor["size"], Size)
        token_area = (settings.patch_size * settings.spatial_merge_size) ** 2
        fewest, most = size.shortest_edge / token_area, size.longest_edge / token_area
        # A small picture's sides are rounded up, and a thin one keeps one row.
        enlarged = fewest + math.sqrt(fewest * MAX_ASPECT_RATIO) + math.sqrt(fewest / MAX_ASPECT_RATIO) + 1
        self.max_image_tokens = int(max(most, enlarged, math.sqrt(most * MAX_ASPECT_RATIO)))

    @staticmethod
    def respell(processor: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        """Give the bounds on the area as `size`, which older checkpoints and vLLM's users spell in another way."""
        size, names = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}, ("min_pixels", "max_pixels")
        for given in processor, options:
            for key, name in zip(size, names, strict=True):
                size[key] = given.get(name) or (given.get("size") or {}).get(key) or size[key]
        if size["shortest_edge"] > size["longest_edge"]:
            if "min_pixels" in options or "size" in options:
                raise ValueError("min_pixels {shortest_edge} exceeds max_pixels {longest_edge}".format_map(size))
            size["shortest_edge"] = size["longest_edge"]
        return {key: value for key, value in processor.items() if key not in names} | {"size": size}

    @property
    def num_deep_layers(self) -> int:
        return len(self.settings.deepstack_visual_indexes)

    def split(self, outputs: Mapping[str, Any]) -> list[Tile]:
        [(_, height, width)], merge = outputs["image_grid_thw"], self.settings.spatial_merge_size
        return [Tile(int(height) // merge, int(width) // merge, outputs["pixel_values"])]


class Qwen35VisionConfig(QwenVisionConfig):
    HAS_DEEPSTACK = False


class PatchEmbed(nn.Module):
    """Takes [patches, 3, a patch's pixels], and shows each to the convolution as a still video."""

    def __init__(self, settings: Settings, *, bias: bool) -> None:
        super().__init__()
        self.num_frames, size = settings.temporal_patch_size, settings.patch_size
        self.proj = Dense((3, self.num_frames, size, size), settings.hidden_size, bias=bias)

    def forward(self, values: Tensor, levels: Tensor) -> Tensor:
        levels = levels.to(self.proj.weight.dtype)
        return in_parts(lambda part: self.proj(look_up(part, levels).repeat(1, 1, self.num_frames).flatten(1)), values)


class Rope:
    """Rotates an image's queries and keys in one kernel: the language model's, with a cache of one-token blocks."""

    def __init__(self, angles: Tensor, ops: Ops) -> None:
        self._angles, self._ops = Angles(angles.cos(), angles.sin()), ops
        self._slots = torch.arange(len(angles), dtype=torch.int32, device=angles.device)

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values of a fused projection, each as [patches, heads, head_dim]."""
        head_dim = 2 * self._angles.cos.shape[1]
        cache = KVCache(*(qkv.new_empty(len(qkv), qkv.shape[1] // (3 * head_dim), 1, head_dim) for _ in range(2)))
        q, k, v = qkv.chunk(3, 1)
        q = self._ops.rope_and_store(q, k, v, self._angles, cache, self._slots, None, None)
        return q, cache.keys[:, :, 0], cache.values[:, :, 0]


class Attention(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.qkv = Dense(settings.hidden_size, 3 * settings.hidden_size)
        self.proj = Dense(settings.hidden_size, settings.hidden_size)

    def forward(self, x: Tensor, rope: Rope, attend: Attend) -> Tensor:
        out: Tensor = self.proj(attend(*rope.split(self.qkv(x))))
        return out


class MLP(nn.Module):
    def __init__(self, in_features: int, intermediate_size: int, out_features: int, activation: str) -> None:
        super().__init__()
        self.linear_fc1 = Dense(in_features, intermediate_size)
        self.activation = reference.ACTIVATIONS[ACTIVATIONS[activation]]
        self.linear_fc2 = Dense(intermediate_size, out_features)

    def forward(self, x: Tensor) -> Tensor:
        return in_parts(lambda part: self.linear_fc2(self.activation(self.linear_fc1(part))), x)


class Block(nn.Module):
    def __init__(self, settings: Settings, make_norm: Callable[[], Norm], mlp: nn.Module) -> None:
        super().__init__()
        self.norm1 = make_norm()
        self.attn = Attention(settings)
        self.norm2 = make_norm()
        self.mlp = mlp

    def forward(self, x: Tensor, residual: Tensor | None, rope: Rope, attend: Attend) -> tuple[Tensor, Tensor]:
        x, residual = self.norm1(x, residual)
        x, stream = self.norm2(self.attn(x, rope, attend), residual)
        return self.mlp(x), stream


class Merger(MLP):
    """Makes a token of each square of patches. Its norm takes `norm_width` features at a time."""

    def __init__(self, width: int, norm_width: int, out_features: int, ops: Ops) -> None:
        super().__init__(width, width, out_features, "gelu")
        self.width, self.norm_width = width, norm_width
        self.norm = Norm(norm_width, EPS, ops, "layer")

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.norm(x.view(-1, self.norm_width), None)[0].view(-1, self.width))


class QwenTower(Tower):
    """What Qwen2.5-VL's tower has in common with the later ones. The patches of each token lie together."""

    CONFIG: ClassVar[type[QwenVisionConfig]] = QwenVisionConfig
    STORED = re.compile(r"(model\.)?(language_model\.)?visual\.")

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        assert spec.vision
        self.settings = settings = self.CONFIG(spec.vision.config, spec.vision.processor).settings
        self.merged_size = settings.hidden_size * settings.spatial_merge_size**2

    def count_values(self, num_tokens: int) -> int:
        return num_tokens * 3 * (self.settings.patch_size * self.settings.spatial_merge_size) ** 2

    def patches(self, pixels: Pixels) -> Tensor:
        return pixels.values.view(-1, 3, self.settings.patch_size**2)

    def rope(self, pixels: Pixels) -> Rope:
        settings, merge = self.settings, self.settings.spatial_merge_size
        grid = grid_positions(pixels.rows * merge, pixels.columns * merge, pixels.values.device)
        head_dim, theta = settings.hidden_size // settings.num_heads, settings.rope_parameters or RopeSettings()
        angles = axial_angles(group_squares(grid, merge).flatten(0, 1), head_dim, theta.rope_theta)
        return Rope(angles.flatten(1), self.ops)


class Qwen3Tower(QwenTower):
    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        settings, width, merged = self.settings, self.settings.hidden_size, self.merged_size
        self.patch_embed = PatchEmbed(settings, bias=True)
        self.pos_embed = Table(settings.num_position_embeddings, width)
        mlps = (MLP(width, settings.intermediate_size, width, settings.hidden_act) for _ in range(settings.depth))
        self.blocks = nn.ModuleList(Block(settings, lambda: Norm(width, EPS, ops, "layer"), mlp) for mlp in mlps)
        self.merger = Merger(merged, width, spec.hidden_size, ops)
        deep = settings.deepstack_visual_indexes
        self.deepstack_merger_list = nn.ModuleList(Merger(merged, merged, spec.hidden_size, ops) for _ in deep)

    def forward(self, pixels: Pixels) -> Tensor:
        x, residual = self.patch_embed(self.patches(pixels), pixels.levels), self._embed_positions(pixels)
        rope, deep = self.rope(pixels), list[Tensor]()
        for number, block in enumerate(self.blocks):
            x, residual = block(x, residual, rope, lambda q, k, v: attend(q, k, v, pixels.max_keys))
            if number in self.settings.deepstack_visual_indexes:
                deep.append(self.deepstack_merger_list[len(deep)](x + residual))
        merged: Tensor = self.merger(residual.add_(x))
        return torch.cat([merged, *deep], 1) if deep else merged

    def _embed_positions(self, pixels: Pixels) -> Tensor:
        """Stretch the learned square of embeddings over the image's patches."""
        table, merge = self.pos_embed.weight, self.settings.spatial_merge_size
        side = math.isqrt(len(table))
        square = table[: side * side].float().view(1, side, side, -1).permute(0, 3, 1, 2)
        size = pixels.rows * merge, pixels.columns * merge
        stretched = F.interpolate(square, size, mode="bilinear", align_corners=True).to(table.dtype)
        return group_squares(stretched[0].permute(1, 2, 0), merge).flatten(0, 1).contiguous()


class Qwen35Tower(Qwen3Tower):
    CONFIG = Qwen35VisionConfig
