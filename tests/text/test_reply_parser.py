"""Examples of each format. The seeded tests are in test_round_trips.py and test_malformed_calls.py."""

import json
from typing import get_args

import pytest

from relight.server.options import ReasoningParser, ToolCallParser
from relight.text.formats import REASONING_PARSERS, TOOL_CALL_PARSERS
from relight.text.formats.gemma4 import GEMMA4
from relight.text.formats.glm import GLM47
from relight.text.formats.harmony import HARMONY
from relight.text.formats.hermes import HERMES
from relight.text.formats.llama import LLAMA3
from relight.text.formats.mistral import MISTRAL, NEWER_MISTRAL
from relight.text.formats.phi4_mini import PHI4_MINI
from relight.text.formats.qwen_xml import QWEN_XML
from relight.text.formats.reasoning import GEMMA4_THOUGHT, MISTRAL_THINK, THINK
from relight.text.formats.tool import Tool
from relight.text.reply.rules import ReplyRules
from tests.support.replies import pieces_of

TYPED = {"s": {"type": "string"}, "n": {"type": ["integer", "null"]}, "e": {"$ref": "#/$defs/e"}}
TOOLS = Tool("f", {"properties": TYPED, "$defs": {"e": {"enum": ["1", "two"]}}}, False), Tool("g", {}, False)
ARGUMENTS = '{"a": [1, {"b": "}\\"</tool_call>\\\\"}]}'
F, G = [("call", "f"), ("arguments", ARGUMENTS)], [("call", "g"), ("arguments", "{}")]
CALL_F, CALL_G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name":"g","arguments":{}}'


def parse(parts, form=None, reasoning=None, prompt="", **settings):
    return pieces_of(ReplyRules(reasoning, TOOLS if form else (), form or HERMES, **settings).parser(prompt), parts)


def f(arguments):
    return [("call", "f"), ("arguments", arguments)]


def xml(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("form", "reply", "expected"),
    [
        (HERMES, f"<tool_call>\n{CALL_F}\n</tool_call>\n", F),
        (HERMES, f"Hm.\n<tool_call>{CALL_F}</tool_call>\n<tool_call>{CALL_G}", [("text", "Hm."), *F, *G]),
        (HERMES, f"<tool_call>{CALL_G}</tool_call> Done.", [*G, ("text", "Done.")]),
        (HERMES, '<tool_call>{"arguments": {"x": 1}, "name": "f"}', [("call", "f"), ("arguments", '{"x": 1}')]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"x\\":1}"}', f('{"x": 1}')),
        (HERMES, '<tool_call>{"name": "g"}</tool_call>', G),
        (HERMES, f"<tool_call>{CALL_F[:-1]}\n</tool_call><tool_call>{CALL_G}", F + G),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "1\n2\\d"}}', f('{"a": "1\\n2\\\\d"}')),
        (
            HERMES,
            '<tool_call>{"name": "f", "arguments": {"a": 0.10000000000000000001}}',
            f('{"a": 0.10000000000000000001}'),
        ),
        (LLAMA3, CALL_F.replace("arguments", "parameters"), F),
        (LLAMA3, f"<|python_tag|>{CALL_F}; {CALL_G}", F + G),
        (LLAMA3, f"{CALL_F}\n{CALL_G}", F + G),
        (MISTRAL, f"[TOOL_CALLS] [{CALL_F}, {CALL_G}]", F + G),
        (MISTRAL, f'Hm [TOOL_CALLS][{CALL_G[:-1]}, "id": "abcdefghi"}}]', [("text", "Hm"), *G]),
        (NEWER_MISTRAL, f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g{{}}", F + G),
        (NEWER_MISTRAL, "[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}", G),
        (PHI4_MINI, f"<|tool_call|>[{CALL_F}]<|/tool_call|>", F),
        (PHI4_MINI, f"functools[{CALL_F}, {CALL_G}]", F + G),
        (QWEN_XML, xml(s=3, n=3, e=1, other=3), f('{"s": "3", "n": 3, "e": "1", "other": 3}')),
        (
            QWEN_XML,
            xml(s="None", n="None", other="{'k': [True]}"),
            f('{"s": "None", "n": null, "other": {"k": [true]}}'),
        ),
        (QWEN_XML, xml(n="three", other="NaN"), f('{"n": "three", "other": "NaN"}')),
        (QWEN_XML, xml(other="1, 2", more="1_000"), f('{"other": "1, 2", "more": "1_000"}')),
        (
            QWEN_XML,
            "<function=f><parameter=s>a</function><function=f><parameter=s>b</parameter></function>",
            [("text", "<function=f><parameter=s>a</function>"), *f('{"s": "b"}')],
        ),
        (LLAMA3, '{\n  "name": "g",\n  "parameters": {}\n}', G),
        (QWEN_XML, "<function=g>\n</function>\n</tool_call>", G),
        (QWEN_XML, xml(s=xml(n=1)), f(json.dumps({"s": xml(n=1)}))),
        (QWEN_XML, xml(s="</parameter></function></tool_call>."), f('{"s": "</parameter></function></tool_call>."}')),
        (
            QWEN_XML,
            f"{xml(s=1)} So. {xml(s=2)} Done.",
            [*f('{"s": "1"}'), ("text", "So."), *f('{"s": "2"}'), ("text", "\nDone.")],
        ),
        (GLM47, "<tool_call>f<arg_key>s</arg_key><arg_value> 3</arg_value></tool_call>", f('{"s": " 3"}')),
        (
            GEMMA4,
            '<|tool_call>call:f{n:[3,null],s:<|"|>a, b}<|"|>}<tool_call|><|tool_response>',
            f('{"n": [3, null], "s": "a, b}"}'),
        ),
    ],
)
def test_calls_are_found_whole_and_character_by_character(form, reply, expected):
    assert parse([reply], form) == parse(reply, form) == expected


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        (HERMES, " A <tool_call> tag holds {JSON}. <tool_"),
        (HERMES, '<tool_call>\n{"name": 7}\n</tool_call>\n'),
        (HERMES, '<tool_call>{"name": "\\ud800"}'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "cu'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1}}, "b": 2}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        (QWEN_XML, xml(s="a", n=1).replace("</parameter>\n", "", 1)),
        (GLM47, "<tool_call>f<arg_key>s</arg_key><arg_value>a<arg_key>n</arg_key><arg_value>1</arg_value></tool_call>"),
        (GEMMA4, '<|tool_call>call:f{s:<|"|>a,e:<|"|>1<|"|>}<tool_call|>'),
        (LLAMA3, '{\n  "result": [{"name": "f", "parameters": {}}]\n}'),
        (QWEN_XML, "Write <function=h>\n</function> for that."),
        (GEMMA4, "<|tool_call>call:f{a:" + "[" * 2000),
        (LLAMA3, '{"name": "Ada", "parameters": {"age": 36}}'),
        (LLAMA3, f"Like this: {CALL_F}"),
        (LLAMA3, "[1, 2]"),
        (MISTRAL, "[TOOL_CALLS] []"),
        (NEWER_MISTRAL, "[TOOL_CALLS]none needed"),
        (None, f"<think>a</think><tool_call>{CALL_F}"),
    ],
)
def test_what_is_no_call_stays_text(form, reply):
    assert parse([reply], form) == parse(reply, form) == [("text", reply)]


