"""Turns declared options into flags, and parsed flags back into keywords."""

import argparse
import re
import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, TypeAlias

from relight.core.errors import StartupError
from relight.core.options import Option, declared_options

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"

SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


class Parser(argparse.ArgumentParser):
    """Takes `--max_model_len` for `--max-model-len`, and no abbreviations: a new flag would break them."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def parse_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        words = list(sys.argv[1:] if args is None else args)
        for index, word in enumerate(words[: words.index("--")] if "--" in words else words):
            words[index] = re.sub(r"^--[\w-]+(?==|$)", lambda flag: flag[0].replace("_", "-"), word)
        return super().parse_args(words, namespace)


def count(text: str) -> int:
    """An integer, or one with a suffix: 8k is 8000 and 8K is 8192. `auto` is -1."""
    if text == "auto":
        return -1
    if match := re.fullmatch(r"(-?\d+(?:\.\d+)?)([kmgKMG]?)", text):
        value = Decimal(match[1]) * SUFFIXES[match[2]]
        if value == int(value):
            return int(value)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, such as 4096, 8k or 8K")


def add_options(parser: Parser, title: str, owner: type) -> None:
    group = parser.add_argument_group(title)
    for option in declared_options(owner):
        group.add_argument(option.flag, help=describe(option).replace("`", "").replace("%", "%%"), **_parsing(option))


def describe(option: Option) -> str:
    if option.default is None or option.default is False:
        return option.help
    return f"{option.help} Default: {'on' if option.default is True else option.default}."


def given_options(arguments: argparse.Namespace, owner: type) -> dict[str, Any]:
    values = {option.name: getattr(arguments, option.name) for option in declared_options(owner)}
    return {name: value for name, value in values.items() if value is not None}


def as_flags(options: dict[str, Any]) -> list[str]:
    """The flags that `given_options` would turn into these keywords."""
    return [
        f"--{name}" if v is True else f"--no-{name}" if v is False else f"--{name}={v}" for name, v in options.items()
    ]


def add_model(parser: Parser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="Hub id or folder of the model.")
    parser.add_argument("--model", dest="model_flag", metavar="MODEL", help="The same, as a flag.")


def given_model(arguments: argparse.Namespace) -> str:
    models: set[str] = {arguments.model, arguments.model_flag} - {None}
    if len(models) != 1:
        raise StartupError("name one model: a hub id or a folder")
    return models.pop()


def _parsing(option: Option) -> dict[str, Any]:
    if option.choices:
        return {"type": option.type, "choices": option.choices}
    if option.type is bool:
        return {"action": argparse.BooleanOptionalAction}
    if option.type is list:
        return {"nargs": "+", "metavar": "TEXT"}
    return {"type": count, "metavar": "N"} if option.type is int else {"type": option.type, "metavar": "VALUE"}
