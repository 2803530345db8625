"""Turns the ways in which configs name modules into the patterns of rules."""

import re
from collections.abc import Iterable

from relight.core import checks

HEAD = r"(.*\.)?lm_head$"
PLAIN_NAME = re.compile(r"\w+(\.\w+){0,31}")  # a module's name, as opposed to a regular expression


def run_of_parts(pattern: str) -> str:
    return rf"(.*\.)?({pattern})(\.|$)"


def any_of(names: Iterable[str]) -> str:
    """Return a pattern that matches any of the plain `names`, and spells each common start of theirs only once.

    A config may list a thousand names, and a model have 30,000 matrices. A rule for each name would take a minute.
    """
    endings: dict[str, list[str]] = {}
    for name in sorted(names):
        first, dot, rest = name.partition(".")
        endings.setdefault(re.escape(first + dot), []).append(rest)
    choices = (start + any_of(rests) if any(rests) else start for start, rests in endings.items())
    return f"(?:{'|'.join(choices)})"


def regex(setting: str, pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        checks.refuse(setting, f"made of regular expressions ({error})", pattern)
    return pattern
