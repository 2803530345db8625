"""What the formats share in which a call is a JSON object with a name and arguments."""

from relight.text.formats.base import TaggedFormat
from relight.text.formats.json_values import checked_arguments, dumps, loads, read_json
from relight.text.formats.lark import Lark, either
from relight.text.formats.reader import MalformedError, Reader, Reading
from relight.text.formats.tool import Call, Tool
from relight.text.grammar.source import literal

ARGUMENTS_KEYS = "arguments", "parameters"


class JsonCalls(TaggedFormat):
    """Reads calls that are JSON objects. Models mix these formats, so a list is optional and either key will do."""

    closers: tuple[str, ...] = ()
    arguments_key = "arguments"

    def read_call(self, reader: Reader) -> Reading[Call]:
        is_marked = yield from reader.skip(*self.openers)
        yield from reader.skip("[")
        members = yield from self._read_members(reader)
        name = loads(members.get("name", ""))
        given = [members[key] for key in ARGUMENTS_KEYS if key in members]
        if not name or not isinstance(name, str) or len(given) > 1:
            raise MalformedError
        if not is_marked and not (name in reader.tools and given):  # It is then more likely data than a call.
            raise MalformedError
        while (yield from reader.skip("}")):
            pass
        if (yield from reader.skip(",", ";")) and not (yield from reader.sees("{", or_cut=True)):
            raise MalformedError  # The model has closed the object too early, and more of it follows.
        yield from reader.skip("]")
        yield from reader.skip(*self.closers, or_cut=True)
        return Call(loads(dumps(name)), _as_arguments(given[0]) if given else "{}")

    def call_grammar(self, lark: Lark, tools: tuple[Tool, ...]) -> str:
        return lark.rule(either([f'{literal(self._head(tool.name))} {lark.json(tool)} "}}"' for tool in tools]))

    def write_call(self, call: Call) -> str:
        return f"{self._head(call.name)}{call.arguments}}}"

    def _head(self, name: str) -> str:
        return f'{{"name": {literal(name)}, "{self.arguments_key}": '

    def _read_members(self, reader: Reader) -> Reading[dict[str, str]]:
        """Return the text of each member's value. The last brace may be missing before a marker."""
        members: dict[str, str] = {}
        yield from reader.expect("{")
        while not members or (yield from reader.skip(",")):
            key = loads((yield from read_json(reader)))
            if key not in ("name", "id", "type", *ARGUMENTS_KEYS) or key in members:
                raise MalformedError
            yield from reader.expect(":")
            members[key] = yield from read_json(reader)
        if not (yield from reader.skip("}")) and not (yield from reader.sees(*self.closers, *self.openers)):
            raise MalformedError
        return members


def _as_arguments(text: str) -> str:
    """Check a call's arguments, which a model may also give as null, or as JSON within a string."""
    if text.startswith('"'):
        text = loads(text)
    return "{}" if text in ("", "null") else checked_arguments(text)
