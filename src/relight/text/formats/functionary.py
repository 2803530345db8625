"""The format of Functionary 3.1: `<function=name>{…}</function>`."""

from relight.text.formats.base import TaggedFormat, repeated
from relight.text.formats.json_values import read_arguments
from relight.text.formats.lark import Lark, either
from relight.text.formats.reader import MalformedError, Reader, Reading
from relight.text.formats.tool import Call, Tool
from relight.text.grammar.source import literal

OPENER, CLOSER = "<function=", "</function>"


class Functionary(TaggedFormat):
    markers = OPENER, CLOSER
    openers = (OPENER,)

    def read_call(self, reader: Reader) -> Reading[Call]:
        yield from reader.expect(OPENER)
        name = yield from reader.read_name(">")
        yield from reader.expect(">")
        arguments = yield from read_arguments(reader)
        if not (yield from reader.skip(CLOSER, or_cut=True)):
            raise MalformedError
        return Call(name, arguments)

    def calls_grammar(self, lark: Lark, tools: tuple[Tool, ...], *, parallel: bool) -> str:
        options = [f"{literal(tool.name + '>')} {lark.json(tool)}" for tool in tools]
        return repeated(lark.rule(f"{either(options)} {lark.fixed(CLOSER)}"), lark.fixed(OPENER), parallel=parallel)

    def write(self, calls: list[Call]) -> str:
        return "".join(f"{OPENER}{call.name}>{call.arguments}{CLOSER}" for call in calls)


FUNCTIONARY = Functionary()
