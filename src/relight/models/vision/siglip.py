"""SigLIP's encoder of square images, which Gemma 3 and SmolVLM have before their own projectors."""

from typing import Any, ClassVar, Literal

import msgspec
from torch import Tensor, nn

from relight.models.layers.mlp import ACTIVATIONS
from relight.models.layers.norm import Norm
from relight.models.vision.base import Count, Pixels, Positive, Tile, VisionConfig, Width
from relight.models.vision.layers import Dense, Table, attend, look_up
from relight.ops import Ops, reference


class Settings(msgspec.Struct):
    hidden_size: Width = 768
    intermediate_size: Width = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    num_channels: Literal[3] = 3
    image_size: Count = 224
    patch_size: Count = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6

    @property
    def side(self) -> int:
        """The patches along each side of an image."""
        return self.image_size // self.patch_size


class SiglipConfig(VisionConfig):
    SETTINGS: ClassVar[type[Settings]] = Settings

    def __init__(self, config: dict[str, Any], processor: dict[str, Any]) -> None:
        super().__init__(config, processor)
        self.settings = settings = self.read(self.SETTINGS)
        self.check_blocks(settings.hidden_act, settings.hidden_size, settings.num_attention_heads, has_rope=False)
        self.require_in_processor("do_resize", True, True)
        self.token_side = self.read_token_side()
        if not self.token_side or settings.side % self.token_side:
            raise ValueError(f"an image's {settings.side} rows of patches do not make {self.token_side} rows of tokens")
        self.max_image_tokens = self.token_side**2

    def read_token_side(self) -> int:
        """Return the tokens along each side of an image."""
        raise NotImplementedError

    def tiles(self, images: Any) -> list[Tile]:
        return [Tile(self.token_side, self.token_side, image) for image in images]


class Attention(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.num_heads, width = settings.num_attention_heads, settings.hidden_size
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (Dense(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (each(x).view(len(x), self.num_heads, -1) for each in (self.q_proj, self.k_proj, self.v_proj))
        out: Tensor = self.out_proj(attend(q, k, v, None))
        return out


class MLP(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.fc1 = Dense(settings.hidden_size, settings.intermediate_size)
        self.activation = reference.ACTIVATIONS[ACTIVATIONS[settings.hidden_act]]
        self.fc2 = Dense(settings.intermediate_size, settings.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.fc2(self.activation(self.fc1(x)))
        return out


class Layer(nn.Module):
    def __init__(self, settings: Settings, ops: Ops) -> None:
        super().__init__()
        self.layer_norm1 = Norm(settings.hidden_size, settings.layer_norm_eps, ops, "layer")
        self.self_attn = Attention(settings)
        self.layer_norm2 = Norm(settings.hidden_size, settings.layer_norm_eps, ops, "layer")
        self.mlp = MLP(settings)

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = self.layer_norm1(x, residual)
        x, residual = self.layer_norm2(self.self_attn(x), residual)
        return self.mlp(x), residual


class Embeddings(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.patch_embedding = Dense((3, settings.patch_size, settings.patch_size), settings.hidden_size)
        self.position_embedding = Table(settings.side**2, settings.hidden_size)


class Encoder(nn.Module):
    def __init__(self, settings: Settings, ops: Ops) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(settings, ops) for _ in range(settings.num_hidden_layers))


class Siglip(nn.Module):
    def __init__(self, settings: Settings, ops: Ops) -> None:
        super().__init__()
        self.settings = settings
        self.embeddings = Embeddings(settings)
        self.encoder = Encoder(settings, ops)
        self.post_layernorm = Norm(settings.hidden_size, settings.layer_norm_eps, ops, "layer")

    def forward(self, pixels: Pixels, positions: Tensor | None = None) -> Tensor:
        """Return [rows of patches, columns, features]. `positions` has each patch's row of the table of embeddings."""
        size, side, patch = self.settings.image_size, self.settings.side, self.settings.patch_size
        image = look_up(pixels.values.view(3, -1), pixels.levels).view(3, size, size)[:, : side * patch, : side * patch]
        patches = image.reshape(3, side, patch, side, patch).permute(1, 3, 0, 2, 4).reshape(side * side, -1)
        table = self.embeddings.position_embedding.weight
        x, residual = self.embeddings.patch_embedding(patches), table.clone() if positions is None else table[positions]
        for layer in self.encoder.layers:
            x, residual = layer(x, residual)
        out: Tensor = self.post_layernorm(x, residual)[0]
        return out.view(side, side, -1)
