"""The kinds of RoPE as plain data: their settings, by the config's names, and how many positions each serves."""

from typing import Annotated

import msgspec

MAX_POSITIONS = 2**31 - 1

Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
Factor = Annotated[float, msgspec.Meta(ge=1, le=MAX_POSITIONS)]


class Rope(
    msgspec.Struct,
    frozen=True,
    kw_only=True,
    forbid_unknown_fields=True,
    omit_defaults=True,
    tag_field="rope_type",
    tag="default",
):
    rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e30)]
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    original_max_position_embeddings: Annotated[int, msgspec.Meta(ge=2, le=MAX_POSITIONS)]

    @property
    def native(self) -> int:
        """The length that the model served before it was scaled."""
        return self.original_max_position_embeddings

    def width(self, head_dim: int) -> int:
        """How many of a head's dimensions are rotated."""
        return int(head_dim * self.partial_rotary_factor)

    def positions(self, declared: int) -> int:
        """The longest sequence, given the config's `max_position_embeddings`."""
        return declared


class Scaled(Rope, frozen=True, kw_only=True):
    factor: Factor

    def positions(self, declared: int) -> int:
        return min(round(self.native * self.factor), MAX_POSITIONS)


class Linear(Scaled, frozen=True, tag="linear"):
    pass


class Proportional(Scaled, frozen=True, kw_only=True, tag="proportional"):
    """Pairs a whole head's dimensions, with a whole head's frequencies, and turns only the fastest of those pairs."""

    factor: Factor = 1.0

    def width(self, head_dim: int) -> int:
        return head_dim


class Dynamic(Scaled, frozen=True, tag="dynamic"):
    """Position p has the frequencies for a length of max(prompt length, p + 1): up to `native`, the plain ones."""


class Yarn(Scaled, frozen=True, kw_only=True, tag="yarn"):
    attention_factor: Positive | None = None
    attn_factor: Positive = 1.0  # YaRN's own code multiplies the amplitude by this; `attention_factor` replaces it
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    mscale_all_dim: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    truncate: bool = True
    # A query is multiplied by 1 + this * log(1 + the whole native lengths before its position).
    llama_4_scaling_beta: Annotated[float, msgspec.Meta(ge=0, le=1e30)] = 0.0

    def __post_init__(self) -> None:
        if self.beta_fast < self.beta_slow:
            raise ValueError(f"beta_fast {self.beta_fast:g} must be at least beta_slow {self.beta_slow:g}")


class Trained(Scaled, frozen=True):
    """A scaling that a model is trained with. Its config declares the length reached, whatever the factor."""

    def positions(self, declared: int) -> int:
        return declared if declared != self.native else super().positions(declared)


class Llama3(Trained, frozen=True, kw_only=True, tag="llama3"):
    low_freq_factor: Positive
    high_freq_factor: Positive

    def __post_init__(self) -> None:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError(
                f"high_freq_factor {self.high_freq_factor:g} must be above low_freq_factor {self.low_freq_factor:g}"
            )


class LongRope(Trained, frozen=True, kw_only=True, tag="longrope"):
    """All positions have the short factors while a sequence is at most `native` long, and after that the long ones."""

    short_factor: tuple[Positive, ...]
    long_factor: tuple[Positive, ...]
    attention_factor: Positive | None = None


AnyRope = Rope | Linear | Dynamic | Yarn | Llama3 | LongRope | Proportional
