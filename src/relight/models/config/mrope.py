"""M-RoPE, which divides RoPE's frequencies among an image's time, rows and columns.

A text token has one position for all three, so the settings matter only where there are images.

Length limits and `dynamic` scaling count an image's tokens, whereas transformers' `dynamic` counts its fewer positions.
"""

from typing import Annotated, Any, ClassVar

import msgspec

from relight.models.config.family import FamilyConfig
from relight.models.config.rope import SCALINGS

KEYS = {"mrope_section", "mrope_interleaved", "interleaved"}
Size = Annotated[int, msgspec.Meta(ge=0, le=2**11)]


class MRopeConfig(FamilyConfig):
    SECTIONS: ClassVar[tuple[int, int, int]]  # how many frequencies each axis has by default
    INTERLEAVED: ClassVar[bool] = True  # whether the axes take the frequencies in turn

    @staticmethod
    def respell(config: dict[str, Any]) -> dict[str, Any]:
        scalings = {key: config[key] for key in SCALINGS if isinstance(config.get(key), dict)}
        return config | {key: _without_mrope(scaling) for key, scaling in scalings.items()}

    def mrope_axes(self, given: list[dict[str, Any]]) -> tuple[int, ...]:
        assert self.rope
        scalings = [config[key] for config in given for key in SCALINGS if isinstance(config.get(key), dict)]
        named = [scaling["mrope_section"] for scaling in scalings if scaling.get("mrope_section")]
        sections = msgspec.convert(named[-1], tuple[Size, Size, Size]) if named else self.SECTIONS
        count = self.rope.width(self.head_dim) // 2
        if self.INTERLEAVED:
            return tuple(index % 3 if index < 3 * sections[index % 3] else 0 for index in range(count))
        if sum(sections) != count:
            raise ValueError(f"mrope_section {list(sections)} does not add up to RoPE's {count} frequencies")
        return tuple(axis for axis, size in enumerate(sections) for _ in range(size))


def _without_mrope(scaling: dict[str, Any]) -> dict[str, Any]:
    """Drop M-RoPE's settings. Qwen2.5-VL's configs also name it as the type, where it stands for the default."""
    return {name: "default" if value == "mrope" else value for name, value in scaling.items() if name not in KEYS}
