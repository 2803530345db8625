"""What every tower is to the engine, and what its config is to the front."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

import msgspec
from numpy.typing import NDArray
from torch import Tensor, nn

from relight.core.model import ModelSpec
from relight.models.config.family import MAX_COUNT, MAX_WIDTH
from relight.models.layers.mlp import ACTIVATIONS
from relight.ops import Ops

Count = Annotated[int, msgspec.Meta(ge=1, le=MAX_COUNT)]
Width = Annotated[int, msgspec.Meta(ge=1, le=MAX_WIDTH)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
S = TypeVar("S", bound=msgspec.Struct)


class Tile(NamedTuple):
    """An image as a processor gives it."""

    rows: int  # of its tokens
    columns: int
    pixels: NDArray[Any]  # whole numbers from 0 to 255


class VisionConfig:
    """Reads a checkpoint's whole `config`, and its image processor's settings with any `mm_processor_kwargs` applied.

    It refuses a setting that it cannot honour with a `ValueError`.
    """

    PROCESSOR: ClassVar[str]  # transformers' class, after the name of its package in `transformers.models`
    CALL: ClassVar[dict[str, Any]] = {}  # the keywords of each call of the processor
    # The keys that `mm_processor_kwargs` may have, and their types.
    OPTIONS: ClassVar[dict[str, Any]] = {}

    image_token: int
    max_image_tokens: int

    def __init__(self, config: dict[str, Any], processor: dict[str, Any]) -> None:
        self.config = config
        self.processor = processor

    @staticmethod
    def respell(processor: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        """Lay the user's checked `options` over a processor's stored settings."""
        return processor | options

    def read(self, kind: type[S]) -> S:
        """Return the `vision_config`, checked and with its defaults."""
        return msgspec.convert(self.config["vision_config"], kind)

    def token(self, *keys: str, default: int) -> int:
        """Return the token id that the config has under the first of `keys` that it has."""
        return msgspec.convert(next((self.config[key] for key in keys if key in self.config), default), int)

    def require_in_processor(self, key: str, default: object, expected: object) -> None:
        """Refuse a processor that cuts pictures otherwise than the tower takes them."""
        if (found := self.processor.get(key, default)) != expected:
            raise ValueError(f"the image processor's {key} is {found}, but the tower needs {expected}")

    @staticmethod
    def check_blocks(activation: str, width: int, num_heads: int, *, has_rope: bool = True) -> None:
        """Refuse blocks that the towers cannot compute. RoPE takes four dimensions of a head for each frequency."""
        if activation not in ACTIVATIONS:
            raise ValueError(f"the tower's activation {activation!r} is not one of {', '.join(ACTIVATIONS)}")
        if width % (num_heads * (4 if has_rope else 1)):
            raise ValueError(f"the tower's {width} features cannot be divided among {num_heads} heads")

    @property
    def placeholder(self) -> int:
        return self.image_token

    @property
    def num_deep_layers(self) -> int:
        return 0

    def split(self, outputs: Mapping[str, Any]) -> list[Tile]:
        """List the images in the processor's `outputs` for one picture, which are neither rescaled nor normalized."""
        raise NotImplementedError

    def text(self, tiles: list[Tile], outputs: Mapping[str, Any]) -> list[str | int]:
        """Return what replaces the picture's placeholder in a prompt: pieces of text, and token ids."""
        [tile] = tiles
        return [self.image_token] * (tile.rows * tile.columns)


class Pixels(NamedTuple):
    """An `Image` on the device."""

    values: Tensor  # uint8, flat
    levels: Tensor  # [3, 256], float32
    rows: int
    columns: int
    # In a pass that only measures memory, attention reads so many keys. It takes the same memory, and far less time.
    max_keys: int | None = None


class Tower(nn.Module):
    """Encodes one image into [its tokens, (1 + `num_deep_layers`) * the language model's hidden size].

    Every size in it follows from that image alone, so its bits do not depend on what else a step has. No rank divides
    it, and it is never quantized.
    """

    CONFIG: ClassVar[type[VisionConfig]]
    STORED: ClassVar[re.Pattern[str]]  # matches what a checkpoint has before the tower's own name for a tensor

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__()
        self.ops = ops

    @classmethod
    def rename(cls, stored: str) -> str | None:
        """Return the tower's name for a stored tensor, or None for one that is not the tower's."""
        found = cls.STORED.match(stored)
        return stored[found.end() :] if found else None

    def count_values(self, num_tokens: int) -> int:
        """Count the `pixels` of an image of so many tokens."""
        raise NotImplementedError

    def forward(self, pixels: Pixels) -> Tensor:
        raise NotImplementedError
