"""Adds flags to a parser: Relight's own, and those of vLLM and DistServe, which the help leaves out."""

import argparse
import json
from collections.abc import Callable, Container, Mapping
from typing import Any

from relight.core.declared import Option, declared_options
from relight.core.flags import help_text, parsing
from relight.core.options import EngineOptions
from relight.dropin.rules import Row
from relight.dropin.table import ENGINE_OPTIONS, OTHER_FLAG_NAMES

NONE_IN_VLLM = "distributed_executor_backend", "host", "max_num_queued_reqs"  # Their defaults here are values.


class OpenChoices(tuple[object, ...]):
    """Choices that the help lists. argparse lets any other value through, for a later check that can say more."""

    def __contains__(self, value: object) -> bool:
        return True


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "engine", EngineOptions, ENGINE_OPTIONS)


def given_engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the engine flags that were given, as keywords of `LLM`."""
    return given_flags(arguments, EngineOptions, ENGINE_OPTIONS)


def add_flags(
    parser: argparse.ArgumentParser, title: str, owner: type, table: Mapping[str, Row], without: Container[str] = ()
) -> None:
    """Add a group with the options that `owner` declares and those of `table`. A flag that exists is left alone."""
    group = parser.add_argument_group(title)
    own = {option.name: option for option in declared_options(owner)}
    others = [Option(name, row.type, (), None, "", 0) for name, row in table.items() if name not in own]
    for option in *own.values(), *others:
        if option.name in without or option.flag in parser._option_string_actions:
            continue
        names = [option.flag]
        other_name = OTHER_FLAG_NAMES.get(option.name)
        if other_name and other_name not in parser._option_string_actions:
            names.append(other_name)
        text = help_text(option) if option.name in own else argparse.SUPPRESS
        group.add_argument(*names, help=text, **_parsing(option, has_rule=option.name in table))


def given_flags(arguments: argparse.Namespace, owner: type, table: Mapping[str, Row]) -> dict[str, Any]:
    """Return the flags of `add_flags` that were given."""
    names = [*(option.name for option in declared_options(owner)), *table]
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def _parsing(option: Option, has_rule: bool) -> dict[str, Any]:
    """Return the keywords of `add_argument`, which take vLLM's values besides Relight's."""
    if option.name == "hf_token":  # By itself, it asks for the saved login.
        return parsing(option) | {"nargs": "?", "const": True}
    keywords = parsing(option)
    if option.type is object or option.name == "limit_mm_per_prompt":
        keywords = {"type": _json_or_shorthand, "metavar": "JSON"}
    if option.choices and (has_rule or option.default is None):
        keywords["choices"] = OpenChoices(option.choices)
    if "type" in keywords and option.default is None:
        keywords["type"] = _or_none(keywords["type"], ("None", ""))
    elif option.name in NONE_IN_VLLM:  # An empty host has a meaning.
        keywords["type"] = _or_none(keywords["type"], ("None",))
    return keywords


def _or_none(parse: Callable[[str], object], words: tuple[str, ...]) -> Callable[[str], object]:
    """Extend a flag's parsing, so that these words ask for the default."""

    def parse_or_none(text: str) -> object:
        return None if text in words else parse(text)

    parse_or_none.__name__ = parse.__name__  # argparse names the type in its errors.
    return parse_or_none


def _json_or_shorthand(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
