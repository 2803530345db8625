"""LoRA adapters as plain data."""

import math
import os
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import msgspec

from relight.core import checks
from relight.core.errors import InvalidRequestError, StartupError
from relight.core.pinned import PinnedFile

T = TypeVar("T")

NO_SLOT = -1  # the slot of a token that takes no adapter
MAX_NAME_CHARS = 1024


class Scaling(msgspec.Struct, frozen=True):
    """The settings of PEFT's that say by what an adapter's update of a module is multiplied."""

    alpha: float
    alpha_pattern: dict[str, float]
    use_rslora: bool

    def of(self, module: str, rank: int) -> float:
        return by_pattern(self.alpha_pattern, module, self.alpha) / (math.sqrt(rank) if self.use_rslora else rank)


class Adapter(msgspec.Struct, frozen=True, weakref=True):
    """An adapter that the front has checked against the model. Any engine can load it from this alone."""

    hash: bytes  # of its weights and its scaling
    file: PinnedFile
    scaling: Scaling


class LoRALimits(NamedTuple):
    """The room that an engine has for adapters. A *slot* holds one of them on the device."""

    num_slots: int
    max_rank: int


def by_pattern(patterns: Mapping[str, T], module: str, default: T) -> T:
    """Return the value of the first regular expression that matches the end of a module's name, as PEFT does."""
    return next((value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module)), default)


@dataclass(frozen=True)
class LoRARequest:
    """Names the adapter of a request. `lora_path` is a folder that PEFT saved, or a hub id.

    The files are read when these first three values are first seen, and again each time with `load_inplace`.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str
    base_model_name: str | None = None  # only shown, as the adapter's `parent` in `/v1/models`
    load_inplace: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.lora_path, os.PathLike):
            object.__setattr__(self, "lora_path", os.fspath(self.lora_path))
        for name in "lora_name", "lora_path":
            value = getattr(self, name)
            if not (isinstance(value, str) and 0 < len(value) <= MAX_NAME_CHARS and value.isprintable()):
                checks.refuse(name, f"a string of 1 to {MAX_NAME_CHARS} printable characters", value)
        checks.integer("lora_int_id", self.lora_int_id, 1)
        checks.text("base_model_name", self.base_model_name or "")
        checks.flag("load_inplace", self.load_inplace)


class _Module(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None


def parse_lora_modules(texts: list[str]) -> list[LoRARequest]:
    """Parse the items of `--lora-modules`, each of which is `NAME=PATH` or JSON."""
    requests: dict[str, LoRARequest] = {}
    for number, text in enumerate(texts, 1):
        request = _parse_module(text, number)
        if requests.setdefault(request.lora_name, request) is not request:
            raise StartupError(f"lora_modules has the name {request.lora_name!r} twice")
    return list(requests.values())


def _parse_module(text: str, number: int) -> LoRARequest:
    name, _, path = text.partition("=")
    try:
        module = msgspec.json.decode(text, type=_Module) if text.lstrip().startswith("{") else _Module(name, path)
        return LoRARequest(module.name, number, module.path, module.base_model_name)
    except (msgspec.DecodeError, InvalidRequestError) as error:
        raise StartupError(
            f'lora_modules must have NAME=PATH or {{"name": NAME, "path": PATH}}, got {reprlib.repr(text)}: {error}'
        ) from None
