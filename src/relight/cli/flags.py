"""The parser of the `relight` command, and the arguments that several commands share."""

import argparse
import json
from typing import Any, TypeAlias

from relight.core.errors import StartupError
from relight.dropin.argument_parser import FlexibleArgumentParser

Parser: TypeAlias = FlexibleArgumentParser
Commands: TypeAlias = "argparse._SubParsersAction[Parser]"


def server_flags(options: dict[str, Any]) -> list[str]:
    """Return the flags for a benchmark's own server. It logs at `INFO`, because its log has its address."""
    return [_as_flag(name, value) for name, value in (options | {"log_level": "INFO"}).items()]


def _as_flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={json.dumps(value) if isinstance(value, dict | list) else value}"


def add_model(parser: Parser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="Hub id or folder of the model.")
    parser.add_argument("--model", dest="model_flag", metavar="MODEL", help="Another way to give MODEL.")


def given_model(arguments: argparse.Namespace) -> str:
    models: set[str] = {arguments.model, arguments.model_flag} - {None}
    if len(models) != 1:
        raise StartupError("name one model: a hub id or a folder")
    return models.pop()
