"""The grammar of a tool's arguments in Gemma 4's syntax."""

import re

from relight.text.formats.bare_values import OBJECT_KEYWORDS
from relight.text.formats.lark import STRING_KEYWORDS, Lark, either
from relight.text.formats.tool import Schema, Tool, properties_of, required_of
from relight.text.grammar.json_schema.keywords import constraints_of
from relight.text.grammar.source import literal

QUOTE = '<|"|>'
MAX_VALUES = 500  # of one tool that are written in this syntax; a recursive schema has no end of them
MAX_DEPTH = 6
BARE_KEY = re.compile(r"[\w$.-]+")


class ValueGrammar:
    """Gives plain strings, arrays and objects the model's own syntax. Any other value is enforced as JSON."""

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark = lark
        self._tool = tool
        self._num_values = 0

    def arguments(self) -> str:
        schemas = self._tool.alternatives(self._tool.schema)
        own = self._own_syntax(schemas[0], depth=0) if len(schemas) == 1 else None
        return own or self._lark.json(self._tool)

    def _value(self, part: object, depth: int) -> str:
        self._num_values += 1
        schemas = self._tool.alternatives(part)
        if depth < MAX_DEPTH and self._num_values < MAX_VALUES:
            others = [schema for schema in schemas if schema.get("type") != "null"]
            if len(others) == 1 and (body := self._own_syntax(others[0], depth)):
                return self._lark.rule(body if len(schemas) == 1 else either([body, '"null"']))
        return self._lark.json(self._tool, part if isinstance(part, dict) else {})

    def _own_syntax(self, schema: Schema, depth: int) -> str | None:
        quote = self._lark.fixed(QUOTE)
        match {key: schema[key] for key in constraints_of(schema)}:
            case {"type": "string", **rest} if rest.keys() <= set(STRING_KEYWORDS):
                return f"{quote} {self._lark.string_until(QUOTE, self._tool, [schema])}"
            case {"type": "string", "enum": [*choices], **rest} if choices and not rest:
                if all(isinstance(choice, str) and choice for choice in choices):
                    return f"{quote} {either([*map(literal, choices)])} {quote}"
            case {"type": "array", "items": dict(items), **rest} if not rest:
                item = self._value(items, depth + 1)
                return f'"[" ({item} ("," {item})*)? "]"'
            case {"type": "object", "properties": dict(), **rest} if rest.keys() <= OBJECT_KEYWORDS:
                return self._object(schema, depth)
        return None

    def _object(self, schema: Schema, depth: int) -> str | None:
        """Match the members in the order of their keys, in which the chat template shows them."""
        properties, required = properties_of(schema), required_of(schema)
        is_open = not properties and schema.get("additionalProperties") is not False
        if is_open or not properties.keys() >= set(required) or not all(map(BARE_KEY.fullmatch, properties)):
            return None
        first = later = ""  # These match the members from the current one on: at the start, and after another.
        for name in sorted(properties, key=str.lower, reverse=True):
            if name not in required and not self._tool.alternatives(properties[name]):
                continue
            member = f"{literal(name + ':')} {self._value(properties[name], depth + 1)}"
            if name in required:
                first, later = f"{member} {later}", self._lark.rule(f'"," {member} {later}')
            else:
                first = self._lark.rule(f"{member} {later} | {first}" if first else f"({member})?")
                later = self._lark.rule(f'("," {member})? {later}')
        return f'"{{" {first} "}}"'
