"""The format of DeepSeek V3 and R1: a name and a fenced JSON object, between markers of their own."""

from relight.text.formats.base import TaggedFormat, repeated
from relight.text.formats.json_values import read_arguments
from relight.text.formats.lark import Lark, either
from relight.text.formats.reader import MalformedError, Reader, Reading
from relight.text.formats.tool import Call, Tool

# ruff: noqa: RUF001 - the bars in these tokens are full-width
CALLS_BEGIN, CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL_BEGIN, CALL_END, SEPARATOR = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"
TAIL = f"\n```{CALL_END}"


class DeepSeek(TaggedFormat):
    markers = CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEPARATOR
    openers = CALLS_BEGIN, CALL_BEGIN
    result_marker = "<｜tool▁output▁begin｜>"

    def read_call(self, reader: Reader) -> Reading[Call]:
        yield from reader.skip(CALLS_BEGIN)
        for marker in CALL_BEGIN, "function", SEPARATOR:
            yield from reader.expect(marker)
        name = yield from reader.read_name("\n")
        yield from reader.skip("```json", "```")
        arguments = yield from read_arguments(reader)
        if not (yield from reader.skip("```", or_cut=True)) and not (yield from reader.sees(CALL_END)):
            raise MalformedError
        yield from reader.skip(CALL_END, or_cut=True)
        yield from reader.skip(CALLS_END, or_cut=True)
        return Call(name, arguments)

    def calls_grammar(self, lark: Lark, tools: tuple[Tool, ...], *, parallel: bool) -> str:
        options = [f"{lark.fixed(_head(tool.name))} {lark.json(tool)}" for tool in tools]
        calls = repeated(lark.rule(f"{either(options)} {lark.fixed(TAIL)}"), '"\\n"', parallel=parallel)
        return f"{calls} {lark.fixed(CALLS_END)}"

    def write(self, calls: list[Call]) -> str:
        return CALLS_BEGIN + "\n".join(_head(call.name) + call.arguments + TAIL for call in calls) + CALLS_END


def _head(name: str) -> str:
    return f"{CALL_BEGIN}function{SEPARATOR}{name}\n```json\n"


DEEPSEEK = DeepSeek()
