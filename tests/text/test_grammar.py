"""The checker, and the grammars of whole replies."""

import os
import signal
import time

import pytest

from relight import InvalidRequestError, StructuredOutputsParams
from relight.core.grammar import compile_grammar
from relight.text.formats.hermes import HERMES
from relight.text.formats.llama import LLAMA3
from relight.text.formats.mistral import MISTRAL, NEWER_MISTRAL
from relight.text.formats.reasoning import THINK
from relight.text.formats.tool import Tool
from relight.text.grammar.checker import Checker
from relight.text.grammar.source import ANSWER_ALONE, Source
from relight.text.reply.rules import ReplyRules
from relight.text.tokenizer import Tokenizer
from tests.support.checkpoints import EOS, byte_level_tokenizer
from tests.support.schemas import closed, with_optional

F = Tool("f", closed(x={"type": "integer"}), strict=True)
HERMES_CALL = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
LLAMA_CALL = '{"name": "f", "parameters": {"x": 1}}'


@pytest.fixture(scope="module", params=["spelled", "tokens"])
def tokenizer(request, tmp_path_factory):
    hf, folder = byte_level_tokenizer(), tmp_path_factory.mktemp("tokenizer")
    if request.param == "tokens":
        hf.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
        hf.add_tokens(["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"], special_tokens=True)
    hf.save_pretrained(folder)
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def checker(tokenizer):
    checker = Checker(tokenizer.vocabulary(320, frozenset([EOS])), dict(os.environ))
    yield checker
    checker.close()


@pytest.fixture
def accepted(tokenizer, checker):
    tokens = tokenizer.vocabulary(320, frozenset([EOS])).load()

    def accepts(grammar, text):
        matcher = compile_grammar(tokens, grammar)
        ids = [*tokenizer.encode(text, add_special_tokens=False), EOS]
        return all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in ids)

    def accepted(texts, rules=None, prompt="", **answer):
        frame = rules.frame(prompt, tokenizer, has_answer=bool(answer)) if rules else ANSWER_ALONE
        grammar = checker.submit(Source(StructuredOutputsParams(**answer) if answer else None, frame), "it").result()
        return [text for text in texts if accepts(grammar, text)]

    return accepted


TAG = '{"triggers": ["<f"], "structures": [{"begin": "<f=a>", "schema": {"type": "integer"}, "end": "</f>"}]}'
LIST_TAG = TAG.replace("integer", "array")


@pytest.mark.parametrize(
    ("answer", "good", "bad"),
    [
        ({"regex": r"a/\d+\n?"}, ["a/12", "a/1\n"], ["a/", "a/٣", " a/1"]),
        ({"regex": ""}, [""], ["a"]),
        ({"choice": ["a", 'a "b"', "🦊\n"]}, ["a", 'a "b"', "🦊\n"], ["", "a "]),
        ({"grammar": 'root ::= "a" tail\ntail ::= [0-9]+'}, ["a1"], ["a"]),
        ({"grammar": 'root ::= text " So: " ("y" | "n")\ntext ::= [^\\n]+'}, ["It is. So: y"], ["It is. So: x"]),
        ({"grammar": 'root ::= "(" root ")" | word\nword ::= [a-z]+'}, ["((ab))"], ["(ab"]),
        ({"grammar": '?start: "(" start ")" | NUMBER\n%import common.NUMBER'}, ["((1))"], ["(1"]),
        ({"json_object": True}, ["{}", '{\n  "a": [1]\n}'], ["[]", "{" + " " * 25 + "}"]),
        ({"json": '{"type": "array"}', "disable_any_whitespace": True}, ["[1, 2]"], ["[1,2]", "[ 1]"]),
        ({"json": {"type": "array"}, "whitespace_pattern": "\t"}, ["[1,\t2]"], ["[1, 2]"]),
        ({"structural_tag": TAG}, ["x", "x<f=a>1</f>y"], ["<f=b>", "<f=a>x</f>"]),
        ({"structural_tag": LIST_TAG, "disable_any_whitespace": True}, ["<f=a>[1, 2]</f>"], ["<f=a>[ 1]</f>"]),
        ({"structural_tag": LIST_TAG, "whitespace_pattern": "\t"}, ["<f=a>[1,\t2]</f>"], ["<f=a>[1, 2]</f>"]),
    ],
)
def test_each_kind_of_answer(accepted, answer, good, bad):
    assert accepted(good + bad, **answer) == good


