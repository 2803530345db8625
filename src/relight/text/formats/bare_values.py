"""Values that are written with no quotes, so that only a parameter's schema tells `3` from `"3"`."""

import ast
import contextlib
import json
from collections.abc import Callable
from typing import Any

import msgspec

from relight.core.errors import InvalidRequestError
from relight.text.formats.json_values import dumps, loads
from relight.text.formats.lark import Lark, either
from relight.text.formats.reader import MalformedError
from relight.text.formats.tool import ANNOTATIONS, Schema, Tool, properties_of, required_of
from relight.text.grammar.source import literal

TYPE_NAMES = {
    str: "string", int: "integer", float: "number", msgspec.Raw: "number",
    bool: "boolean", type(None): "null", list: "array", dict: "object",
}  # fmt: skip
OBJECT_KEYWORDS = ANNOTATIONS | {"type", "properties", "required", "additionalProperties"}
# With one of these, a value is enforced as JSON, in which a string has quotes.
JSON_KEYWORDS = {"pattern", "format", "not", "allOf", "anyOf", "oneOf", "$ref", "if", "properties", "items"}


def write_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def typed_value(text: str, tool: Tool | None, name: str) -> Any:
    """Return the value that a text stands for. It is a string unless it reads as a type that the parameter allows."""
    schemas = _parameter_schemas(tool, name) if tool else [{}]
    types = {kind for schema in schemas for kind in _types_of(schema)}
    is_quoted = any(map(_needs_quotes, schemas))
    if types == {"string"} and not is_quoted:
        return text
    with contextlib.suppress(MalformedError):
        value = _parse(text)
        kind = TYPE_NAMES[type(value)]
        if kind == "string":
            return value if is_quoted else text
        if kind in types or (kind == "integer" and "number" in types) or "string" not in types:
            return value
    return text


def parameters_grammar(lark: Lark, tool: Tool, before: Callable[[str], str], end_marker: str, padding: str) -> str:
    """Match a tool's parameters in their order. `before` matches all that precedes a value, given the name's rule."""
    schema = tool.alternatives(tool.schema)[0]
    if tool.strict and (unknown := sorted(schema.keys() - OBJECT_KEYWORDS)):
        raise InvalidRequestError(
            f"the strict tool {tool.name!r} has `{unknown[0]}` beside its parameters, which this model's format "
            "cannot enforce; move it into a parameter, or leave out `strict`",
            "tools",
        )
    declared, required = properties_of(schema), required_of(schema)
    others = schema.get("additionalProperties", {})
    parts = []
    for name, part in (declared | {name: others for name in required if name not in declared}).items():
        value = _value_grammar(lark, tool, part, end_marker, padding)
        parts.append(f"({before(literal(name))} {value}){'' if name in required else '?'}")
    if not parts and others is not False:
        any_name = lark.terminal(r"/[\w.-]{1,64}/")
        parts.append(f"({before(any_name)} {_value_grammar(lark, tool, others, end_marker, padding)})*")
    return " ".join(parts)


def _value_grammar(lark: Lark, tool: Tool, part: object, end_marker: str, padding: str) -> str:
    """Match one value with the `padding` and the marker after it. A string that may be any text stands for all."""
    schemas, end = tool.alternatives(part), lark.fixed(padding + end_marker)
    bare = [schema for schema in schemas if "string" in _types_of(schema) and not _needs_quotes(schema)]
    for schema in bare:
        if "enum" not in schema and "const" not in schema:
            return lark.string_until(end_marker, schema, padding)
    options = [literal(write_value(value)) for schema in bare for value in _choices(schema)]
    if rest := [schema for schema in schemas if schema not in bare]:
        options.append(lark.json(tool, part if isinstance(part, dict) and not bare else {"anyOf": rest}))
    return f"{either(options)} {end}"


def _parameter_schemas(tool: Tool, name: str) -> list[Schema]:
    objects = tool.alternatives(tool.parameters)
    parts = [properties_of(each)[name] for each in objects if name in properties_of(each)]
    return [each for part in parts or [objects[0].get("additionalProperties")] for each in tool.alternatives(part)]


def _choices(schema: Schema) -> list[Any]:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) else []


def _types_of(schema: Schema) -> set[str]:
    if choices := _choices(schema):
        return {TYPE_NAMES[type(choice)] for choice in choices}
    if (kind := schema.get("type")) in list(TYPE_NAMES.values()):
        return {kind, "null"} if schema.get("nullable") else {kind}
    return set(TYPE_NAMES.values())


def _needs_quotes(schema: Schema) -> bool:
    return "string" in _types_of(schema) and not _choices(schema) and not JSON_KEYWORDS.isdisjoint(schema)


def _parse(text: str) -> Any:
    """Parse JSON, or else a Python literal, which is how some templates write `True` and nested objects."""
    try:
        value = loads(text)
    except MalformedError:
        try:
            value = ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise MalformedError from None
    return loads(dumps(value))
