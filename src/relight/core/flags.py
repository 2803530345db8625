"""Turns declared options into flags, and parsed flags back into keywords."""

import argparse
import json
import re
from decimal import Decimal
from typing import Any

from relight.core import checks
from relight.core.declared import Option, declared_options

SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def add_options(parser: argparse.ArgumentParser, title: str, owner: type) -> None:
    """Add a group with a flag for each option that `owner` declares."""
    group = parser.add_argument_group(title)
    for option in declared_options(owner):
        group.add_argument(option.flag, help=help_text(option), **parsing(option))


def help_text(option: Option) -> str:
    """Return an option's description as argparse takes it."""
    return describe(option).replace("`", "").replace("%", "%%")


def describe(option: Option) -> str:
    """Return an option's help text, followed by its default."""
    if option.default is None or option.default is False:
        return option.help
    default = "on" if option.default is True else option.default
    return f"{option.help} Default: {default}."


def given_options(arguments: argparse.Namespace, owner: type) -> dict[str, Any]:
    """Return the options of `owner` that the command line gave, as keywords."""
    values = {option.name: getattr(arguments, option.name) for option in declared_options(owner)}
    return {name: value for name, value in values.items() if value is not None}


def parsing(option: Option) -> dict[str, Any]:
    """Return the keywords of `add_argument` that parse an option's values."""
    if option.choices:
        return {"type": option.type, "choices": option.choices}
    if option.type is bool:
        return {"action": argparse.BooleanOptionalAction}
    if option.type is list:
        return {"nargs": "+", "metavar": "TEXT", "action": StringListAction}
    if option.type is dict:
        return {"type": json_object, "metavar": "JSON"}
    if option.type is int:
        return {"type": count, "metavar": "N"}
    return {"type": option.type, "metavar": "VALUE"}


def count(text: str) -> int:
    """Parse an integer, which may have a suffix: 8k is 8000 and 8K is 8192. `auto` is -1."""
    if text == "auto":
        return -1
    if match := re.fullmatch(r"(-?\d+(?:\.\d+)?)([kmgKMG]?)", text):
        value = Decimal(match[1]) * SUFFIXES[match[2]]
        if value == int(value):
            return int(value)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, such as 4096, 8k or 8K")


class StringListAction(argparse.Action):
    """Parses a list of strings, given as several words or as one JSON list."""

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
