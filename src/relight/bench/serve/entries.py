"""Reads a data set's file, a JSON array or JSON Lines, however an editor or a shell saved it."""

import json
import re
from pathlib import Path
from typing import Any

from relight.core.errors import StartupError, brief

LINE_END = re.compile(r"\r\n?|\n")  # `splitlines` would also split at U+2028, which may stand in a JSON string
BLANK = "\ufeff \t\r\n"  # files that were joined have a byte-order mark at each seam


def read_entries(file: str) -> list[tuple[str, Any]]:
    """Each entry, after the words that name its place in a message."""
    text = _read_text(file)
    if re.match(rf"[{BLANK}]*\[", text):
        entries = [(f"{file}, entry {number}", entry) for number, entry in enumerate(_parse(text, file, 1), 1)]
    else:
        lines = [(number, line) for number, line in enumerate(LINE_END.split(text), 1) if line.strip(BLANK)]
        entries = [(f"{file}, line {number}", _parse(line, file, number)) for number, line in lines]
    if not entries:
        raise StartupError(f"{file} has no entries")
    return entries


def mended(text: str) -> str:
    """Scraped text can hold half of a surrogate pair, which no tokenizer takes. It becomes U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _read_text(file: str) -> str:
    try:
        data = Path(file).expanduser().read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from None
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(LINE_END.findall(error.object[: error.start].decode(encoding, "replace"))) + 1
        raise StartupError(f"{file}, line {line}: not {error.encoding.upper()} text; save it as UTF-8") from None


def _parse(text: str, file: str, first_line: int) -> Any:
    try:
        return json.loads(text.lstrip("\ufeff"), strict=False)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise StartupError(f"{file}, {place}: not JSON ({error.msg.removesuffix(' at')})") from None
    except (ValueError, RecursionError) as error:  # a number or a nesting beyond Python's limits
        raise StartupError(f"{file}, line {first_line}: {brief(error)}") from None
