"""The profile's file. It holds measurements and no fit, so a better fit needs no new run."""

import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from relight.core.errors import RelightError

VERSION = 1
DIMENSIONS = "num_layers", "hidden_size", "num_heads", "num_kv_heads", "head_dim", "vocab_size", "tied_head"

Count = Annotated[int, msgspec.Meta(ge=0, le=2**50)]
Size = Annotated[int, msgspec.Meta(ge=1, le=2**50)]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e6)]


class Model(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    num_layers: Size
    hidden_size: Size
    num_heads: Size
    num_kv_heads: Size
    head_dim: Size
    vocab_size: Size
    tied_head: bool
    num_parameters: Size
    num_active_parameters: Size  # without the experts that a token is not routed to
    num_recurrent_layers: Count = 0  # the heads above are those of the other layers
    state_bytes: Count = 0  # of one sequence, in all of the recurrent layers
    kv_per_token: Count = 0  # the numbers that all layers cache for a token; 0 means that all have the heads above

    def __post_init__(self) -> None:
        if self.num_paged_layers < 1:
            raise ValueError("num_recurrent_layers must be less than num_layers")

    @property
    def num_paged_layers(self) -> int:
        return self.num_layers - self.num_recurrent_layers

    @property
    def has_experts(self) -> bool:
        return self.num_active_parameters < self.num_parameters


class Engine(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    device: Literal["cuda", "cpu"]
    device_name: str
    types: str
    options: dict[str, str | int | float | bool]  # those that were given, and that a server needs to be as fast
    weight_bytes: Size
    cache_itemsize: Size
    cache_tokens: Size
    block_size: Size
    max_num_seqs: Size
    max_num_batched_tokens: Size
    graph_tokens: Size = 512  # of the largest step with prompts that a GPU ran as a CUDA graph


class Window(msgspec.Struct, frozen=True, array_like=True):
    """Steps that ran one after the other. All have the probe's decodes, and the last has its prompts too."""

    steps: Size
    context: Count  # of a decode, on average
    seconds: Seconds
    # What the last step but one seemed to take, if known. It is reported only once the host has launched the last.
    before_last: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 0


class Probe(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    decodes: Count = 0
    prompts: Count = 0
    prompt_len: Count = 0  # the tokens that are computed of each
    prompt_context: Count = 0  # the cached ones before those
    shared_len: Count = 0  # the tokens with which all of its decodes and prompts begin; contexts include them
    windows: list[Window] = []


class Profile(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    relight: str
    date: str
    model: Model
    engine: Engine
    round_trips: Annotated[list[Seconds], msgspec.Meta(min_length=1)]  # of a one-token request, on an idle engine
    probes: list[Probe]


class Header(msgspec.Struct):
    version: int


def write_profile(profile: Profile, file: Path) -> None:
    """A line for each part, and for each probe."""
    text = re.sub(rb'(?<=[,\[])(?="(model|engine|round_trips|probes)":|\{")', b"\n", msgspec.json.encode(profile))
    file.write_bytes(text + b"\n")


def read_profile(file: Path) -> Profile:
    try:
        content = file.read_bytes()
        if (version := msgspec.json.decode(content, type=Header).version) != VERSION:
            raise RelightError(
                f"{file} is a profile of version {version}, and this Relight reads version {VERSION}; "
                "make a new one with `relight bench profile`"
            )
        return msgspec.json.decode(content, type=Profile)
    except OSError as error:
        raise RelightError(f"cannot read the profile {file}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RelightError(f"{file} is not a profile as `relight bench profile` writes it: {error}") from None
