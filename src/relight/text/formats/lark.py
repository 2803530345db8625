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
from relight.text.grammar.schemas import prepare_schema
from relight.text.grammar.source import literal

MARKER = re.compile(r"(<[^<>]+>|\[[^][]+])")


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

    def string_until(self, marker: str, schema: Schema, padding: str = "") -> str:
        """Match a string that is not escaped, within its schema's bounds on length, and then `padding` and `marker`."""
        low, high = (schema.get(key) for key in ("minLength", "maxLength"))
        if not isinstance(low, int) and not isinstance(high, int):
            return self.text_until(marker)
        counts = f"{low if isinstance(low, int) else 0},{high if isinstance(high, int) else ''}"
        with_marker = f"/(?s:.*){regex_to_lark(re.escape(marker), '')}(?s:.*)/"
        bounded = self.terminal(f"/(?s:.{{{counts}}})/ & ~{with_marker}")
        return self.text_until(marker, self.terminal(f"{bounded} {literal(padding)}") if padding else bounded)

    def json(self, tool: Tool, part: Schema | None = None) -> str:
        """Match a tool's arguments as JSON, or the value that a part of its schema describes."""
        schema = tool.schema if part is None else tool.standalone(part, MAX_SOURCE_BYTES)
        prepared = prepare_schema(schema, strict=tool.strict, owner=f"the tool {reprlib.repr(tool.name)}")
        return self.rule(f"%json {json.dumps(prepared)}")

    def _add(self, rule: str) -> None:
        self.rules.append(rule)
        self._num_chars += len(rule)
        if self._num_chars > MAX_SOURCE_BYTES:
            raise InvalidRequestError(
                f"the grammar of these tools is over the limit of {MAX_SOURCE_BYTES} bytes", "tools"
            )


def either(options: list[str]) -> str:
    return f"({' | '.join(options)})"
