"""Reads vLLM's environment variables."""

import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from relight.core.errors import InvalidRequestError, StartupError
from relight.dropin.rules import Rule, Translation, listed
from relight.dropin.table import SERVER_VARIABLES, VARIABLES

PREFIX = "VLLM_"
HUB_VARIABLES = "VLLM_USE_MODELSCOPE", "VLLM_MODEL_REDIRECT_PATH"  # They mean nothing for a model that is a folder.


class Variables(NamedTuple):
    defaults: dict[str, Any]  # for Relight's own options
    notices: list[str]


def read_engine_variables(model: str) -> Variables:
    """Read every variable but the server's. One that has no rule is named in a notice, and its value never is."""
    is_folder = os.path.isdir(os.path.expanduser(model))
    names = [name for name in _set_names() if not rule_for(name, SERVER_VARIABLES)]
    found = _read([name for name in names if not (is_folder and name in HUB_VARIABLES)], VARIABLES)
    if unknown := [name for name in names if not rule_for(name, VARIABLES)]:
        shown = [name if name.isprintable() else ascii(name) for name in unknown]
        found.notices.append(f"Relight does not read {listed(shown)}")
    return found


def read_server_variables() -> Variables:
    return _read(_set_names(), SERVER_VARIABLES)


def rule_for(name: str, table: Mapping[str, Rule]) -> Rule | None:
    matching = (rule for pattern, rule in table.items() if fnmatchcase(name, PREFIX + pattern))
    return next(matching, None)


def _set_names() -> list[str]:
    return sorted(name for name, value in os.environ.items() if name.startswith(PREFIX) and value.strip())


def _read(names: list[str], table: Mapping[str, Rule]) -> Variables:
    translation = Translation({}, ())
    try:
        for name in names:
            if rule := rule_for(name, table):
                rule.apply(translation, name, os.environ[name].strip().lower())
    except InvalidRequestError as error:
        raise StartupError(str(error)) from None
    return Variables(translation.options, translation.notices)
