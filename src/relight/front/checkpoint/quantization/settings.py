"""Checks the values of a `quantization_config`. A refusal is an `InvalidRequestError` that names the setting."""

from typing import Any

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.core.quantization import MIN_GROUP

Settings = dict[str, Any]


def section(name: str, value: object) -> Settings:
    """Check that `value` is a JSON object, and drop its nulls, which mean the same as settings left out."""
    if not isinstance(value, dict):
        checks.refuse(name, "a JSON object", value)
    return {key: each for key, each in value.items() if each is not None}


def one_of(settings: Settings, name: str, *allowed: Any, default: Any = None, within: str = "") -> Any:
    """Return the one of `allowed` that a setting has, in any case of letters, or refuse it."""
    value = settings.get(name, default)
    matches = [each for each in allowed if type(value) is type(each) and str(value).lower() == str(each).lower()]
    if not matches:
        checks.refuse(within + name, " or ".join(map(repr, allowed)), value)
    return matches[0]


def refuse_if_set(settings: Settings, *names: str) -> None:
    for name in names:
        if settings.get(name):
            raise InvalidRequestError(f"{name} is not supported; use a checkpoint that was quantized without it")


def group_size(settings: Settings, name: str) -> int | None:
    size = settings.get(name)
    if type(size) is not int or not (size == -1 or 0 < size < 2**31):
        checks.refuse(name, "a positive integer, or -1", size)
    return None if size == -1 else size


def block_size(settings: Settings, name: str) -> tuple[int, int]:
    sides = [checks.integer(name, side, 1, 2**31 - 1) for side in checks.items(name, settings.get(name))]
    if len(sides) != 2 or sides[1] % MIN_GROUP:
        checks.refuse(name, f"a height, and a width that is a multiple of {MIN_GROUP}", sides)
    return sides[0], sides[1]


def module_names(settings: Settings, name: str) -> list[str]:
    return [checks.text(name, each) for each in checks.items(name, settings.get(name, []))]
