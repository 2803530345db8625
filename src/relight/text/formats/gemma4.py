"""Gemma 4's format: `<|tool_call>call:name{n:3,s:<|"|>text<|"|>}<tool_call|>`. Nothing in it is escaped."""

import json
import re
from typing import Any

from relight.text.formats.base import repeated
from relight.text.formats.gemma4_grammar import QUOTE, ValueGrammar
from relight.text.formats.json_values import loads, read_json
from relight.text.formats.lark import Lark, either
from relight.text.formats.reader import MalformedError, Reader, Reading
from relight.text.formats.tool import Call, Tool
from relight.text.formats.unescaped import Sequel, UnescapedFormat
from relight.text.grammar.source import literal

OPENER, CLOSER, RESPONSE = "<|tool_call>", "<tool_call|>", "<|tool_response>"
MAX_DEPTH = 64


class Gemma4(UnescapedFormat):
    markers = OPENER, CLOSER, QUOTE
    openers = (OPENER,)
    closer, string_starts = CLOSER, (f":{QUOTE}", f"[{QUOTE}")
    call_bounds = OPENER, CLOSER
    end_of_turn = RESPONSE
    inner_call = OPENER, CLOSER
    next_parameter = re.compile(rf",([^,:]+):{re.escape(QUOTE)}")

    def read_call(self, reader: Reader) -> Reading[Call]:
        name = yield from _read_tool_name(reader)
        values = yield from self._read_value(reader, depth=0)
        if not (yield from reader.skip(CLOSER, or_cut=True)):
            raise MalformedError
        yield from reader.skip(RESPONSE)  # With this the model asks for the results.
        return self.checked_call(reader, name, values)

    def read_head(self, reader: Reader) -> Reading[str]:
        name = yield from _read_tool_name(reader)
        yield from reader.expect("{")
        if not (yield from reader.skip("}")):
            yield from _read_key(reader)
        return name

    def read_sequel(self, reader: Reader) -> Reading[Sequel]:
        while (yield from reader.skip("}", "]")):
            pass
        if (yield from reader.sees(CLOSER, or_cut=True)):
            yield from reader.skip(CLOSER + RESPONSE)
            return "end"
        yield from reader.expect(",")
        if not (yield from reader.sees(QUOTE, "{", "[", '"')):
            yield from reader.read_name(":,]")
        return "more"

    def calls_grammar(self, lark: Lark, tools: tuple[Tool, ...], *, parallel: bool) -> str:
        options = [f"{literal(tool.name)} {ValueGrammar(lark, tool).arguments()}" for tool in tools]
        call = lark.rule(f'"call:" {either(options)} {lark.fixed(CLOSER)}')
        return repeated(call, lark.fixed(OPENER), parallel=parallel)

    def write(self, calls: list[Call]) -> str:
        return "".join(f"{OPENER}call:{call.name}{_write_value(call.values)}{CLOSER}" for call in calls)

    def _read_value(self, reader: Reader, depth: int) -> Reading[Any]:
        """Read a value. It may also be JSON, as a grammar makes it where the schema asks for more than types."""
        if depth > MAX_DEPTH:
            raise MalformedError
        if (yield from reader.skip(QUOTE)):
            return (yield from self.read_string(reader, QUOTE))
        if (yield from reader.skip("{")):
            members: dict[str, Any] = {}
            while (yield from _has_next(reader, "}", is_first=not members)):
                key = yield from _read_key(reader)
                members[key] = yield from self._read_value(reader, depth + 1)
            return members
        if (yield from reader.skip("[")):
            items: list[Any] = []
            while (yield from _has_next(reader, "]", is_first=not items)):
                item = yield from self._read_value(reader, depth + 1)
                items.append(item)
            return items
        return loads((yield from read_json(reader)))


def _read_tool_name(reader: Reader) -> Reading[str]:
    yield from reader.expect(OPENER)
    yield from reader.expect("call:")
    return (yield from reader.read_name("{"))


def _read_key(reader: Reader) -> Reading[str]:
    if (yield from reader.sees('"')):
        key: str = loads((yield from read_json(reader)))
    elif (yield from reader.skip(QUOTE)):
        key = yield from reader.read_name("<")
        yield from reader.expect(QUOTE)
    else:
        key = yield from reader.read_name(":}")
    yield from reader.expect(":")
    return key


def _has_next(reader: Reader, bracket: str, *, is_first: bool) -> Reading[bool]:
    """Take the comma before the next member or item, or else the closing bracket."""
    if (yield from reader.skip(bracket)):
        return False
    if not is_first:
        yield from reader.expect(",")
    return True


def _write_value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_write_value(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write_value, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)


GEMMA4 = Gemma4()
