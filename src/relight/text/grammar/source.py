"""A grammar's source, and its translation into llguidance's format."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from llguidance import StructTag, regex_to_lark
from llguidance.gbnf_to_lark import GrammarParser, gbnf_to_lark, resolve

from relight.core.structured import StructuredOutputsParams
from relight.text.grammar.json_schema.rewrite import rewrite_schema

WHITESPACE = r"[ \t\r\n]{1,24}"  # between the parts of JSON; with no bound, a weak model fills its reply with it
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
BARE_STRING = "x-bare-string"  # marks the `%json` of a string in a frame as one that has no quotes and no escapes
ANSWER_ALONE = "start: @answer"
# Otherwise llguidance tokenizes fixed text itself, and fails where that gives a special token or is normalized.
PREAMBLE = '%llguidance {"no_forcing": true}\n'


class Source(msgspec.Struct, frozen=True):
    answer: StructuredOutputsParams | None
    frame: str = ANSWER_ALONE  # a Lark grammar of the whole reply, in which `@answer` stands for the answer


def translate(source: Source, special_tokens: frozenset[str]) -> str:
    grammars: list[dict[str, Any]] = [{"lark_grammar": PREAMBLE + _rewrite_prepared_schemas(source.frame)}]
    if source.answer:
        grammars.append({"name": "answer"} | _answer(source.answer, special_tokens))
    return json.dumps({"grammars": grammars})


def with_settings(schema: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Return the schema with these settings of llguidance's. Those in its own `x-guidance` take precedence."""
    own = schema.get("x-guidance")
    return schema | {"x-guidance": settings | (own if isinstance(own, dict) else {})}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def find_schemas(lark: str) -> Iterator[tuple[Any, int, int]]:
    """Yield the schema of each `%json` in a Lark grammar, with where it starts and ends."""
    decoder, end = json.JSONDecoder(), 0
    for match in re.finditer(r"%json\s*(?=\{)", lark):
        if match.start() < end:
            continue
        try:
            schema, end = decoder.raw_decode(lark, match.end())
        except ValueError:  # then it is part of a literal, or the compiler will name the fault
            continue
        yield schema, match.end(), end


def _rewrite_prepared_schemas(frame: str) -> str:
    """Rewrite the schemas that `prepare_schema` has put into a frame."""
    parts, done = [], 0
    for schema, start, end in find_schemas(frame):
        if "x-guidance" in schema:
            before, rewritten = frame[done:start], rewrite_schema(schema)
            if schema.get(BARE_STRING):
                parts += [before.rstrip().removesuffix("%json"), _string_terminal(rewritten)]
            else:
                parts += [before, json.dumps(rewritten)]
            done = end
    return "".join([*parts, frame[done:]])


def _string_terminal(schema: dict[str, Any]) -> str:
    """Return a terminal for the strings of a rewritten schema, as they are without JSON's quotes and escapes."""
    regexes = [f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"]
    for pattern in filter(None, (part.get("pattern") for part in (schema, *schema.get("allOf", ())))):
        if pattern.startswith("^(?:") and pattern.endswith(")$"):
            regexes.append(pattern[1:-1])
        elif not schema["x-guidance"].get("lenient"):
            raise ValueError(f"the pattern {pattern!r} can be enforced in this model's calls only without Rust's flags")
    return " & ".join(f"/{regex_to_lark(regex, 'd')}/" for regex in regexes)


def _answer(answer: StructuredOutputsParams, special_tokens: frozenset[str]) -> dict[str, Any]:
    if answer.regex is not None:
        lark = f"start: /{regex_to_lark(answer.regex, 'd')}/" if answer.regex else 'start: ""'
    elif answer.choice is not None:
        lark = f"start: CHOICE\nCHOICE: {' | '.join(map(literal, answer.choice))}"
    elif answer.grammar is not None:
        is_gbnf = re.search(r"^\s*[\w-]+\s*::=", answer.grammar, re.MULTILINE)
        lark = _from_gbnf(answer.grammar) if is_gbnf else answer.grammar
    elif answer.structural_tag is not None:
        spec = msgspec.json.decode(answer.structural_tag, type=StructuralTag)
        lark = _tagged(spec, _whitespace_settings(answer), special_tokens)
    else:
        schema = {"type": "object"} if answer.json_object else answer.json
        return {"json_schema": rewrite_schema(with_settings(schema, _whitespace_settings(answer)))}
    return {"lark_grammar": lark}


def _whitespace_settings(answer: StructuredOutputsParams) -> dict[str, Any]:
    if answer.disable_any_whitespace:
        return ONE_LINE
    return {"whitespace_pattern": answer.whitespace_pattern or WHITESPACE}


def _from_gbnf(gbnf: str) -> str:
    """Translate GBNF into Lark. A grammar without recursion becomes a single terminal.

    GBNF has no lexer, while Lark's takes the longest match, which would refuse some valid texts of several terminals.
    """
    lark, rules = gbnf_to_lark(gbnf), GrammarParser().parse(gbnf)
    resolve(rules)
    is_regular = rules["start"].alternatives.is_terminal()
    return re.sub(r"(?m)^start:", "start: WHOLE__\nWHOLE__:", lark) if is_regular else lark


class Structure(msgspec.Struct):
    begin: str
    schema: dict[str, Any]
    end: str


class StructuralTag(msgspec.Struct):
    """Free text, in which a trigger must go on as one of the structures that begin with it."""

    structures: list[Structure]
    triggers: list[str]


def _tagged(spec: StructuralTag, settings: dict[str, Any], special_tokens: frozenset[str]) -> str:
    tags = []
    for each in spec.structures:
        if not (trigger := next((trigger for trigger in spec.triggers if each.begin.startswith(trigger)), None)):
            raise ValueError(f"no trigger starts the structure that begins with {each.begin!r}")
        schema = rewrite_schema(with_settings(each.schema, settings))
        tags.append(StructTag(trigger=trigger, begin=each.begin, grammar=schema, end=each.end))
    return StructTag.to_grammar(tags, assume_special=special_tokens.issuperset(spec.triggers))
