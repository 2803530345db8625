"""`EngineArgs`: a model and its options as one object, for scripts with a command line of their own."""

import argparse
import os
from typing import Any, Self

from relight.core.declared import declared_options
from relight.core.options import EngineOptions
from relight.dropin.flags import add_engine_options, given_engine_options
from relight.dropin.options import KEYWORD_TABLE, refuse_unknown

DEFAULTS = {name: row.default for name, row in KEYWORD_TABLE.items()}
DEFAULTS |= {option.name: option.default for option in declared_options(EngineOptions)}


class EngineArgs:
    """Its attributes are `LLM`'s arguments, and are checked when an engine is made from them."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        refuse_unknown(type(self).__name__, options)
        self.model = model
        vars(self).update(options)

    def __getattr__(self, name: str) -> object:
        """Defaults are not stored, so that none conflicts with another spelling of its option."""
        if name not in DEFAULTS:
            raise AttributeError(name)
        return DEFAULTS[name]

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Add the engine's flags. A script's own flag of the same name wins, whether it comes before or after."""
        parser.add_argument("--model", required=True, help="Hub id or folder of the model.")
        add_engine_options(parser)
        for container in parser, *parser._action_groups:
            container.conflict_handler = "resolve"
        return parser

    @classmethod
    def from_cli_args(cls, arguments: argparse.Namespace) -> Self:
        return cls(arguments.model, **given_engine_options(arguments))
