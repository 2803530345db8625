"""Converts the values that vLLM's options take into those of Relight's."""

import os
import re
from typing import Any

from relight.core import checks
from relight.core.options import LOG_LEVELS, NGRAM

LOG_LEVEL_SYNONYMS = {"NOTSET": "DEBUG", "WARN": "WARNING", "FATAL": "CRITICAL"}


def dtype(name: str, value: object) -> object:
    """Return the name of a type, which may be given as a `torch.dtype`."""
    return str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value


def drafter(name: str, value: object) -> object:
    """Return the name of a draft model, with a path as a string and `[ngram]` as `ngram`."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return NGRAM if value == f"[{NGRAM}]" else value


def log_level(name: str, value: object) -> str:
    level = checks.text(name, value).upper()
    level = LOG_LEVEL_SYNONYMS.get(level, level)
    if level not in LOG_LEVELS:
        checks.refuse(name, "one of " + ", ".join(LOG_LEVELS), value)
    return level


def positive_integer(name: str, text: str) -> int:
    """Parse the text of an environment variable."""
    return checks.integer(name, int(text) if re.fullmatch("[0-9]{1,18}", text) else text, 1)


def compilation_config(value: Any) -> object:
    """Expand a bare number, which stands for the key `mode`."""
    return {"mode": value} if re.fullmatch("[0-3]", str(value)) else value


def media_limit(value: Any) -> object:
    """Expand a bare number, which stands for the key `count`."""
    return value if isinstance(value, dict) else {"count": value}


def media_limits(value: Any) -> object:
    """Expand the shorthand of earlier releases, such as `image=0,video=0`."""
    if isinstance(value, str) and re.fullmatch(r"\w+=\d{1,9}(,\s*\w+=\d{1,9})*", value):
        return {kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", value)}
    return value
