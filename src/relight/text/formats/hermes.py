"""Hermes's format, which Qwen had up to Qwen3: `<tool_call>{"name": …, "arguments": …}</tool_call>`."""

from relight.text.formats.base import repeated
from relight.text.formats.json_calls import JsonCalls
from relight.text.formats.lark import Lark
from relight.text.formats.tool import Call, Tool

OPENER, CLOSER = "<tool_call>", "</tool_call>"


class Hermes(JsonCalls):
    markers = OPENER, CLOSER
    call_bounds = f"{OPENER}\n{{", CLOSER
    openers, closers = (OPENER,), (CLOSER,)

    def calls_grammar(self, lark: Lark, tools: tuple[Tool, ...], *, parallel: bool) -> str:
        call = lark.rule(f'"\\n" {self.call_grammar(lark, tools)} "\\n" {lark.fixed(CLOSER)}')
        return repeated(call, f'"\\n" {lark.fixed(OPENER)}', parallel=parallel)

    def write(self, calls: list[Call]) -> str:
        return "\n".join(f"{OPENER}\n{self.write_call(call)}\n{CLOSER}" for call in calls)


HERMES = Hermes()
