"""Whatever a format's grammar allows is parsed into valid calls, and what a model writes is allowed."""

import json
import random
import time

import jsonschema
import numpy as np
import pytest

from relight import InvalidRequestError, StructuredOutputsParams
from relight.core.grammar import compile_grammar
from relight.text.formats import REPLY_FORMATS
from relight.text.formats.gemma4 import GEMMA4
from relight.text.formats.harmony import FINAL, HARMONY
from relight.text.formats.lark import MARKER
from relight.text.formats.llama import LLAMA3
from relight.text.formats.qwen_xml import QWEN_XML
from relight.text.formats.reasoning import GEMMA4_THOUGHT, THINK
from relight.text.formats.tool import Call, Tool
from relight.text.grammar.source import Source, translate
from relight.text.reply.rules import ReplyRules
from relight.text.tokenizer import Tokenizer
from tests.support.checkpoints import EOS, byte_level_tokenizer
from tests.support.replies import MARKERS, parse
from tests.support.schemas import closed

each_format = pytest.mark.parametrize("form", REPLY_FORMATS, ids=lambda form: type(form).__name__)

NODE = {
    "type": "object",
    "properties": {"id": {"type": "integer"}, "next": {"$ref": "#/$defs/node"}},
    "required": ["id"],
}
PROPERTIES = {
    "code": {"type": "string", "pattern": "^[a-c]{2}[0-9]$"},
    "count": {"type": "integer", "minimum": 1, "maximum": 9},
    "label": {"type": "string", "minLength": 1, "maxLength": 5},
    "mode": {"type": "string", "enum": ["1", "fast"]},
    "node": {"$ref": "#/$defs/node"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "size": {"anyOf": [{"const": "auto"}, {"type": "number"}]},
    "tags": {"type": "array", "items": {"type": "string"}},
    "union": {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 1}]},
    "unused": {"not": {}},
    "when": {"type": ["string", "null"], "format": "date", "maxLength": 10**6},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["count", "mode"], "$defs": {"node": NODE}}
TOOLS = Tool("edit_file", SCHEMA, strict=True), Tool("edit", closed(), strict=True)
VALUES = {
    "code": "ab1",
    "count": 3,
    "label": "a\nb",
    "mode": "1",
    "node": {"id": 1, "next": {"id": 2}},
    "note": 'a "b"\n',
    "tags": ["<"],
}


class Grammars:
    def __init__(self, folder, kind):
        hf, markers = byte_level_tokenizer(), [each for each in MARKERS if MARKER.fullmatch(each)]
        if kind == "tokens":
            hf.add_tokens([each for each in markers if "|" not in each and each not in ("</parameter>", "</function>")])
            hf.add_tokens([*(each for each in markers if "|" in each), "<|channel>", "<channel|>"], special_tokens=True)
        hf.save_pretrained(folder)
        self.tokenizer = Tokenizer(folder)
        self._tokens = self.tokenizer.vocabulary(len(hf), frozenset([EOS])).load()

    def matcher(self, rules, answer=None):
        frame = rules.frame("", self.tokenizer, has_answer=bool(answer))
        return compile_grammar(self._tokens, translate(Source(answer, frame), frozenset()))

    def accepts(self, rules, text, answer=None):
        matcher, ids = self.matcher(rules, answer), [*self.tokenizer.encode(text, add_special_tokens=False), EOS]
        return all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in ids)

    def walk(self, matcher, rng, likely):
        """Take random tokens that are allowed. Mostly they go on with the last few characters as in `likely`."""
        ids, text = [], ""
        while True:
            allowed = np.flatnonzero(bytearray(matcher.compute_logit_bias())).tolist()
            assert allowed, matcher.get_error()
            if EOS in allowed and rng.random() < 0.7:
                return text
            start = rng.choice([index for index in range(len(likely)) if likely[index - 1] == text[-1:]] or [0])
            start = next((likely.index(text[-n:]) + n for n in range(12, 2, -1) if text[-n:] in likely and text), start)
            guided = [each for each in allowed if likely.startswith(self.tokenizer.token_text(each) or "\0", start)]
            token = rng.choice(guided if guided and rng.random() < 0.9 else allowed)
            if token != EOS:
                assert matcher.consume_token(token)
                ids.append(token)
                text = self.tokenizer.decode(ids)
            if len(ids) > 600:
                return None


