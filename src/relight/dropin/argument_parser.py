"""A parser that takes flags in all the ways in which vLLM's does."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.core.flags import count

DOTTED = re.compile(r"(?P<flag>--?[A-Za-z][\w-]*)\.(?P<keys>[^=\s]*?)(?P<appends>\+?)(?:=(?P<value>.*))?", re.S)


class DottedFlag(NamedTuple):
    action: argparse.Action
    keys: list[str]
    value: object
    appends: bool


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Takes `--max_model_len` for `--max-model-len`, and one key of a flag's JSON object.

    `--speculative-config.method ngram` sets one key, and `-cc.custom_ops+ a,b` adds to a list. A flag takes keys if its
    metavar is `JSON`. There are no abbreviations, since a new flag would break them.
    """

    def __init__(self, *args: Any, **settings: Any) -> None:
        settings.setdefault("allow_abbrev", False)
        super().__init__(*args, **settings)

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        words = list(sys.argv[1:] if args is None else args)
        end = words.index("--") if "--" in words else len(words)
        try:
            plain, dotted = self._split_off_keys([self._respelled(word) for word in words[:end]])
            namespace, unknown = super().parse_known_args(plain + words[end:], namespace)
            for flag in dotted:
                _set_key(namespace, flag)
        except argparse.ArgumentError as error:
            if not self.exit_on_error:
                raise
            self.error(str(error))
        return namespace, unknown

    def _respelled(self, word: str) -> str:
        if word.startswith("--help="):  # vLLM shows a part of its help for this.
            return "--help"
        flag = re.match(r"--[\w-]+(?=[=.]|$)", word)
        if not flag or flag[0].replace("_", "-") not in self._option_string_actions:
            return word
        return flag[0].replace("_", "-") + word[flag.end() :]

    def _split_off_keys(self, words: list[str]) -> tuple[list[str], list[DottedFlag]]:
        """Separate the dotted flags of this parser, with their values, from the other words."""
        plain, dotted, remaining = [], [], iter(words)
        for word in remaining:
            match = DOTTED.fullmatch(re.sub(r"^-O\.", "-cc.", word))  # Earlier releases took the keys after -O.
            action = self._option_string_actions.get(match["flag"]) if match else None
            if not match or not action:
                plain.append(word)
                continue
            keys = match["keys"].split(".")
            if action.metavar != "JSON":
                raise argparse.ArgumentError(action, f"it is not a JSON object, so it has no key {keys[0]!r}")
            if not all(keys):
                raise argparse.ArgumentError(action, f"{word!r} has an empty key")
            text = next(remaining, None) if match["value"] is None else match["value"]
            if text is None or (match["value"] is None and text.startswith("--")):
                raise argparse.ArgumentError(action, f"the key {match['keys']!r} needs a value")
            value = text.split(",") if match["appends"] else _value_of(text)
            dotted.append(DottedFlag(action, keys, value, bool(match["appends"])))
        return plain, dotted


def _value_of(text: str) -> object:
    """Read a key's value as a count such as `8k`, or as JSON, or else as a string."""
    is_count = re.fullmatch(r"\d+(\.\d+)?[kmgKMG]", text)
    try:
        return count(text) if is_count else json.loads(text)
    except (ValueError, RecursionError, argparse.ArgumentTypeError):
        return text


def _set_key(namespace: argparse.Namespace, flag: DottedFlag) -> None:
    """Add a key to the object that the flag has so far."""
    try:
        config = checks.json_object("it", getattr(namespace, flag.action.dest, None) or {})
    except InvalidRequestError as error:
        raise argparse.ArgumentError(flag.action, str(error)) from None
    *outer_keys, key = flag.keys
    inner = config
    for outer in outer_keys:
        inner = inner.setdefault(outer, {})
        if not isinstance(inner, dict):
            raise argparse.ArgumentError(flag.action, f"its key {outer!r} is given both a value and keys")
    if flag.appends and isinstance(inner.get(key), list):
        inner[key] += flag.value
    else:
        inner[key] = flag.value
    setattr(namespace, flag.action.dest, config)
