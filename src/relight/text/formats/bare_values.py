"""Values that are written with no quotes, so that only a parameter's schema tells `3` from `"3"`."""

import ast
import contextlib
import json
import re
import reprlib
from collections.abc import Callable
from typing import Any

import msgspec

from relight.core.errors import InvalidRequestError
from relight.text.formats.json_values import dumps, loads
from relight.text.formats.lark import STRING_KEYWORDS, Lark, either
from relight.text.formats.reader import MalformedError
from relight.text.formats.tool import Schema, Tool, properties_of, required_of
from relight.text.grammar.json_schema.keywords import constraints_of
from relight.text.grammar.source import literal

TYPE_NAMES = {
    str: "string", int: "integer", float: "number", msgspec.Raw: "number",
    bool: "boolean", type(None): "null", list: "array", dict: "object",
}  # fmt: skip
OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
COMBINING_KEYWORDS = {"not", "allOf", "anyOf", "oneOf", "if", "$ref"}
PYTHON_LITERAL = re.compile(r"(True|False|None)$|[\[{]")
# How JSON of each type begins.
FIRST_CHARACTERS = {"integer": r"0-9\-", "number": r"0-9\-", "array": r"\[", "object": r"\{"}


def write_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def typed_value(text: str, tool: Tool | None, name: str) -> Any:
    """Return the value that a text stands for. It is a string unless it reads as a type that the parameter allows."""
    schemas = _parameter_schemas(tool, name) if tool else []
    types = {kind for schema in schemas or [{}] for kind in _types_of(schema)}
    if types != {"string"}:
        with contextlib.suppress(MalformedError):
            value = _parse(text.strip())
            kind = TYPE_NAMES[type(value)]
            is_allowed = kind in types or (kind == "integer" and "number" in types)
            if kind != "string" and (is_allowed or "string" not in types):
                return value
    return text


def parameters_grammar(lark: Lark, tool: Tool, before: Callable[[str], str], end_marker: str, padding: str) -> str:
    """Match a tool's parameters in their order. `before` matches all that precedes a value, given the name's rule."""

    def parameter(name: str, part: object) -> str:
        return f"({before(name)} {_value_grammar(lark, tool, part, end_marker, padding)})"

    options, schemas = [], tool.alternatives(tool.schema) or [{}]
    _refuse_if_strict(tool, constraints_of(schemas[0] if len(schemas) == 1 else tool.schema) - OBJECT_KEYWORDS)
    for schema in schemas:
        declared, required = properties_of(schema), required_of(schema)
        others = schema.get("additionalProperties", {})
        parts = [
            parameter(literal(name), part) + ("" if name in required else "?")
            for name, part in (declared | {name: others for name in required if name not in declared}).items()
            if name in required or tool.alternatives(part)
        ]
        if not parts and tool.alternatives(others):
            parts.append(parameter(lark.terminal(r"/[\w.-]{1,64}/"), others) + "*")
        options.append(" ".join(parts) or '""')
    return either(options)


def _value_grammar(lark: Lark, tool: Tool, part: object, end_marker: str, padding: str) -> str:
    """Match one value, with the `padding` and the marker after it."""
    texts, fixed, others = [], [], []
    for schema in tool.alternatives(part):
        is_about_other_types = "type" not in schema and constraints_of(schema) - {"enum", "const", *STRING_KEYWORDS}
        if is_about_other_types or "string" not in _types_of(schema):
            others.append(schema)
        elif choices := _choices(schema):
            fixed += [literal(write_value(choice)) for choice in choices]
        else:
            _refuse_if_strict(tool, constraints_of(schema) & COMBINING_KEYWORDS)
            texts.append(schema)
    if not texts:
        if others or not fixed:
            fixed.append(lark.json(tool, part if isinstance(part, dict) and not fixed else {"anyOf": others}))
        return f"{either(fixed)} {lark.fixed(padding + end_marker)}"
    # The lexer cannot tell a text from JSON that begins alike, and a text that reads as JSON is taken for that.
    is_free = any(not schema.keys() & STRING_KEYWORDS for schema in texts)
    if is_free:
        fixed, others = [], [schema for schema in others if constraints_of(schema) != {"type"}]
    firsts = "".join(FIRST_CHARACTERS.get(kind, "") for schema in others for kind in sorted(_types_of(schema)))
    text = lark.string_until(end_marker, tool, texts, padding, never=firsts and rf"\s*[{firsts}]")
    if others:
        fixed.append(lark.json(tool, {"anyOf": others}))
    return either([text, f"{either(fixed)} {lark.fixed(padding + end_marker)}"]) if fixed else text


def _refuse_if_strict(tool: Tool, keywords: set[str]) -> None:
    if tool.strict and keywords:
        raise InvalidRequestError(
            f"the strict tool {reprlib.repr(tool.name)} has `{min(keywords)}` beside its parameters or on a string, "
            "where this model's format cannot enforce it; leave it out, or leave out `strict`",
            "tools",
        )


def _parameter_schemas(tool: Tool, name: str) -> list[Schema]:
    combined = tool.parameters.get("allOf")
    roots = [tool.parameters, *(combined[:16] if isinstance(combined, list) else ())]
    objects = [each for root in roots for each in tool.alternatives(root)]
    parts = [properties_of(each)[name] for each in objects if name in properties_of(each)]
    return [each for part in parts or [tool.parameters.get("additionalProperties")] for each in tool.alternatives(part)]


def _choices(schema: Schema) -> list[Any]:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) else []


def _types_of(schema: Schema) -> set[str]:
    if choices := _choices(schema):
        return {TYPE_NAMES[type(choice)] for choice in choices}
    if (kind := schema.get("type")) in list(TYPE_NAMES.values()):
        return {kind, "null"} if schema.get("nullable") else {kind}
    return set(TYPE_NAMES.values())


def _parse(text: str) -> Any:
    """Parse JSON, or else a Python literal, which is how some templates write `True` and nested objects."""
    try:
        value = loads(text)
    except MalformedError:
        if not PYTHON_LITERAL.match(text):
            raise
        try:
            value = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise MalformedError from None
    return loads(dumps(value))
