"""Finds what a `$ref` refers to, within one schema. Nothing is ever fetched."""

from typing import Any
from urllib.parse import urldefrag, urljoin

from relight.text.grammar.json_schema.base import UnenforceableError
from relight.text.json_pointer import follow_pointer, split_pointer


class References:
    def __init__(self, root: dict[str, Any]) -> None:
        self._named: dict[str, tuple[Any, str]] = {"": (root, "#")}  # a part and its path, by `$id` or `$anchor`
        self._bases: dict[int, str] = {}  # the address against which a part's `$ref` is resolved, by the part's id
        stack: list[tuple[Any, str, str]] = [(root, "#", "")]
        while stack:
            part, path, base = stack.pop()
            if isinstance(part, dict):
                base = self._note_names(part, path, base)
            children = part.items() if isinstance(part, dict) else enumerate(part)
            stack += [(each, child_path(path, key), base) for key, each in children if isinstance(each, dict | list)]

    def __contains__(self, part: dict[str, Any]) -> bool:
        return id(part) in self._bases

    def resolve(self, part: dict[str, Any]) -> tuple[Any, str]:
        """Return what a part's `$ref` refers to, with its path."""
        reference = part["$ref"]
        missing = UnenforceableError(f"{reference!r} is not a part of this schema")
        if part not in self:
            raise missing
        address = _join(self._bases[id(part)], reference)
        if address in self._named:
            return self._named[address]
        document, _, pointer = address.partition("#")
        try:
            root, path = self._named[document]
            target = follow_pointer(root, pointer)
        except LookupError:
            raise missing from None
        for name in split_pointer(pointer):
            path = child_path(path, name)
        return target, path

    def _note_names(self, part: dict[str, Any], path: str, base: str) -> str:
        """Take in the names that a part gives itself, and return the address of all that lies in it."""
        if isinstance(part.get("$id"), str):
            address = _join(base, part["$id"])
            self._named.setdefault(address.removesuffix("#"), (part, path))
            base = urldefrag(address).url
        if isinstance(part.get("$anchor"), str):
            self._named.setdefault(f"{base}#{part['$anchor']}", (part, path))
        if isinstance(part.get("$ref"), str):
            self._bases[id(part)] = base
        return base


def child_path(path: str, name: str | int) -> str:
    """Extend a JSON pointer."""
    return f"{path}/{str(name).replace('~', '~0').replace('/', '~1')}"


def _join(base: str, reference: str) -> str:
    return base + reference if reference.startswith("#") else urljoin(base, reference)