@pytest.mark.parametrize(
    ("reasoning", "prompt", "reply", "expected"),
    [
        (THINK, "", "\n<think>\na < b\n</think>\n\nYes ", [("reasoning", "a < b"), ("text", "Yes ")]),
        (THINK, "", "<think>\n\n</think>\n\nYes", [("text", "Yes")]),
        (THINK, "", " <thin air", [("text", " <thin air")]),
        (THINK, "", "Use <think>", [("text", "Use <think>")]),
        (THINK, "<think>\n", "cut </thi", [("reasoning", "cut </thi")]),
        (
            THINK,
            "<think>",
            f"<tool_call>{CALL_F}</think><tool_call>{CALL_G}",
            [("reasoning", f"<tool_call>{CALL_F}"), *G],
        ),
        (THINK, "", f"<think>Hm.\n<tool_call>{CALL_F}</tool_call><tool_call>{CALL_G}", [("reasoning", "Hm."), *F, *G]),
        (THINK, "<think>", f"<tool_call>{CALL_G} or", [("reasoning", f"<tool_call>{CALL_G} or")]),
        (THINK, "<think>", f"<tool_call>{CALL_G}</tool_call>\n</think>\n", G),
        (THINK, "<think>", f'<tool_call>{CALL_G}<tool_call>{{"na', [*G, ("text", '<tool_call>{"na')]),
        (MISTRAL_THINK, "", "[THINK]Maybe 5. No, 4[/THINK]4", [("reasoning", "Maybe 5. No, 4"), ("text", "4")]),
        (GEMMA4_THOUGHT, "", "<|channel>thought\nHm\n<channel|>4", [("reasoning", "Hm"), ("text", "4")]),
    ],
)
def test_reasoning_is_split_off(reasoning, prompt, reply, expected):
    assert parse([reply], HERMES, reasoning, prompt) == parse(reply, HERMES, reasoning, prompt) == expected


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("<|channel|>final<|message|>Yes.", [("text", "Yes.")]),
        ("<|channel|>fin", []),
        (" to=functions.g<|channel|>commentary json<|message|>{}", G),
        ("<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}<|call|>", G),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
            [("text", "Wait.\nYes.")],
        ),
    ],
)
def test_harmonys_channels(rest, expected):
    found = parse(ANALYSIS + rest, HARMONY, HARMONY.own_reasoning)
    assert parse([ANALYSIS + rest], HARMONY, HARMONY.own_reasoning) == found == [("reasoning", "Hm."), *expected]


def test_harmonys_next_message_may_lack_its_start():
    reply = "<|channel|>analysis<|message|>Hm.<|end|><|channel|>final<|message|>Yes."
    assert parse(reply, HARMONY, HARMONY.own_reasoning) == [("reasoning", "Hm."), ("text", "Yes.")]


@pytest.mark.parametrize(("begun", "kind"), [("It is", "text"), ("<think>It is", "reasoning")])
def test_only_the_message_that_is_continued_can_open_the_reasoning(begun, kind):
    prompt = f"<user>What is <think>?<assistant>{begun}"
    assert parse(" a tag", None, THINK, prompt, continued=begun) == [
        (kind, "a tag" if kind == "reasoning" else " a tag")
    ]


def test_text_is_passed_on_as_it_comes_and_a_call_once_it_is_whole():
    parser = ReplyRules(None, TOOLS).parser("")
    assert parser.push("One moment <to") == [("text", "One moment")]
    assert parser.push('ol_call>{"name": "g", "arguments": {') == []
    assert parser.push("}}\n</tool_call>") == G


def test_without_parallel_calls_the_first_is_kept():
    assert parse([f"[TOOL_CALLS][{CALL_F}, {CALL_G}] Hm"], MISTRAL, parallel=False) == [*F, ("text", "Hm")]


def test_each_name_that_the_options_offer_has_a_format():
    assert (set(get_args(ToolCallParser)), set(get_args(ReasoningParser))) == (
        {*TOOL_CALL_PARSERS},
        {*REASONING_PARSERS},
    )
