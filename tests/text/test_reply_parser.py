import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relight.text.reply.formats import HERMES, LLAMA3, MISTRAL, NEWER_MISTRAL, pick_format
from relight.text.reply.parser import ReplyParser

ARGUMENTS = '{"a": [1, {"b": "}\\"</tool_call>\\\\"}]}'
F, G = [("call", "f"), ("arguments", ARGUMENTS)], [("call", "g"), ("arguments", "{}")]
CALL_F, CALL_G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name":"g","arguments":{}}'


def parse(parts, form=None, thinking="never", **settings):
    parser, merged = ReplyParser(thinking, form, {"f", "g"}, **settings), []
    for kind, text in itertools.chain(*map(parser.push, parts), parser.push("", last=True)):
        if merged and kind != "call" and merged[-1][0] == kind:
            text = merged.pop()[1] + text
        merged.append((kind, text))
    return merged


@pytest.mark.parametrize(
    ("form", "reply", "expected"),
    [
        (HERMES, f"<tool_call>\n{CALL_F}\n</tool_call>\n", F),
        (HERMES, f"Hm.\n<tool_call>{CALL_F}</tool_call>\n<tool_call>{CALL_G}", [("text", "Hm."), *F, *G]),
        (HERMES, f"<tool_call>{CALL_G}</tool_call> Done.", [*G, ("text", "Done.")]),
        (HERMES, '<tool_call>{"arguments": {"x": 1}, "name": "f"}', [("call", "f"), ("arguments", '{"x": 1}')]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"x\\":1}"}', [("call", "f"), ("arguments", '{"x": 1}')]),
        (HERMES, '<tool_call>{"name": "g"}</tool_call>', G),
        (HERMES, f"<tool_call>{CALL_F[:-1]}\n</tool_call><tool_call>{CALL_G}", F + G),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "cu', [("call", "f"), ("arguments", '{"a": "cu')]),
        (LLAMA3, CALL_F.replace("arguments", "parameters"), F),
        (LLAMA3, f"<|python_tag|>{CALL_F}; {CALL_G}", F + G),
        (LLAMA3, f"{CALL_F}\n{CALL_G}", F + G),
        (MISTRAL, f"[TOOL_CALLS] [{CALL_F}, {CALL_G}]", F + G),
        (MISTRAL, f'Hm [TOOL_CALLS][{CALL_G[:-1]}, "id": "abcdefghi"}}]', [("text", "Hm"), *G]),
        (NEWER_MISTRAL, f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g{{}}", F + G),
        (NEWER_MISTRAL, "[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}", G),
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
        (HERMES, '<tool_call>{"na'),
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
    ("thinking", "reply", "expected"),
    [
        ("maybe", "\n<think>\na < b\n</think>\n\nYes ", [("reasoning", "a < b"), ("text", "Yes ")]),
        ("maybe", "<think>\n\n</think>\n\nYes", [("text", "Yes")]),
        ("maybe", " <thin air", [("text", " <thin air")]),
        ("maybe", "Use <think>", [("text", "Use <think>")]),
        ("begun", "cut </thi", [("reasoning", "cut </thi")]),
        ("begun", f"<tool_call>{CALL_F}</think><tool_call>{CALL_G}", [("reasoning", f"<tool_call>{CALL_F}"), *G]),
    ],
)
def test_reasoning_is_split_off(thinking, reply, expected):
    assert parse([reply], HERMES, thinking) == parse(reply, HERMES, thinking) == expected


def test_text_and_arguments_are_passed_on_as_they_come():
    parser = ReplyParser("never", HERMES, {"f"})
    assert parser.push("One moment <to") == [("text", "One moment")]
    assert parser.push('ol_call>{"name": "f", "arguments": {"a') == [("call", "f"), ("arguments", '{"a')]


def test_without_parallel_calls_the_first_is_kept():
    assert parse([f"[TOOL_CALLS][{CALL_F}, {CALL_G}] Hm"], MISTRAL, parallel=False) == [*F, ("text", "Hm")]


FRAGMENTS = [
    CALL_F,
    CALL_G,
    CALL_F[:20],
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[ARGS]",
]


@settings(max_examples=500, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([*FRAGMENTS, "<|python_tag|>", *'[]{}",; \nf<\\']), max_size=12).map("".join),
    st.sampled_from([HERMES, LLAMA3, MISTRAL, NEWER_MISTRAL]),
    st.sampled_from(["never", "maybe", "begun"]),
    st.integers(1, 9),
)
def test_how_a_reply_is_cut_makes_no_difference(reply, form, thinking, size):
    whole = parse([reply], form, thinking)
    assert parse([reply[start : start + size] for start in range(0, len(reply), size)], form, thinking) == whole
    if thinking == "never" and all(kind == "text" for kind, _ in whole):
        assert "".join(text for _, text in whole) == reply


@pytest.mark.parametrize(
    ("template", "named", "expected"),
    [
        ("{{ messages }}", None, HERMES),
        ("{% if tools %}<tool_call>", None, HERMES),
        ('{% if tools %}Respond in the format {"name": function name, "parameters": dictionary', None, LLAMA3),
        ("{% if tools %}[TOOL_CALLS]", None, MISTRAL),
        ("{% if tools %}[TOOL_CALLS][ARGS]", None, NEWER_MISTRAL),
        ("{% if tools %}<tool_call><function=", None, None),
        ("{% if tools %}", None, None),
        ("{% if tools %}<tool_call>", "llama3_json", LLAMA3),
    ],
)
def test_the_format_is_the_templates_unless_one_is_named(template, named, expected):
    assert pick_format(template, named) is expected
