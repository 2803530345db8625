"""Follows the JSON pointer in a `$ref` to the part of a schema that it names, as RFC 6901 defines it."""

import re
from typing import Any
from urllib.parse import unquote

INDEX = re.compile(r"0|[1-9][0-9]{0,17}")


def split_pointer(fragment: str) -> list[str]:
    """Return the keys and indices in the text after a reference's `#`. Raise a `LookupError` if it is no pointer."""
    start, *steps = unquote(fragment).split("/")
    if start:
        raise LookupError(f"{fragment!r} is not a JSON pointer")
    return [step.replace("~1", "/").replace("~0", "~") for step in steps]


def follow_pointer(root: Any, fragment: str, max_items: int | None = None) -> Any:
    """Return the part of `root` that the text after a reference's `#` names, or raise a `LookupError`.

    With `max_items`, only the first so many items of each list can be named.
    """
    part = root
    for step in split_pointer(fragment):
        if isinstance(part, dict):
            part = part[step]
        elif isinstance(part, list) and INDEX.fullmatch(step) and (max_items is None or int(step) < max_items):
            part = part[int(step)]
        else:
            raise LookupError(f"{fragment!r} names nothing at {step!r}")
    return part
