"""Writes a grammar in llguidance's Lark."""

import itertools
import json
import re
import reprlib
from collections.abc import Mapping

from llguidance import regex_to_lark

from relight.core.errors import InvalidRequestError
from relight.text.formats.tool import Schema, Tool
from relight.text.grammar.checker import MAX_SOURCE_BYTES
from relight.text.grammar.json_schema.strings import PATTERN_KEYWORDS
from relight.text.grammar.schemas import prepare_schema
from relight.text.grammar.source import BARE_STRING, literal

MARKER = re.compile(r"(<[^<>]+>|\[[^][]+])")

STRING_KEYWORDS = "minLength", "maxLength", *PATTERN_KEYWORDS


class Lark:
    """A list of rules. `TEXT` matches any text, and `@answer` is the answer that the request asks for."""

    def __init__(self, added_ids: Mapping[str, int]) -> None:
        self.rules = ["TEXT: /(?s:.*)/"]
        self._added_ids = added_ids
        self._num_chars = 0
        self._names: dict[tuple[str, str], str] = {}

    def rule(self, body: str, attributes: str = "") -> str:
        """Return the name of a rule with this body. Equal bodies share one, which keeps the lexer small."""
        if (body, attributes) not in self._names:
            name = self._names[body, attributes] = f"rule{len(self.rules)}"
            self._add(f"{name}{attributes}: {body}")
        return self._names[body, attributes]

    def terminal(self, body: str) -> str:
        name = f"TERMINAL{len(self.rules)}"
        self._add(f"{name}: {body}")
        return name

    def fixed(self, text: str) -> str:
        """Match a text. A marker in it that is a token may also be spelled out, as a parser cannot tell."""
        parts = []
        for is_token, run in itertools.groupby(filter(None, MARKER.split(text)), self._added_ids.__contains__):
            if is_token:
                parts += [f"({literal(token)} | <[{self._added_ids[token]}]>)" for token in run]
            else:
                parts.append(literal("".join(run)))
        return " ".join(parts)

    def text_until(self, marker: str, text: str = "TEXT") -> str:
        """Match the terminal `text` and then `marker`, at its first occurrence."""
        spelled = self.rule(f"{text} {literal(marker)}", "[lazy]")
        return self.rule(f"{spelled} | {text} <[{self._added_ids[marker]}]>") if marker in self._added_ids else spelled

    def without(self, *markers: str, text: str = "TEXT") -> str:
        """Return a terminal for those matches of `text` that hold none of the markers."""
        any_marker = regex_to_lark("|".join(map(re.escape, markers)), "")
        return self.terminal(f"({text}) & ~/(?s:.*)({any_marker})(?s:.*)/") if markers else text

    def string_until(self, marker: str, tool: Tool, schemas: list[Schema], padding: str = "", never: str = "") -> str:
        """Match a string of any of these schemas with nothing escaped, and then `padding` and `marker`.

        It does not start with a match of the regex `never`.
        """
        options = []
        for schema in schemas:
            limits = {key: schema[key] for key in STRING_KEYWORDS if key in schema}
            if not limits and not never:
                return self.text_until(marker)
            options.append(self.terminal(_directive(tool, limits | {"type": "string", BARE_STRING: True})))
        text = either(options) + (f" & ~/{never}(?s:.*)/" if never else "")
        padded = self.terminal(f"{self.without(marker, text=text)} {literal(padding) if padding else ''}")
        return self.text_until(marker, padded)

    def json(self, tool: Tool, part: Schema | None = None) -> str:
        """Match a tool's arguments as JSON, or the value that a part of its schema describes."""
        return self.rule(_directive(tool, tool.schema if part is None else tool.standalone(part, MAX_SOURCE_BYTES)))

    def _add(self, rule: str) -> None:
        self.rules.append(rule)
        self._num_chars += len(rule)
        if self._num_chars > MAX_SOURCE_BYTES:
            raise InvalidRequestError(
                f"the grammar of these tools is over the limit of {MAX_SOURCE_BYTES} bytes", "tools"
            )


def _directive(tool: Tool, schema: Schema) -> str:
    prepared = prepare_schema(schema, strict=tool.strict, owner=f"the tool {reprlib.repr(tool.name)}")
    return f"%json {json.dumps(prepared)}"


def either(options: list[str]) -> str:
    return f"({' | '.join(options)})"
