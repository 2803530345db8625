"""Gemma 4's towers. A picture keeps its shape and is resized to a budget of tokens, each a square of patches.

The "unified" models have no encoder: one projection makes a token of its pixels.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relight.core.model import ModelSpec
from relight.models.layers.mlp import ACTIVATIONS
from relight.models.layers.norm import Norm
from relight.models.vision.base import Count, Pixels, Positive, Tile, Tower, VisionConfig, Width
from relight.models.vision.layers import (
    BoundedDense,
    Dense,
    attend,
    axial_angles,
    grid_positions,
    group_squares,
    look_up,
)
from relight.ops import Ops, reference

Budget = Literal[70, 140, 280, 560, 1120]
LAYER_NORM_EPS = 1e-5


class RopeSettings(msgspec.Struct):
    rope_theta: Positive = 100.0


class Settings(msgspec.Struct):
    hidden_size: Width = 768
    intermediate_size: Width = 3072
    num_hidden_layers: Count = 16
    num_attention_heads: Count = 12
    num_key_value_heads: Count = 12
    head_dim: Count = 64
    hidden_activation: str = "gelu_pytorch_tanh"
    rms_norm_eps: Positive = 1e-6
    rope_parameters: RopeSettings | None = None
    pooling_kernel_size: Count = 3
    patch_size: Count = 16
    position_embedding_size: Width = 10240
    use_clipped_linears: bool = False
    standardize: bool = False
    # These two are the unified models'.
    mm_embed_dim: Width = 3840
    mm_posemb_size: Width = 1120


class Gemma4VisionConfig(VisionConfig):
    PROCESSOR = "gemma4.Gemma4ImageProcessorPil"
    OPTIONS: ClassVar = {"max_soft_tokens": Budget}

    def __init__(self, config: dict[str, Any], processor: dict[str, Any]) -> None:
        super().__init__(config, processor)
        self.settings = settings = self.read(Settings)
        self.check_blocks(settings.hidden_activation, settings.head_dim, 1)
        if settings.num_key_value_heads != settings.num_attention_heads:
            raise ValueError("the tower's num_key_value_heads differs from its num_attention_heads")
        self.require_in_processor("do_resize", True, True)
        self.require_in_processor("patch_size", 16, settings.patch_size)
        self.require_in_processor("pooling_kernel_size", 3, settings.pooling_kernel_size)
        self.max_image_tokens = msgspec.convert(processor.get("max_soft_tokens", 280), Budget)
        if self.max_image_tokens > self.max_side:
            raise ValueError(f"max_soft_tokens {self.max_image_tokens} exceeds the tower's {self.max_side} positions")
        self.image_token = self.token("image_token_id", default=258880)
        self._opener = self.token("boi_token_id", default=255999)
        self._closer = self.token("eoi_token_id", default=258882)

    @property
    def max_side(self) -> int:
        """The most tokens along a side of an image for which there are positions."""
        return self.settings.position_embedding_size // self.settings.pooling_kernel_size

    def split(self, outputs: Mapping[str, Any]) -> list[Tile]:
        [patches], [positions] = outputs["pixel_values"], outputs["image_position_ids"]
        width, height = (int(last) + 1 for last in positions.max(0))
        side = self.settings.pooling_kernel_size
        return [Tile(height // side, width // side, patches[: height * width])]  # the rest is padding

    def text(self, tiles: list[Tile], outputs: Mapping[str, Any]) -> list[str | int]:
        return [self._opener, *super().text(tiles, outputs), self._closer]


class UnifiedVisionConfig(Gemma4VisionConfig):
    """Its own processor needs torchvision, and differs only in the order of the pixels, which the tower restores."""

    @property
    def max_side(self) -> int:
        return self.settings.mm_posemb_size


class AxialRope:
    """Each axis has half of a head, whose first dimensions pair with its last."""

    def __init__(self, angles: Tensor) -> None:
        angles = angles[:, None, :, None]  # [patches, heads, axes, first or last, pairs]
        self._cos, self._sin = angles.cos(), torch.cat([-angles.sin(), angles.sin()], -2)

    def rotate(self, x: Tensor) -> Tensor:
        """Rotate `x`, [patches, heads, head_dim], in place and in float32."""
        pairs = x.unflatten(-1, (2, 2, -1))
        torch.addcmul(pairs * self._cos, pairs.flip(-2), self._sin, out=pairs)
        return x


class Attention(nn.Module):
    def __init__(self, settings: Settings, ops: Ops) -> None:
        super().__init__()
        self.head_dim, self.eps = settings.head_dim, settings.rms_norm_eps
        width, inner = settings.hidden_size, settings.num_attention_heads * self.head_dim
        is_bounded = settings.use_clipped_linears
        self.q_proj, self.k_proj, self.v_proj = (BoundedDense(width, inner, is_bounded) for _ in range(3))
        self.o_proj = BoundedDense(inner, width, is_bounded)
        self.q_norm, self.k_norm = (Norm(self.head_dim, self.eps, ops, "rms_float32") for _ in range(2))

    def forward(self, x: Tensor, rope: AxialRope) -> Tensor:
        shape = len(x), -1, self.head_dim
        q = self.q_norm(self.q_proj(x).view(-1, self.head_dim), None)[0].view(shape)
        k = self.k_norm(self.k_proj(x).view(-1, self.head_dim), None)[0].view(shape)
        v = _normalize(self.v_proj(x).view(shape), self.eps)
        out: Tensor = self.o_proj(attend(rope.rotate(q), rope.rotate(k), v, None, scale=1.0))
        return out


class GatedMLP(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        width, inner, is_bounded = settings.hidden_size, settings.intermediate_size, settings.use_clipped_linears
        self.gate_proj, self.up_proj = (BoundedDense(width, inner, is_bounded) for _ in range(2))
        self.activation = reference.ACTIVATIONS[ACTIVATIONS[settings.hidden_activation]]
        self.down_proj = BoundedDense(inner, width, is_bounded)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(self.activation(self.gate_proj(x)).mul_(self.up_proj(x)))
        return out


class Layer(nn.Module):
    def __init__(self, settings: Settings, ops: Ops) -> None:
        super().__init__()
        make_norm = functools.partial(Norm, settings.hidden_size, settings.rms_norm_eps, ops, "rms_float32")
        self.input_layernorm = make_norm()
        self.self_attn = Attention(settings, ops)
        self.post_attention_layernorm = make_norm()
        self.pre_feedforward_layernorm = make_norm()
        self.mlp = GatedMLP(settings)
        self.post_feedforward_layernorm = make_norm()

    def forward(self, x: Tensor, residual: Tensor, rope: AxialRope) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm(x, residual)
        x, _ = self.post_attention_layernorm(self.self_attn(x, rope), None)
        x, residual = self.pre_feedforward_layernorm(x, residual)
        x, _ = self.post_feedforward_layernorm(self.mlp(x), None)
        return x, residual


class PatchTower(Tower):
    """Takes an image's patches row by row, with each pixel's channels together."""

    CONFIG: ClassVar[type[Gemma4VisionConfig]] = Gemma4VisionConfig

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        assert spec.vision
        self.settings = self.CONFIG(spec.vision.config, spec.vision.processor).settings

    def count_values(self, num_tokens: int) -> int:
        return num_tokens * 3 * (self.settings.patch_size * self.settings.pooling_kernel_size) ** 2


class Gemma4Tower(PatchTower):
    STORED = re.compile(r"(model\.)?(vision_tower\.(patch_embedder\.|encoder\.)?|embed_vision\.)")

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        settings, width = self.settings, self.settings.hidden_size
        self.input_proj = Dense(3 * settings.patch_size**2, width, bias=False)
        self.position_embedding_table = nn.Parameter(torch.empty(2, settings.position_embedding_size, width))
        self.layers = nn.ModuleList(Layer(settings, ops) for _ in range(settings.num_hidden_layers))
        if settings.standardize:
            self.std_bias, self.std_scale = (nn.Parameter(torch.empty(width)) for _ in range(2))
        self.embedding_projection = Dense(width, spec.hidden_size, bias=False)

    def forward(self, pixels: Pixels) -> Tensor:
        settings, pool = self.settings, self.settings.pooling_kernel_size
        height, width = pixels.rows * pool, pixels.columns * pool
        patches = look_up(pixels.values.view(-1, 3, 1), 2 * (pixels.levels - 0.5)).view(height * width, -1)
        by_column, by_row = self.position_embedding_table
        x, residual = self.input_proj(patches), (by_column[None, :width] + by_row[:height, None]).flatten(0, 1)
        positions = grid_positions(height, width, x.device).flatten(0, 1).flip(1)  # the column comes first
        theta = (settings.rope_parameters or RopeSettings()).rope_theta
        rope = AxialRope(axial_angles(positions, settings.head_dim, theta))
        for layer in self.layers:
            x, residual = layer(x, residual, rope)
        pooled = group_squares(residual.add_(x).view(height, width, -1), pool).mean(1).float()
        pooled *= settings.hidden_size**0.5
        if settings.standardize:
            pooled = (pooled - self.std_bias) * self.std_scale
        out: Tensor = self.embedding_projection(_normalize(pooled.to(x.dtype), settings.rms_norm_eps))
        return out


class UnifiedTower(PatchTower):
    CONFIG = UnifiedVisionConfig
    STORED = re.compile(r"(model\.)?(vision_embedder|embed_vision)\.(multimodal_embedder\.)?")

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        width = self.settings.mm_embed_dim
        self.patch_ln1 = Norm(self.count_values(1), LAYER_NORM_EPS, ops, "layer")
        self.patch_dense = Dense(self.count_values(1), width)
        self.patch_ln2 = Norm(width, LAYER_NORM_EPS, ops, "layer")
        self.pos_embedding = nn.Parameter(torch.empty(self.settings.mm_posemb_size, 2, width))
        self.pos_norm = Norm(width, LAYER_NORM_EPS, ops, "layer")
        self.embedding_projection = Dense(width, spec.hidden_size, bias=False)

    def forward(self, pixels: Pixels) -> Tensor:
        rows, columns, pool = pixels.rows, pixels.columns, self.settings.pooling_kernel_size
        values = look_up(pixels.values.view(-1, 3, 1), pixels.levels.to(self.pos_embedding.dtype))
        by_patch = values.view(rows, pool, columns, pool, self.settings.patch_size, -1)
        x = by_patch.permute(0, 2, 1, 4, 3, 5).reshape(rows * columns, -1)
        x, _ = self.patch_ln2(self.patch_dense(self.patch_ln1(x, None)[0]), None)
        by_column, by_row = self.pos_embedding.unbind(1)
        x, _ = self.pos_norm(x, (by_column[None, :columns] + by_row[:rows, None]).flatten(0, 1))
        out: Tensor = self.embedding_projection(_normalize(x, self.settings.rms_norm_eps))
        return out


def _normalize(x: Tensor, eps: float) -> Tensor:
    """Apply an RMS norm that has no weight."""
    return F.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype)
