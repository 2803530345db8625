"""The parser of the `relight` command, and the arguments that several commands share."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

from relight.core.errors import StartupError

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"


class Parser(argparse.ArgumentParser):
    """Takes `--max_model_len` for `--max-model-len`, and no abbreviations: a new flag would break them."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def parse_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        words = list(sys.argv[1:] if args is None else args)
        for index, word in enumerate(words[: words.index("--")] if "--" in words else words):
            words[index] = re.sub(r"^--[\w-]+(?==|$)", lambda flag: flag[0].replace("_", "-"), word)
        return super().parse_args(words, namespace)


def as_flags(options: dict[str, Any]) -> list[str]:
    """Return the flags that `given_options` would turn into these keywords."""
    return [_as_flag(name, value) for name, value in options.items()]


def _as_flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"


def add_model(parser: Parser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="Hub id or folder of the model.")
    parser.add_argument("--model", dest="model_flag", metavar="MODEL", help="Another way to give MODEL.")


def given_model(arguments: argparse.Namespace) -> str:
    models: set[str] = {arguments.model, arguments.model_flag} - {None}
    if len(models) != 1:
        raise StartupError("name one model: a hub id or a folder")
    return models.pop()
