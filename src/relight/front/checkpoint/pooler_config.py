"""Reads `--pooler-config`, which has vLLM's keys, and `truncate`."""

from typing import Any, Literal

import msgspec

from relight.core.errors import StartupError
from relight.core.pooler import Mode, Task

MODES: dict[str, Mode] = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
SYNONYMS = {"seq_pooling_type": "pooling_type"} | dict.fromkeys(
    ("normalize", "activation", "softmax"), "use_activation"
)


class PoolerConfig(msgspec.Struct, frozen=True):
    task: Task | None = None
    pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    use_activation: bool | None = None
    dimensions: int | None = None
    truncate: bool = True

    @property
    def modes(self) -> tuple[Mode, ...]:
        return (MODES[self.pooling_type],) if self.pooling_type else ()


def read_pooler_config(given: dict[str, Any] | None) -> PoolerConfig:
    settings: dict[str, Any] = {}
    for key, value in (given or {}).items():
        name = SYNONYMS.get(key, key)
        if value is None or (key, value) == ("enable_chunked_processing", False):
            continue
        if name not in PoolerConfig.__struct_fields__:
            known = ", ".join(PoolerConfig.__struct_fields__)
            raise StartupError(f"pooler_config has {key!r}, which is not supported; the supported keys are {known}")
        if settings.setdefault(name, value) != value:
            raise StartupError(f"pooler_config gives {name} a second value as {key}; give one of them")
    try:
        return msgspec.convert(settings, PoolerConfig)
    except msgspec.ValidationError as error:
        choices = "pooling_type may be CLS, MEAN or LAST, and task embed or classify"
        raise StartupError(f"cannot use pooler_config: {error}; {choices}") from None
