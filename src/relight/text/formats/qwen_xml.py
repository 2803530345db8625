"""The format of Qwen3-Coder, Qwen3.5 and later, and Nemotron: `<function=name>` and `<parameter=name>` elements."""

import re

from relight.text.formats.bare_values import parameters_grammar, typed_value, write_value
from relight.text.formats.base import repeated
from relight.text.formats.lark import Lark, either
from relight.text.formats.reader import MalformedError, Reader, Reading
from relight.text.formats.tool import Call, Tool
from relight.text.formats.unescaped import Sequel, UnescapedFormat
from relight.text.grammar.source import literal

OPENER, CLOSER = "<tool_call>", "</tool_call>"
FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"


class QwenXml(UnescapedFormat):
    markers = OPENER, CLOSER
    openers = OPENER, FUNCTION  # Qwen3-Coder often leaves the outer element out.
    closer, string_starts = CLOSER, (PARAMETER,)
    call_bounds = FUNCTION, END_FUNCTION
    inner_call = FUNCTION, END_FUNCTION
    next_parameter = re.compile(rf"\n{PARAMETER}([^>\n]+)>\n")

    def read_call(self, reader: Reader) -> Reading[Call]:
        is_marked = yield from reader.skip(OPENER)
        name = yield from _read_tag(reader, FUNCTION)
        values: dict[str, object] = {}
        if not is_marked and name not in reader.tools:
            raise MalformedError
        while not (yield from reader.skip(END_FUNCTION)):
            key = yield from _read_tag(reader, PARAMETER)
            if key in values:
                raise MalformedError
            text = yield from self.read_string(reader, END_PARAMETER)
            values[key] = typed_value(text.removeprefix("\n").removesuffix("\n"), reader.tools.get(name), key)
        yield from reader.skip(CLOSER, or_cut=True)
        return self.checked_call(reader, name, values)

    def read_head(self, reader: Reader) -> Reading[str]:
        name = yield from _read_tag(reader, FUNCTION)
        yield from reader.expect(PARAMETER, END_FUNCTION)
        return name

    def read_sequel(self, reader: Reader) -> Reading[Sequel]:
        if (yield from reader.skip(END_FUNCTION)):
            return "end"
        yield from _read_tag(reader, PARAMETER)
        return "more"

    def calls_grammar(self, lark: Lark, tools: tuple[Tool, ...], *, parallel: bool) -> str:
        def before_value(name: str) -> str:
            return f'"\\n{PARAMETER}" {name} ">\\n"'

        options = []
        for tool in tools:
            parameters = parameters_grammar(lark, tool, before_value, END_PARAMETER, padding="\n")
            options.append(f"{literal(tool.name + '>')} {parameters}")
        call = lark.rule(f'"\\n{FUNCTION}" {either(options)} "\\n{END_FUNCTION}\\n" {lark.fixed(CLOSER)}')
        return repeated(call, f'"\\n" {lark.fixed(OPENER)}', parallel=parallel)

    def write(self, calls: list[Call]) -> str:
        lines = []
        for call in calls:
            lines += [OPENER, f"{FUNCTION}{call.name}>"]
            for key, value in call.values.items():
                lines += [f"{PARAMETER}{key}>", write_value(value), END_PARAMETER]
            lines += [END_FUNCTION, CLOSER]
        return "\n".join(lines)


def _read_tag(reader: Reader, start: str) -> Reading[str]:
    yield from reader.expect(start)
    name = yield from reader.read_name(">")
    yield from reader.expect(">")
    return name


QWEN_XML = QwenXml()
