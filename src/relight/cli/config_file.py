"""`--config FILE`: flags in YAML. Those on the command line win."""

import argparse
import json
from pathlib import Path
from typing import Any

from relight.core.errors import StartupError, brief
from relight.core.options import NGRAM

MAX_BYTES = 2**20
SWITCHES = dict.fromkeys(["true", "yes", "on"], True) | dict.fromkeys(["false", "no", "off"], False)


def read_flags(file: Path, parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse a config file's flags. Each value goes through `parser`, as if it had been typed."""
    found, parser.exit_on_error = argparse.Namespace(), False
    try:
        for line, key, value in _entries(file):
            name, dot, inner_key = key.lstrip("-").partition(".")
            flag = "--" + name.replace("_", "-")
            try:
                if flag == "--config" or not (action := parser._option_string_actions.get(flag)):
                    raise argparse.ArgumentError(None, f"there is no option {key!r}")
                if value is not None:
                    words = [_assignment(f"{flag}.{inner_key}", value)] if dot else _words(flag, action, value)
                    found = parser.parse_args(words, found)
            except (argparse.ArgumentError, TypeError, ValueError) as error:
                raise StartupError(f"{file}, line {line}: {error}") from None
    finally:
        parser.exit_on_error = True
    return found


def _words(flag: str, action: argparse.Action, value: Any) -> list[str]:
    if action.nargs == 0:
        if not isinstance(action, argparse.BooleanOptionalAction) or (on := SWITCHES.get(str(value).lower())) is None:
            raise ValueError(f"{flag[2:]} must be true or false")
        return [action.option_strings[on == flag.startswith("--no-")]]
    if action.nargs == "?" and str(value).lower() in SWITCHES:
        return [flag] if SWITCHES[value.lower()] else []
    if action.metavar == "VALUE" and value == [NGRAM]:  # YAML takes the name `[ngram]` for a list.
        value = NGRAM
    if not isinstance(value, str) and action.metavar != "JSON" and (action.nargs, type(value)) != ("+", list):
        raise ValueError(f"{flag[2:]} cannot be a {'list' if isinstance(value, list) else 'mapping'}")
    return [_assignment(flag, value)]


def _assignment(flag: str, value: object) -> str:
    return f"{flag}={value if isinstance(value, str) else json.dumps(value)}"


def _entries(file: Path) -> list[tuple[int, str, Any]]:
    """Return the line number, key and value of each entry of a config file."""
    import yaml

    class JsonLoader(yaml.SafeLoader):
        """Reads as text what JSON has no type for, such as a date."""

    for kind in "timestamp", "value":
        JsonLoader.add_constructor(f"tag:yaml.org,2002:{kind}", lambda _, node: node.value)
    try:
        with file.expanduser().open("rb") as opened:
            content = opened.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise StartupError(f"{file} is over the limit of {MAX_BYTES} bytes for a config file")
        # From bytes, PyYAML heeds a byte-order mark. Its types would make 1.10 a float, 0123 an octal and `no` false.
        written, typed = yaml.load(content, yaml.BaseLoader), yaml.load(content, JsonLoader)
        if typed is None:
            return []
        root: Any = yaml.compose(content)  # Only nodes know their lines.
        if not isinstance(typed, dict):
            raise StartupError(f"{file}, line {root.start_mark.line + 1}: each line must be `option: value`")
        lines = {key.value: key.start_mark.line + 1 for key, _ in root.value}
        return [(lines[key], key, _value(text, typed.get(key))) for key, text in written.items()]
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise StartupError(f"{file}{where}: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise StartupError(f"{file}, byte {error.position}: {error.reason}; save it as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise (
            error if isinstance(error, StartupError) else StartupError(f"cannot read {file}: {brief(error)}")
        ) from None


def _value(written: Any, typed: Any) -> Any:
    """Keep a scalar as it was written, also in a list. Only a null and what is within a mapping have YAML's types."""
    if isinstance(written, list) and isinstance(typed, list):
        return [text if isinstance(text, str) else item for text, item in zip(written, typed, strict=True)]
    return written if isinstance(written, str) and typed is not None else typed
