"""Reads JSON as models write it, and makes arguments that any client can parse."""

import json
import re
from typing import Any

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
    """Parse JSON in whose strings a newline may be raw, and a backslash that escapes nothing stands for itself."""
    try:
        return json.loads(ESCAPE.sub(lambda match: match[1] or "\\\\", text), strict=False)
    except (ValueError, RecursionError):
        raise MalformedError from None


def dumps(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()  # A lone surrogate fails here.
    except (ValueError, TypeError, RecursionError):
        raise MalformedError from None


def checked_arguments(text: str) -> str:
    """Return an object's text as it is if that is valid JSON, which keeps every digit, and otherwise repaired."""
    if not isinstance(values := loads(text), dict):
        raise MalformedError
    repaired = dumps(values)
    try:
        json.loads(text)
    except ValueError:
        return repaired
    return text


def _skip_string(reader: Reader) -> Reading[None]:
    while (char := (yield from reader.search(QUOTE_OR_ESCAPE))) == "\\":
        reader.at += 1 + len((yield from reader.peek(1)))
    if not char:
        raise MalformedError
    reader.at += 1
