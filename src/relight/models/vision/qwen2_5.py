"""Qwen2.5-VL's tower: RMS norms and gated MLPs, and in most blocks attention within square windows of the image."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relight.core.model import ModelSpec
from relight.models.layers.mlp import ACTIVATIONS
from relight.models.layers.norm import Norm
from relight.models.vision import qwen3
from relight.models.vision.base import Count, Pixels, Width
from relight.models.vision.layers import Dense, attend, group_squares, in_parts
from relight.ops import Ops, reference
from relight.ops.image_attention import fused_attention


class Settings(qwen3.Settings):
    depth: Count = 32
    hidden_size: Width = 3584
    hidden_act: str = "silu"
    intermediate_size: Width = 3420
    patch_size: Count = 14
    window_size: Count = 112  # in pixels
    fullatt_block_indexes: tuple[int, ...] = 7, 15, 23, 31

    def __post_init__(self) -> None:
        if self.window_size < self.patch_size * self.spatial_merge_size:
            raise ValueError(f"window_size {self.window_size} is less than the pixels of one token")


class Qwen25VisionConfig(qwen3.QwenVisionConfig):
    SETTINGS = Settings
    HAS_DEEPSTACK = False


class GatedMLP(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.gate_proj = Dense(settings.hidden_size, settings.intermediate_size)
        self.up_proj = Dense(settings.hidden_size, settings.intermediate_size)
        self.activation = reference.ACTIVATIONS[ACTIVATIONS[settings.hidden_act]]
        self.down_proj = Dense(settings.intermediate_size, settings.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return in_parts(lambda part: self.down_proj(self.activation(self.gate_proj(part)).mul_(self.up_proj(part))), x)


class Merger(nn.Module):
    def __init__(self, norm: Norm, width: int, out_features: int) -> None:
        super().__init__()
        self.width = width
        self.ln_q = norm
        self.mlp = nn.Sequential(Dense(width, width), nn.GELU(), Dense(width, out_features))

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.mlp(self.ln_q(x, None)[0].view(-1, self.width))
        return out


class Windows:
    """Attention within squares of `side` tokens. Those at the edges are padded, so that all run as one batch."""

    def __init__(self, pixels: Pixels, side: int, patches_per_token: int) -> None:
        rows, columns = pixels.rows, pixels.columns
        numbers = torch.arange(rows * columns * patches_per_token, device=pixels.values.device)
        padded = F.pad(numbers.view(rows, columns, -1), (0, 0, 0, -columns % side, 0, -rows % side), value=-1)
        patches = group_squares(padded, side).flatten(1)  # [windows, patches of one]
        self._visible = (patches >= 0)[:, None, None]
        self._patches = patches.clamp(min=0)
        self._places = patches.flatten().argsort()[-len(numbers) :]  # of each patch, among those of all windows

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (each[self._patches].transpose(1, 2) for each in (q, k, v))
        attended = fused_attention(q, k, v, self._visible, None)
        return attended.transpose(1, 2).flatten(2).flatten(0, 1).index_select(0, self._places)


class Qwen25Tower(qwen3.QwenTower):
    CONFIG = Qwen25VisionConfig

    settings: Settings

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        settings = self.settings
        make_norm = functools.partial(Norm, settings.hidden_size, qwen3.EPS, ops)
        self.patch_embed = qwen3.PatchEmbed(settings, bias=False)
        self.blocks = nn.ModuleList(qwen3.Block(settings, make_norm, GatedMLP(settings)) for _ in range(settings.depth))
        self.merger = Merger(make_norm(), self.merged_size, spec.hidden_size)

    def forward(self, pixels: Pixels) -> Tensor:
        settings, merge = self.settings, self.settings.spatial_merge_size
        windows = Windows(pixels, settings.window_size // merge // settings.patch_size, merge**2)
        attend_to_all = functools.partial(attend, max_keys=pixels.max_keys)
        x, residual, rope = self.patch_embed(self.patches(pixels), pixels.levels), None, self.rope(pixels)
        for number, block in enumerate(self.blocks):
            sees_all = number in settings.fullatt_block_indexes
            x, residual = block(x, residual, rope, attend_to_all if sees_all else windows.attend)
        largest = torch.finfo(x.dtype).max  # With the published weights, the last block can overflow float16.
        out: Tensor = self.merger(x.add_(residual).clamp_(-largest, largest))
        return out
