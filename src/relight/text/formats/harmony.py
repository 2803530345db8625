"""Harmony, the format of gpt-oss. A reply is a row of messages, each with a channel, and a call has a recipient."""

import re

from relight.text.formats.base import Allowed, ReplyFormat
from relight.text.formats.json_values import read_arguments
from relight.text.formats.lark import Lark, either
from relight.text.formats.reader import MAX_NAME_CHARS, Kind, MalformedError, Reader, Reading
from relight.text.formats.reasoning import HARMONY_ANALYSIS, ReasoningSpan
from relight.text.formats.tool import Call

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
FINAL, COMMENTARY = f"{CHANNEL}final{MESSAGE}", f"{CHANNEL}commentary{MESSAGE}"
FINAL_JSON = f"{CHANNEL}final {CONSTRAIN}json{MESSAGE}"
ENDS = END, CALL, RETURN
RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
CUT_HEADER = re.compile(rf"\s*({re.escape(START)}\w*)?({re.escape(CHANNEL)}\w*)?")


class Harmony(ReplyFormat):
    markers = START, CHANNEL, CONSTRAIN, MESSAGE, *ENDS
    own_reasoning = HARMONY_ANALYSIS
    end_of_turn = CALL
    efforts = "low", "medium", "high"

    def read_reply(self, reader: Reader) -> Reading[None]:
        kind: Kind = "reasoning" if reader.reasoning and reader.reasoning.has_begun else "text"
        kinds_so_far: set[Kind] = set()
        while (yield from reader.peek()):
            if call := (yield from reader.attempt(_read_call(reader))):
                reader.emit_call(call)
                continue
            if header := (yield from reader.attempt(_read_plain_header(reader))):
                kind = "reasoning" if f"{CHANNEL}analysis" in header and reader.reasoning else "text"
                if kind in kinds_so_far and header.endswith(MESSAGE):
                    reader.emit(kind, "\n")
                kinds_so_far.add(kind)
            elif (yield from reader.sees(START, CHANNEL, "to=")):  # This is a call that is malformed.
                kind, start = "text", reader.at
                yield from reader.skip(START, CHANNEL, "to=")
                reader.emit(kind, reader.text[start : reader.at])
            yield from _pass_body(reader, kind)

    def reply_grammar(self, lark: Lark, allowed: Allowed) -> str:
        next_message = f"{lark.text_until(END)} {lark.fixed(START + 'assistant')}"
        options = [f"{lark.fixed(FINAL)} {allowed.answer}"] if allowed.answer else []
        preamble = f"({lark.fixed(COMMENTARY)} {next_message})?" if allowed.answer == "TEXT" else ""
        for tool in allowed.tools:  # The model ends its turn with a call, so there is one.
            after_channel = f"{CHANNEL}commentary to=functions.{tool.name} {CONSTRAIN}json{MESSAGE}"
            header = either([lark.fixed(_header(tool.name)), lark.fixed(after_channel)])
            options.append(f"{preamble} {header} {lark.json(tool)}")
        if allowed.reasoning and allowed.reasoning.has_begun:
            return f"{next_message} {either(options)}"
        return f"({lark.fixed(HARMONY_ANALYSIS.opener)} {next_message})? {either(options)}"

    def write(self, calls: list[Call]) -> str:
        return f"{CALL}{START}assistant".join(_header(call.name) + call.arguments for call in calls)

    def before_answer(self, reasoning: ReasoningSpan | None) -> ReasoningSpan | None:
        return reasoning and ReasoningSpan(CHANNEL, FINAL, has_begun=True, other_closer=FINAL_JSON)

    def defused(self, text: str) -> str:
        return text.replace(CHANNEL, "<channel>")


def _header(name: str) -> str:
    return f" to=functions.{name}{CHANNEL}commentary json{MESSAGE}"


def _read_header(reader: Reader) -> Reading[str]:
    """Read a message's header, or as much of it as the reply has."""
    start = reader.at
    yield from reader.expect(START, CHANNEL, "to=")
    while not reader.text.endswith(MESSAGE, start, reader.at) and (yield from reader.peek()):
        if reader.at - start > 2 * MAX_NAME_CHARS or reader.text.endswith((START, *ENDS), start, reader.at + 1):
            raise MalformedError
        reader.at += 1
    return reader.text[start : reader.at]


def _read_plain_header(reader: Reader) -> Reading[str]:
    header = yield from _read_header(reader)
    if RECIPIENT.search(header) or not (header.endswith(MESSAGE) or CUT_HEADER.fullmatch(header)):
        raise MalformedError
    return header


def _read_call(reader: Reader) -> Reading[Call]:
    recipient = RECIPIENT.search((yield from _read_header(reader)))
    if not recipient or not reader.tools:
        raise MalformedError
    arguments = yield from read_arguments(reader)
    if not (yield from reader.skip(*ENDS, or_cut=True)) and not (yield from reader.sees(START)):
        raise MalformedError
    return Call(recipient[1], arguments)


def _pass_body(reader: Reader, kind: Kind) -> Reading[None]:
    """Pass a message's text on. A marker that no header follows is a part of it."""
    while marker := (yield from reader.pass_until(kind, START, *ENDS)):
        start = reader.at
        yield from reader.skip(*ENDS)
        if (yield from reader.sees(START + "assistant", CHANNEL, or_cut=True)):
            yield from reader.skip_space()
            return
        reader.at = start
        reader.pass_marker(marker, kind)


HARMONY = Harmony()
