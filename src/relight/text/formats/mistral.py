"""Mistral's formats: `[TOOL_CALLS] [{"name": …, "arguments": …}]`, and in newer models `[TOOL_CALLS]name[ARGS]{…}`."""

from relight.text.formats.base import repeated
from relight.text.formats.json_calls import JsonCalls
from relight.text.formats.json_values import read_arguments
from relight.text.formats.lark import Lark, either
from relight.text.formats.reader import Reader, Reading
from relight.text.formats.tool import Call, Tool
from relight.text.grammar.source import literal

OPENER, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class Mistral(JsonCalls):
    markers = OPENER, CALL_ID, ARGS
    openers, inner_openers = (OPENER,), ('{"name"',)
    has_short_ids = True

    def read_call(self, reader: Reader) -> Reading[Call]:
        """Read a call of either generation, since a template may be paired with a model of the other."""
        start = reader.at
        if not (yield from reader.skip(OPENER)) or (yield from reader.sees("[", "{")):
            reader.at = start
            return (yield from super().read_call(reader))
        name = yield from reader.read_name("[{")
        if (yield from reader.skip(CALL_ID)):
            yield from reader.read_name("[{")
        yield from reader.skip(ARGS)
        return Call(name, (yield from read_arguments(reader)))

    def calls_grammar(self, lark: Lark, tools: tuple[Tool, ...], *, parallel: bool) -> str:
        calls = repeated(self.call_grammar(lark, tools), '", "', parallel=parallel)
        return f'" "? "[" {calls} "]"'  # Tokenizers differ on whether a space follows a special token.

    def write(self, calls: list[Call]) -> str:
        return f"{OPENER}[{', '.join(map(self.write_call, calls))}]"

    def recognises(self, rendered: str, call: Call) -> bool:
        return (ARGS in rendered) == (ARGS in self.write([call])) and super().recognises(rendered, call)


class NewerMistral(Mistral):
    def calls_grammar(self, lark: Lark, tools: tuple[Tool, ...], *, parallel: bool) -> str:
        call = lark.rule(either([f"{literal(tool.name)} {lark.fixed(ARGS)} {lark.json(tool)}" for tool in tools]))
        return repeated(call, lark.fixed(OPENER), parallel=parallel)

    def write(self, calls: list[Call]) -> str:
        return "".join(f"{OPENER}{call.name}{ARGS}{call.arguments}" for call in calls)


MISTRAL, NEWER_MISTRAL = Mistral(), NewerMistral()
