"""The interface of a reply format, and what most formats share: reasoning, then text with calls set off by markers."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from relight.text.formats.lark import Lark, either
from relight.text.formats.reader import Reader, Reading
from relight.text.formats.reasoning import ReasoningFormat, ReasoningSpan
from relight.text.formats.tool import Call, Tool

BARE_CALL = r'\s*\[?\s*\{\s*"(name|type|id|arguments|parameters)"(?s:.*)'


class Allowed(NamedTuple):
    """What a grammar lets a reply hold."""

    reasoning: ReasoningSpan | None
    tools: tuple[Tool, ...]
    parallel: bool
    answer: str | None  # the rule for a reply without calls, or None if a call is required


class ReplyFormat(ABC):
    markers: tuple[str, ...]  # The parser has to see these, even where they are special tokens.
    openers: tuple[str, ...] = ()  # Each may begin a call.
    own_reasoning: ReasoningFormat | None = None  # if the format frames the whole reply, with tools or without
    efforts: tuple[str, ...] = ()  # the values of `reasoning_effort` that its models know, if a template cannot tell
    call_bounds: tuple[str, str] | None = None  # between which a reply is in a call, and no mere talk of one
    end_of_turn = ""  # the token with which a model that has made its calls waits for their results
    result_marker = ""  # by which it is recognised in a template that renders results and no calls
    has_short_ids = False  # whether a call's id must be nine letters and digits

    @abstractmethod
    def read_reply(self, reader: Reader) -> Reading[None]:
        """Turn a whole reply into pieces. A call is given once it is whole, and one that is malformed stays text."""

    @abstractmethod
    def reply_grammar(self, lark: Lark, allowed: Allowed) -> str:
        """Return the body of a rule for the whole reply."""

    @abstractmethod
    def write(self, calls: list[Call]) -> str:
        """Write calls as a model does, for a chat template that cannot."""

    def recognises(self, rendered: str, call: Call) -> bool:
        """Say whether this is the format in which a chat template has rendered `call`."""
        reader = Reader({call.name: Tool(call.name, {}, strict=False)})
        reader.text, reader.has_ended = rendered, True
        next(self.read_reply(reader), None)
        found = [text for kind, text in reader.pieces if kind in ("call", "arguments")]
        return bool(found) and found[0] == call.name and Call(*found[:2]).values == call.values

    def before_answer(self, reasoning: ReasoningSpan | None) -> ReasoningSpan | None:
        """Return the span that precedes the answer, to which stop strings do not apply."""
        return reasoning

    def defused(self, text: str) -> str:
        """Return an assistant's past text without the markers for which a chat template would refuse it."""
        return text


class TaggedFormat(ReplyFormat):
    """A format whose calls begin with an opener, anywhere in the text after the reasoning."""

    inner_openers: tuple[str, ...] = ()  # These may begin a further call, once a reply has had an opener.
    may_start_bare = False  # whether a reply may begin with a JSON call that has no opener

    @abstractmethod
    def read_call(self, reader: Reader) -> Reading[Call]:
        """Read one call, with the markers before and after it, or raise `MalformedError`."""

    @abstractmethod
    def calls_grammar(self, lark: Lark, tools: tuple[Tool, ...], *, parallel: bool) -> str:
        """Return the body of a rule for all that follows the first of `openers`."""

    def read_reply(self, reader: Reader) -> Reading[None]:
        span, openers = reader.reasoning, self.openers if reader.tools else ()
        if span and (span.has_begun or (yield from reader.skip(span.opener))):
            yield from self._read_reasoning(reader, span.closer, openers)
        if openers and self.may_start_bare:
            looks_like_a_call = yield from reader.sees(*self.inner_openers)
            if (yield from self._pass_calls(reader)) or looks_like_a_call:
                openers = self.openers + self.inner_openers
        while opener := (yield from reader.pass_until("text", *openers)):
            openers = self.openers + self.inner_openers
            if not (yield from self._pass_calls(reader)):
                reader.pass_marker(opener, "text")

    def reply_grammar(self, lark: Lark, allowed: Allowed) -> str:
        options = [allowed.answer] if allowed.answer else []
        if allowed.tools:
            opener = self.openers[0]
            calls = lark.rule(self.calls_grammar(lark, allowed.tools, parallel=allowed.parallel))
            if allowed.answer != "TEXT":
                options.append(f"{lark.fixed(opener)}{'?' * self.may_start_bare} {calls}")
            elif self.may_start_bare:
                options = [f"{lark.fixed(opener)}? {calls}", lark.without(opener, text=f"TEXT & ~/{BARE_CALL}/")]
            else:
                text = lark.without(*self.openers[1:])  # or a call could pass as text, unchecked
                options = [text, f"{lark.text_until(opener, text)} {calls}"]
        if not (span := allowed.reasoning):
            return either(options)
        reasoning = f"{lark.text_until(span.closer)} /\\s{{1,4}}/?"
        if not span.has_begun:
            reasoning = f"({lark.fixed(span.opener)} {reasoning})?"
        return f"{reasoning} {either(options)}"

    def _pass_calls(self, reader: Reader) -> Reading[bool]:
        """Give out the calls that follow each other from here, and say whether there are any."""
        has_call = False
        while call := (yield from reader.attempt(self.read_call(reader))):
            reader.emit_call(call)
            has_call = True
            yield from reader.skip_space()
        return has_call

    def _sees_no_answer(self, reader: Reader, closer: str) -> Reading[bool]:
        """Say whether all that is left is the reasoning's closer, or a call that is cut off."""
        start = reader.at
        if (yield from reader.sees(*self.openers, or_cut=True)):
            has_no_answer = not (yield from reader.find(closer))
        else:
            yield from reader.skip(closer)
            has_no_answer = yield from reader.sees_end()
        reader.at = start
        return has_no_answer

    def _read_reasoning(self, reader: Reader, closer: str, openers: tuple[str, ...]) -> Reading[None]:
        """Pass the reasoning on. Calls within it are only thought of, unless the reply ends with them."""
        yield from reader.skip_space()
        while (marker := (yield from reader.pass_until("reasoning", closer, *openers))) in openers:
            start, calls = reader.at, []
            while call := (yield from reader.attempt(self.read_call(reader))):
                calls.append(call)
            if not calls:
                reader.pass_marker(marker, "reasoning")
            elif (yield from self._sees_no_answer(reader, closer)):
                for call in calls:
                    reader.emit_call(call)
                break
            else:
                reader.emit("reasoning", reader.text[start : reader.at])
        yield from reader.skip(closer)
        yield from reader.skip_space()


def repeated(call: str, between: str, *, parallel: bool) -> str:
    """Return the body of a rule for one call, or with `parallel` for several."""
    return f"{call} ({between} {call})*" if parallel else call
