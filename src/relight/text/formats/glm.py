"""GLM's format: `<tool_call>name<arg_key>…</arg_key><arg_value>…</arg_value></tool_call>`, in GLM-4.5 line by line."""

import re

from relight.text.formats.bare_values import parameters_grammar, typed_value, write_value
from relight.text.formats.base import repeated
from relight.text.formats.lark import Lark, either
from relight.text.formats.reader import MalformedError, Reader, Reading
from relight.text.formats.tool import Call, Tool
from relight.text.formats.unescaped import Sequel, UnescapedFormat
from relight.text.grammar.source import literal

OPENER, CLOSER = "<tool_call>", "</tool_call>"
KEY, END_KEY, VALUE, END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


class Glm(UnescapedFormat):
    markers = OPENER, CLOSER, KEY, END_KEY, VALUE, END_VALUE
    openers = (OPENER,)
    closer, string_starts = CLOSER, (VALUE,)
    call_bounds = KEY, CLOSER
    inner_call = OPENER, CLOSER
    next_parameter = re.compile(rf"{KEY}([^<]+){END_KEY}\s*{VALUE}")

    def __init__(self, gap: str) -> None:
        self._gap = gap

    def read_call(self, reader: Reader) -> Reading[Call]:
        name = yield from _read_tool_name(reader)
        values: dict[str, object] = {}
        while not (yield from reader.skip(CLOSER)):
            key = yield from _read_key(reader)
            if key in values:
                raise MalformedError
            text = yield from self.read_string(reader, END_VALUE)
            values[key] = typed_value(text, reader.tools.get(name), key)
        return self.checked_call(reader, name, values)

    def read_head(self, reader: Reader) -> Reading[str]:
        name = yield from _read_tool_name(reader)
        yield from self.read_sequel(reader)
        return name

    def read_sequel(self, reader: Reader) -> Reading[Sequel]:
        if (yield from reader.sees(CLOSER)):
            return "end"
        yield from _read_key(reader)
        return "more"

    def calls_grammar(self, lark: Lark, tools: tuple[Tool, ...], *, parallel: bool) -> str:
        def before_value(name: str) -> str:
            return f"{lark.fixed(self._gap + KEY)} {name} {lark.fixed(END_KEY + self._gap + VALUE)}"

        options = [
            f"{literal(each.name)} {parameters_grammar(lark, each, before_value, END_VALUE, '')}" for each in tools
        ]
        call = lark.rule(f"{either(options)} {lark.fixed(self._gap + CLOSER)}")
        return repeated(call, lark.fixed(self._gap + OPENER), parallel=parallel)

    def write(self, calls: list[Call]) -> str:
        parts = []
        for call in calls:
            parts.append(OPENER + call.name)
            for key, value in call.values.items():
                parts += [KEY + key + END_KEY, VALUE + write_value(value) + END_VALUE]
            parts.append(CLOSER)
        return self._gap.join(parts)

    def recognises(self, rendered: str, call: Call) -> bool:
        return f"{call.name}{self._gap}{KEY}" in rendered and super().recognises(rendered, call)


def _read_tool_name(reader: Reader) -> Reading[str]:
    yield from reader.expect(OPENER)
    return (yield from reader.read_name("<{ \n"))


def _read_key(reader: Reader) -> Reading[str]:
    yield from reader.expect(KEY)
    key = yield from reader.read_name("<")
    yield from reader.expect(END_KEY)
    yield from reader.expect(VALUE)
    return key


GLM45, GLM47 = Glm(gap="\n"), Glm(gap="")
