"""Reads JSON as models write it, and makes arguments that any client can parse."""

import json
import re
from typing import Any, NoReturn

import msgspec

from relight.text.formats.reader import MalformedError, Reader, Reading

STRUCTURE = re.compile(r"[^\s\w.,:+-]")
NOT_IN_A_WORD = re.compile(r"[^\w.+-]")
QUOTE_OR_ESCAPE = re.compile(r'["\\]')
ESCAPE = re.compile(r'(\\["\\/bfnrt]|\\u[0-9A-Fa-f]{4})|\\')


def read_json(reader: Reader) -> Reading[str]:
    """Take one JSON value, and return its text. Only its brackets and quotes are checked."""
    yield from reader.skip_space()
    start, depth = reader.at, 0
    if not (yield from reader.sees("{", "[", '"')):
        yield from reader.search(NOT_IN_A_WORD)
        return reader.text[start : reader.at]
    while depth or reader.at == start:
        char = yield from reader.search(STRUCTURE)
        if not char or char not in '{}[]"':
            raise MalformedError
        reader.at += 1
        depth += (char in "{[") - (char in "}]")
        if char == '"':
            yield from _skip_string(reader)
    return reader.text[start : reader.at]


def read_arguments(reader: Reader) -> Reading[str]:
    return checked_arguments((yield from read_json(reader)))


def loads(text: str) -> Any:
    """Parse JSON in whose strings a newline may be raw, and a backslash that escapes nothing stands for itself.

    A float stays as its text, in a `msgspec.Raw`, so that it keeps every digit.
    """
    try:
        escaped = ESCAPE.sub(lambda match: match[1] or "\\\\", text)
        return json.loads(escaped, strict=False, parse_float=msgspec.Raw, parse_constant=_refuse)
    except (ValueError, RecursionError):
        raise MalformedError from None


def dumps(value: object) -> str:
    try:
        return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
    except (ValueError, TypeError, RecursionError):  # such as for a lone surrogate
        raise MalformedError from None


def checked_arguments(text: str) -> str:
    """Return an object's text as valid JSON."""
    if not isinstance(values := loads(text), dict):
        raise MalformedError
    return dumps(values)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _skip_string(reader: Reader) -> Reading[None]:
    while (char := (yield from reader.search(QUOTE_OR_ESCAPE))) == "\\":
        reader.at += 1 + len((yield from reader.peek(1)))
    if not char:
        raise MalformedError
    reader.at += 1
