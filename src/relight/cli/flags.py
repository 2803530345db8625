"""Turns declared options into flags, and parsed flags back into keywords."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, TypeAlias

from relight.core import checks
from relight.core.declared import Option, declared_options
from relight.core.errors import StartupError
from relight.core.foreign import FOREIGN, SYNONYMS
from relight.core.options import EngineOptions

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"

SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
SHORT_FLAGS = {"tensor_parallel_size": ["-tp"], "pipeline_parallel_size": ["-pp"], "quantization": ["-q"]}
SHORT_FLAGS |= {"data_parallel_size": ["-dp"]}
SHORT_FLAGS |= {"speculative_config": ["-sc"], "speculative_draft_tensor_parallel_size": ["-spec-draft-tp"]}
FOREIGN_TYPES = {name: each.type for name, each in FOREIGN.items() if name != "served_model_name"} | SYNONYMS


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


class Texts(argparse.Action):
    """Words, or one JSON list of them."""

    def __call__(self, _: Any, namespace: argparse.Namespace, values: Any, option_string: str | None = None) -> None:
        try:
            is_json = len(values) == 1 and values[0].startswith(('["', "[]", "[ "))
            setattr(namespace, self.dest, json.loads(values[0]) if is_json else values)
        except ValueError as error:
            raise argparse.ArgumentError(self, f"it is not valid JSON: {error}") from None


def json_object(text: str) -> dict[str, Any]:
    try:
        return checks.json_object("it", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    """With those of vLLM's and DistServe's that Relight only answers, which the help leaves out."""
    add_options(parser, "engine", EngineOptions)
    for name, kind in FOREIGN_TYPES.items():
        option = Option(name, kind, (), None, "", 0)
        parser.add_argument(option.flag, *SHORT_FLAGS.get(name, ()), help=argparse.SUPPRESS, **_parsing(option))


def given_engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    others = {name: value for name in FOREIGN_TYPES if (value := getattr(arguments, name)) is not None}
    return given_options(arguments, EngineOptions) | others


def add_options(parser: argparse.ArgumentParser, title: str, owner: type) -> None:
    group = parser.add_argument_group(title)
    for option in declared_options(owner):
        text = describe(option).replace("`", "").replace("%", "%%")
        group.add_argument(option.flag, *SHORT_FLAGS.get(option.name, ()), help=text, **_parsing(option))


def describe(option: Option) -> str:
    if option.default is None or option.default is False:
        return option.help
    return f"{option.help} Default: {'on' if option.default is True else option.default}."


def given_options(arguments: argparse.Namespace, owner: type) -> dict[str, Any]:
    values = {option.name: getattr(arguments, option.name) for option in declared_options(owner)}
    return {name: value for name, value in values.items() if value is not None}


def as_flags(options: dict[str, Any]) -> list[str]:
    """The flags that `given_options` would turn into these keywords."""
    values = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in options.items()}
    return [
        f"--{name}" if v is True else f"--no-{name}" if v is False else f"--{name}={v}" for name, v in values.items()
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
        return {"nargs": "+", "metavar": "TEXT", "action": Texts}
    if option.type is dict:
        return {"type": json_object, "metavar": "JSON"}
    return {"type": count, "metavar": "N"} if option.type is int else {"type": option.type, "metavar": "VALUE"}
