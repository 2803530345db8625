"""Llama 3's format: `{"name": …, "parameters": …}`, at the start of the reply or after `<|python_tag|>`."""

from relight.text.formats.json_calls import JsonCalls
from relight.text.formats.lark import Lark
from relight.text.formats.tool import Call, Tool


class Llama3(JsonCalls):
    markers = openers = ("<|python_tag|>",)
    inner_openers = '{"name"', '[{"name"'
    may_start_bare = True
    arguments_key = "parameters"

    def calls_grammar(self, lark: Lark, tools: tuple[Tool, ...], *, parallel: bool) -> str:
        return self.call_grammar(lark, tools)  # These models are trained to make one call at a time.

    def write(self, calls: list[Call]) -> str:
        return "; ".join(map(self.write_call, calls))

    def recognises(self, rendered: str, call: Call) -> bool:
        as_a_list = f'[{{"name": "{call.name}", "arguments": {call.arguments}'  # Cogito's template writes it so.
        return self.write([call]) in rendered or as_a_list in rendered


LLAMA3 = Llama3()
