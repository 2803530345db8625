"""What one chat reply may hold. The parser that reads it and the grammar that enforces it both follow from this."""

from dataclasses import dataclass

from relight.text.formats.base import Allowed, ReplyFormat
from relight.text.formats.hermes import HERMES
from relight.text.formats.lark import MARKER, Lark
from relight.text.formats.reader import Reader
from relight.text.formats.reasoning import ReasoningFormat, ReasoningSpan
from relight.text.formats.tool import Tool
from relight.text.reply.parser import ReplyParser
from relight.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ReplyRules:
    reasoning: ReasoningFormat | None = None  # if the model may think first
    tools: tuple[Tool, ...] = ()  # that it may call
    form: ReplyFormat = HERMES
    must_call: bool = False
    parallel: bool = True
    continued: str | None = None  # the reply's beginning, if the prompt ends with that
    is_restricted: bool = False  # whether the prompt shows tools that the model may not call

    @property
    def enforces_calls(self) -> bool:
        return self.must_call or self.is_restricted or any(tool.strict for tool in self.tools)

    @property
    def markers(self) -> list[str]:
        """The markers that the parser has to see, even where they are special tokens."""
        markers = MARKER.findall("".join(self.reasoning or ()))
        return [*markers, *self.form.markers] if self.tools or self.form.own_reasoning else markers

    def parser(self, prompt: str) -> ReplyParser:
        reader = Reader({tool.name: tool for tool in self.tools}, self.reasoning_span(prompt), prompt)
        return ReplyParser(self.form, reader, parallel=self.parallel)

    def reasoning_span(self, prompt: str) -> ReasoningSpan | None:
        """Return what marks the reasoning in the reply to `prompt`, or None if that reply can have none."""
        span = self.reasoning.span_after(prompt, self.continued) if self.reasoning else None
        return span._replace(call_bounds=self.form.call_bounds) if span and self.tools else span

    def before_answer(self, prompt: str) -> ReasoningSpan | None:
        """Return what marks the part of the reply to which stop strings do not apply."""
        return self.form.before_answer(self.reasoning_span(prompt))

    def frame(self, prompt: str, tokenizer: Tokenizer, *, has_answer: bool) -> str | None:
        """Return a Lark grammar of the whole reply around `@answer`, or None if the reply is free."""
        if not has_answer and not self.enforces_calls:
            return None
        answer = "@answer" if has_answer else "TEXT"
        allowed = Allowed(self.reasoning_span(prompt), self.tools, self.parallel, None if self.must_call else answer)
        lark = Lark(tokenizer.added_ids)
        start = self.form.reply_grammar(lark, allowed)
        return "\n".join([f"start: {start}", *lark.rules])