@pytest.fixture(scope="module", params=["spelled", "tokens"])
def grammars(request, tmp_path_factory):
    return Grammars(tmp_path_factory.mktemp("tokenizer"), request.param)


def written(form, *calls):
    return form.write([Call(name, json.dumps(values)) for name, values in calls])


@each_format
def test_a_call_as_the_model_writes_it_is_allowed_if_it_is_valid(grammars, form):
    good, thought = written(form, ("edit_file", VALUES)), "<think>Hm.</think>"
    answer = "{}"
    if form is HARMONY:
        thought, answer = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant", FINAL + "{}"
    free, required = (ReplyRules(form.own_reasoning or THINK, TOOLS, form, must_call=each) for each in (False, True))
    for rules in free, required:
        for text in good, thought + good, written(form, ("edit", {})):
            assert grammars.accepts(rules, text), text
        for bad in ("edit_file", VALUES | {"count": 10}), ("edit_file", {"count": 1}), ("other", {}):
            assert not grammars.accepts(rules, written(form, bad))
    assert [grammars.accepts(rules, answer) for rules in (free, required)] == [True, False]
    shaped = StructuredOutputsParams(json_object=True)
    assert [grammars.accepts(free, text, shaped) for text in (good, answer, answer + "x")] == [True, True, False]
    assert not grammars.accepts(ReplyRules(None, TOOLS, form, True, False), written(form, *[("edit", {})] * 2))


@each_format
def test_any_reply_that_is_allowed_is_parsed_into_valid_calls(grammars, form):
    rules, rng = ReplyRules(form.own_reasoning, TOOLS, form, must_call=True), random.Random(0)
    likely, matcher = (
        written(form, ("edit_file", VALUES | {"size": 1, "union": -5, "when": "2020-02-29"})),
        grammars.matcher(rules),
    )
    replies = [reply for _ in range(8) if (reply := grammars.walk(matcher.deep_copy(), rng, likely))]
    assert len(replies) >= 3
    for reply in replies:
        _, text, calls = parse(rules, reply, rng)
        assert (text, bool(calls)) == ("", True), reply
        for name, values in calls:
            jsonschema.validate(values, {"edit_file": SCHEMA, "edit": closed()}[name])


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        (QWEN_XML, "<function=edit>\n<parameter=x>\n1\n</parameter>\n</function>"),
        (LLAMA3, '{"type": "function", "name": "edit"}'),
    ],
)
def test_a_call_cannot_pass_a_grammar_as_text(grammars, form, reply):
    rules = ReplyRules(None, (Tool("edit", closed(), strict=False),), form, is_restricted=True)
    assert [grammars.accepts(rules, text) for text in ("Some text.", reply)] == [True, False]


def test_gemmas_reasoning_may_precede_the_answer(grammars):
    shaped = StructuredOutputsParams(json_object=True)
    assert grammars.accepts(ReplyRules(GEMMA4_THOUGHT), "<|channel>thought\nHm.<channel|>{}", shaped)


def test_a_strict_tool_is_refused_where_bare_values_cannot_enforce_it(grammars):
    schema = {"properties": {"a": {}, "b": {}}, "minProperties": 1}
    assert grammars.accepts(
        ReplyRules(None, (Tool("f", schema, False),), QWEN_XML, True), written(QWEN_XML, ("f", {"a": 1}))
    )
    with pytest.raises(InvalidRequestError, match="the strict tool 'f' has `minProperties` beside its parameters"):
        grammars.matcher(ReplyRules(None, (Tool("f", schema, True),), QWEN_XML))


@pytest.mark.parametrize("form", [QWEN_XML, GEMMA4], ids=["bare values", "Gemma"])
def test_a_schema_that_would_multiply_in_a_grammar_is_refused_quickly(grammars, form):
    loop = {"anyOf": [{"$ref": "#/$defs/loop"}] * 900} | {f"x{number}": 0 for number in range(900)}
    properties = {f"p{number}": {"$ref": "#/$defs/loop", "title": str(number)} for number in range(20_000)}
    tool, began = Tool("f", {"properties": properties, "$defs": {"loop": loop}}, strict=False), time.process_time()
    with pytest.raises(InvalidRequestError, match="over the limit of 262144 bytes"):
        grammars.matcher(ReplyRules(None, (tool,), form, must_call=True))
    assert time.process_time() - began < 2