@pytest.mark.parametrize(
    ("form", "one", "two"),
    [
        (HERMES, HERMES_CALL, f"{HERMES_CALL}\n{HERMES_CALL}"),
        (LLAMA3, LLAMA_CALL, f"<|python_tag|>{LLAMA_CALL}"),
        (
            MISTRAL,
            '[TOOL_CALLS] [{"name": "f", "arguments": {"x": 1}}]',
            '[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}, {"name": "f", "arguments": {"x": 1}}]',
        ),
        (NEWER_MISTRAL, '[TOOL_CALLS]f[ARGS]{"x": 1}', '[TOOL_CALLS]f[ARGS]{"x": 1}' * 2),
    ],
)
def test_calls_are_enforced_in_the_models_own_format(accepted, form, one, two):
    texts = [one, two, "Hello", "{}", one.replace("1", '"1"'), one.replace("f", "g")]
    assert accepted(texts, ReplyRules(None, (F,), form, must_call=True)) == [one, two]
    assert accepted(texts, ReplyRules(None, (F,), form)) == [one, two, "Hello", "{}"]
    assert accepted(texts, ReplyRules(None, (F,), form), json=closed()) == [one, two, "{}"]
    if form is not LLAMA3:
        assert accepted(texts, ReplyRules(None, (F,), form, must_call=True, parallel=False)) == [one]


def test_a_tool_that_is_not_strict_may_have_keywords_that_cannot_be_enforced(accepted):
    loose = Tool("f", closed(x={"type": "integer", "not": {"const": 2}}), strict=False)
    assert accepted([HERMES_CALL, "a"], ReplyRules(tools=(loose,), must_call=True)) == [HERMES_CALL]


@pytest.mark.parametrize(
    ("prompt", "good"),
    [("", ["{}", "<think>a {</think>\n\n{}"]), ("<think>\n", ["a {</think>\n\n{}"])],
)
def test_the_answer_is_enforced_after_the_reasoning(accepted, prompt, good):
    texts = ["{}", good[-1], good[-1].replace("{}", "b"), good[-1].replace("</think>", "")]
    assert accepted(texts, ReplyRules(THINK), prompt, json_object=True) == good


@pytest.mark.parametrize("tokenizer", ["spelled"], indirect=True)
@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (
            {"grammar": "start: a0\n" + "".join(f'a{i}: "x" a{i + 1}\n' for i in range(9000)) + 'a9000: "y"'},
            "too deeply",
        ),
        ({"regex": "a?" * 100_000}, "more than 2 s"),
        ({"regex": "a" * 2**18}, "over the limit"),
        ({"json": {"$ref": "#"}}, "no token of this model can come next"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"grammar": "root ::= ("}, "Expected"),
        ({"json": with_optional(3000)}, "3000 optional properties in a row, over the limit of 1000"),
        (
            {
                "json": closed(a={"type": "array", "items": {"$ref": "#/$defs/b"}})
                | {"$defs": {"b": with_optional(1001)}}
            },
            r"1001 optional properties .* \(at '#/\$defs/b'\)",
        ),
        ({"grammar": 'start: "go" x\nx: ' + " | ".join(f'"a{n}" "b"' for n in range(5000))}, "too many alternatives"),
    ],
    ids=["deep", "slow", "large", "empty", "unknown", "broken", "optional", "nested", "wide"],
)
def test_a_grammar_that_would_harm_an_engine_is_refused_and_the_next_is_checked(accepted, answer, reason):
    began = time.monotonic()
    with pytest.raises(InvalidRequestError, match=reason):
        accepted([], **answer)
    assert time.monotonic() - began < 20
    assert accepted([reason], choice=[reason]) == [reason]


@pytest.mark.parametrize("tokenizer", ["spelled"], indirect=True)
def test_the_limit_on_optional_properties_is_one_that_can_be_served(accepted):
    texts = ['{"field_3": "a", "field_999": "b"}', '{"field_3": 1}']
    assert accepted(texts, json=with_optional(1000)) == texts[:1]
    halved = with_optional(1101) | {"required": ["field_500"], "$defs": {"unused": with_optional(1001)}}
    assert accepted(['{"field_500": "a"}', "{}"], json=halved) == ['{"field_500": "a"}']
    with pytest.raises(InvalidRequestError, match="1001 optional properties"):
        accepted([], ReplyRules(tools=(Tool("f", with_optional(1001), strict=False),), must_call=True))


def test_a_checker_that_is_killed_refuses_nothing(accepted, checker):
    accepted([], regex="before")
    os.kill(checker._child.process.pid, signal.SIGKILL)
    assert accepted(["after"], regex="after") == ["after"]
