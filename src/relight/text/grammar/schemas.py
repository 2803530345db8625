"""Prepares a JSON schema for its place in a grammar, and refuses one that would fail once a reply is under way."""

import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from relight.core.grammar import MAX_OPTIONAL_PROPERTIES
from relight.text.grammar.json_schema.rewrite import OWNER
from relight.text.grammar.source import WHITESPACE, find_schemas, with_settings
from relight.text.json_pointer import follow_pointer

LENIENT = {"lenient": True, "coerce_one_of": True}

# The keywords under which a schema has further schemas: one or a list, and by name.
NESTING = "items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"
NESTING_BY_NAME = "properties", "patternProperties"


def prepare_schema(schema: dict[str, Any], *, strict: bool, owner: str | None = None) -> dict[str, Any]:
    """Return a schema for a frame's `%json`. Unless it is `strict`, what cannot be enforced will be passed over.

    This only adds settings, and looks at nothing below the top level. The checker's process rewrites the schema, under
    its limits and once for each frame. A refusal names the `owner`, such as "the tool 'search'".
    """
    prepared = with_settings(schema, {"whitespace_pattern": WHITESPACE} | ({} if strict else LENIENT))
    return prepared | {OWNER: owner} if owner else prepared


def check_schemas(grammar: str) -> None:
    """Raise a ValueError if a grammar in llguidance's format has an object with too many optional properties."""
    for root in _schemas_of(grammar):
        for path, schema in _reachable(root):
            count = _longest_optional_run(schema)
            if count > MAX_OPTIONAL_PROPERTIES:
                raise ValueError(
                    f"an object has {count} optional properties in a row, over the limit of {MAX_OPTIONAL_PROPERTIES}; "
                    f"list some under `required`, or move them into nested objects (at {path!r})"
                )


def _schemas_of(grammar: str) -> Iterator[Any]:
    """Yield the answer's schema, and those inside Lark grammars, as the tools' are."""
    for part in json.loads(grammar)["grammars"]:
        if "json_schema" in part:
            yield part["json_schema"]
        yield from (schema for schema, _, _ in find_schemas(part.get("lark_grammar", "")))


def _reachable(root: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each part of a schema that a reply can reach, with its path."""
    stack: list[tuple[str, Any]] = [("#", root)]
    seen: set[int] = set()
    while stack:
        path, schema = stack.pop()
        if isinstance(schema, list):
            stack += [(f"{path}/{index}", each) for index, each in enumerate(schema)]
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield path, schema
        stack += [(f"{path}/{keyword}", schema[keyword]) for keyword in NESTING if keyword in schema]
        for keyword in NESTING_BY_NAME:
            if isinstance(schema.get(keyword), dict):
                stack += [(f"{path}/{keyword}/{name}", each) for name, each in schema[keyword].items()]
        reference = schema.get("$ref")
        if isinstance(reference, str) and reference.startswith("#/"):
            with suppress(LookupError):
                stack.append((reference, follow_pointer(root, reference[1:])))


def _longest_optional_run(schema: dict[str, Any]) -> int:
    """Count the properties that may come next at worst. A reply has them in the schema's order."""
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, dict):
        return 0
    names = {name for name in required if isinstance(name, str)} if isinstance(required, list) else set()
    runs = itertools.groupby(properties, names.__contains__)
    return max((len(list(run)) for is_required, run in runs if not is_required), default=0)
