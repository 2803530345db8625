"""Phi-4-mini's format: a JSON list of calls within `<|tool_call|>`, or after `functools` if it is told so."""

from relight.text.formats.base import repeated
from relight.text.formats.json_calls import JsonCalls
from relight.text.formats.lark import Lark
from relight.text.formats.tool import Call, Tool

OPENER, CLOSER, WORD = "<|tool_call|>", "<|/tool_call|>", "functools"


class Phi4Mini(JsonCalls):
    markers = OPENER, CLOSER
    inner_openers, closers = ('{"name"',), (CLOSER,)

    def __init__(self, *, is_tagged: bool) -> None:
        self.openers = (OPENER, f"{WORD}[") if is_tagged else (f"{WORD}[", OPENER)
        self._before, self._after = ("[", f"]{CLOSER}") if is_tagged else ("", "]")

    def calls_grammar(self, lark: Lark, tools: tuple[Tool, ...], *, parallel: bool) -> str:
        calls = repeated(self.call_grammar(lark, tools), '", "', parallel=parallel)
        return f"{lark.fixed(self._before)} {calls} {lark.fixed(self._after)}"

    def write(self, calls: list[Call]) -> str:
        return self.openers[0] + self._before + ", ".join(map(self.write_call, calls)) + self._after

    def recognises(self, rendered: str, call: Call) -> bool:
        return self.openers[0] in rendered and super().recognises(rendered, call)


PHI4_MINI, FUNCTOOLS = Phi4Mini(is_tagged=True), Phi4Mini(is_tagged=False)
