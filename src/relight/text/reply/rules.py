"""What one chat reply may hold. The parser that reads it and the grammar that enforces it both follow from this."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from relight.text.grammar.source import WHITESPACE, literal, with_settings
from relight.text.reply.formats import ARGS, CALL_ID, END_THINK, HERMES, THINK, CallFormat
from relight.text.reply.parser import ReplyParser, Thinking
from relight.text.tokenizer import Tokenizer

# A tool that is not strict may use keywords that llguidance cannot enforce.
LENIENT = {"lenient": True, "coerce_one_of": True}
PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]  # a JSON schema
    strict: bool

    def arguments_schema(self) -> dict[str, Any]:
        """A plain list of parameters is taken to be complete, so that a model cannot make up more."""
        schema, declared = self.parameters | {"type": "object"}, self.parameters.get("properties")
        if schema.keys() <= PLAIN_KEYWORDS and isinstance(declared, dict):
            required = schema.get("required", [])
            if isinstance(required, list) and all(isinstance(name, str) and name in declared for name in required):
                return schema | {"additionalProperties": False}
        return schema


class ReasoningSpan(NamedTuple):
    """The markers around the reasoning of one reply."""

    opener: str
    closer: str
    other_ends: tuple[str, ...]  # such as a call's opener, with which a model may leave its reasoning
    has_begun: bool  # whether the prompt already holds the opener


@dataclass(frozen=True)
class ReplyRules:
    reasons: bool = False  # whether the model may think first
    tools: tuple[Tool, ...] = ()  # that it may call
    form: CallFormat = HERMES
    must_call: bool = False
    parallel: bool = True
    continues: bool = False  # whether the prompt holds the reply's beginning

    @property
    def enforces_calls(self) -> bool:
        return self.must_call or any(tool.strict for tool in self.tools)

    @property
    def markers(self) -> list[str]:
        """The parser has to see these, even where they are special tokens."""
        calls = [self.form.opener, self.form.closer, CALL_ID, ARGS] if self.tools else []
        return [THINK, END_THINK] * self.reasons + calls

    def parser(self, prompt: str) -> ReplyParser:
        names = {tool.name for tool in self.tools}
        return ReplyParser(self._thinking(prompt), self.form if names else None, names, self.parallel)

    def reasoning_span(self, prompt: str) -> ReasoningSpan | None:
        """Return what marks the reasoning in the reply to `prompt`, or None if that reply can have none."""
        if (thinking := self._thinking(prompt)) == "never":
            return None
        return ReasoningSpan(THINK, END_THINK, (self.form.opener,) if self.tools else (), thinking == "begun")

    def frame(self, prompt: str, tokenizer: Tokenizer, *, has_answer: bool) -> str | None:
        """A Lark grammar of the whole reply around `@answer`, or None if the reply is free."""
        if not has_answer and not self.enforces_calls:
            return None
        lark, form = _Lark(tokenizer), self.form
        options = ["@answer"] if has_answer and not self.must_call else []
        if self.tools:
            calls, opener = self._calls(lark), lark.marker(form.opener) + "?" * form.bare
            if has_answer or self.must_call:
                options.append(f"{opener} {calls}")
            elif form.bare:
                options += [f"{opener} {calls}", lark.rule("NO_CALL", r'TEXT & ~/\s*\{\s*"name"(?s:.*)/')]
            else:
                options += [f"{lark.text_until('before_calls', form.opener)} {calls}", "TEXT"]
        thought = ""
        if (thinking := self._thinking(prompt)) != "never":
            thought = f"{lark.text_until('thought', END_THINK)} /\\s{{1,4}}/?"
            thought = thought if thinking == "begun" else f"({lark.marker(THINK)} {thought})?"
        lark.rule("start", f"{thought} ({' | '.join(options)})")
        return "\n".join(lark.rules)

    def _thinking(self, prompt: str) -> Thinking:
        if not self.reasons:
            return "never"
        if self.continues:
            return "begun" if prompt.rfind(THINK) > prompt.rfind(END_THINK) else "never"
        end = prompt.rstrip()
        return "never" if end.endswith(END_THINK) else "begun" if end.endswith(THINK) else "maybe"

    def _calls(self, lark: "_Lark") -> str:
        """What follows the opener."""
        form, options = self.form, []
        for tool in self.tools:
            settings = {"whitespace_pattern": WHITESPACE} | ({} if tool.strict else LENIENT)
            arguments = "%json " + json.dumps(with_settings(tool.arguments_schema(), settings))
            head = f'{{"name": {literal(tool.name)}, "{form.arguments_key}": '
            named = f"{literal(tool.name)} {lark.marker(ARGS)} {arguments}"
            options.append(named if form.name_first else f'{literal(head)} {arguments} "}}"')
        call = lark.rule("call", " | ".join(options))
        lead, between, tail = (" ".join(map(lark.marker, part)) for part in (form.lead, form.between, form.tail))
        return f"{lead} {call} {f'({between} {call})*' if between and self.parallel else ''} {tail}"


class _Lark:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.rules = ["TEXT: /(?s:.*)/"]
        self._added = tokenizer.added_ids

    def rule(self, name: str, body: str) -> str:
        self.rules.append(f"{name}: {body}")
        return name

    def marker(self, text: str) -> str:
        """A token of its own may also be spelled out, as the parser cannot tell the two apart."""
        if text == " ":  # tokenizers differ on whether one follows a special token
            return '" "?'
        return f"({literal(text)} | <[{self._added[text]}]>)" if text in self._added else literal(text)

    def text_until(self, name: str, marker: str) -> str:
        self.rules.append(f"{name}_spelled[lazy]: TEXT {literal(marker)}")
        as_a_token = f" | TEXT <[{self._added[marker]}]>" if marker in self._added else ""
        return self.rule(name, f"{name}_spelled{as_a_token}")
