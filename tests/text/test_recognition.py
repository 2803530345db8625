"""A template's formats, and its terms for reasoning, are found by what it renders."""

import copy
import random

import pytest

from relight import InvalidRequestError
from relight.text.chat import find_reasoning_span, render
from relight.text.formats import REPLY_FORMATS, TOOL_CALL_PARSERS
from relight.text.formats.harmony import HARMONY
from relight.text.formats.hermes import HERMES
from relight.text.formats.mistral import NEWER_MISTRAL
from relight.text.formats.reasoning import GEMMA4_THOUGHT, MISTRAL_THINK, THINK
from relight.text.tokenizer import Tokenizer
from tests.support.checkpoints import byte_level_tokenizer
from tests.support.replies import FUNCTIONS, parse
from tests.support.templates import OWN, conversation, published, template

HELLO = [{"role": "user", "content": "Hello"}]
PLAIN = "{% for m in messages %}{{ m.content }}{% endfor %}"
UNKNOWN = template("CALL {{ f.name }} {{ f.arguments | tojson }};")


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


def rules_of(tokenizer, source, **options):
    return conversation(tokenizer, source, HELLO, options, functions=FUNCTIONS).rules


def test_each_format_is_recognised_in_a_template_of_its_own(tokenizer):
    found = [rules_of(tokenizer, source).form for source in OWN.values()]
    assert (len(found), set(found)) == (len(REPLY_FORMATS), set(REPLY_FORMATS))


def test_words_in_the_source_count_for_nothing(tokenizer):
    rules = rules_of(tokenizer, "{# tools [TOOL_CALLS] <function= </think> developer #}" + PLAIN)
    assert (rules.form, rules.reasoning) == (HERMES, None)


def test_a_named_parser_overrides_the_template_but_keeps_its_generation(tokenizer):
    for name, (first, *_) in TOOL_CALL_PARSERS.items():
        assert rules_of(tokenizer, UNKNOWN, tool_call_parser=name).form is first
    assert rules_of(tokenizer, OWN["newer mistral"], tool_call_parser="mistral").form is NEWER_MISTRAL
    assert rules_of(tokenizer, PLAIN, reasoning_parser="openai_gptoss").form is HARMONY
    assert rules_of(tokenizer, OWN["hermes"], reasoning_parser="none").reasoning is None


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (OWN["hermes"], THINK),
        (OWN["newer mistral"], MISTRAL_THINK),
        (OWN["gemma 4"], GEMMA4_THOUGHT),
        (PLAIN + "<think>", THINK),
        ("{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}", THINK),
        (PLAIN, None),
    ],
    ids=["written", "mistral", "gemma", "begun", "stripped", "none"],
)
def test_the_markers_of_reasoning(tokenizer, source, expected):
    assert rules_of(tokenizer, source).reasoning == expected
    span = find_reasoning_span(tokenizer, source, "Hello")
    assert (span and span[:2]) == expected


def test_markers_of_reasoning_that_are_special_tokens_are_kept_and_parsed(tmp_path):
    (hf := byte_level_tokenizer()).add_tokens(list(MISTRAL_THINK), special_tokens=True)
    hf.save_pretrained(tmp_path)
    assert conversation(Tokenizer(tmp_path), PLAIN, HELLO).rules.markers == ["[THINK]", "[/THINK]"]


@pytest.mark.parametrize("defaults", [{}, {"content": None}])
def test_an_unknown_format_is_parsed_by_the_tokenizers_response_template_or_else_refused(tokenizer, defaults):
    with pytest.raises(InvalidRequestError, match="unknown format; name a --tool-call-parser"):
        rules_of(tokenizer, UNKNOWN)
    declaring = copy.copy(tokenizer)
    declaring.hf = copy.deepcopy(tokenizer.hf)
    call = {"open_pattern": r"CALL (?P<name>\w+) ", "close": ";", "repeats": True, "content": "json"}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"tool_calls": call, "content": {"content": "text"}}
    declaring.hf.response_template = {"start_anchor": "<turn assistant>", "fields": fields, "defaults": defaults}
    rules, rng = rules_of(declaring, UNKNOWN), random.Random(0)
    assert parse(rules, 'Well. CALL edit {"a": 1};', rng, "<turn assistant>") == ("", "Well.", [("edit", {"a": 1})])
    assert parse(rules, 'CALL edit {"a": 1};', rng, "<turn assistant>") == ("", "", [("edit", {"a": 1})])
    assert parse(rules, 'CALL edit {"a', rng, "<turn assistant>") == ("", 'CALL edit {"a', [])


SWITCH = PLAIN + "{{ ' off' if enable_thinking is false else ' on' }}"
LEVELS = "{% set e = reasoning_effort or DEFAULT %}{{ raise_exception('no') if e not in KNOWN }} {{ e }}"
BOTH = SWITCH + LEVELS.replace("DEFAULT", "'xhigh'").replace("KNOWN", "['low', 'medium', 'xhigh']")
TWO_LEVELS = PLAIN + LEVELS.replace("DEFAULT", "'none'").replace("KNOWN", "['none', 'high']")


@pytest.mark.parametrize(
    ("source", "variables", "defaults", "expected"),
    [
        (SWITCH, {"reasoning_effort": "none"}, {}, "Hello off"),
        (SWITCH, {"reasoning_effort": "low"}, {"enable_thinking": False}, "Hello on"),
        (SWITCH, {}, {"reasoning_effort": "none"}, "Hello off"),
        (SWITCH, {"reasoning_effort": "high", "enable_thinking": False}, {}, "Hello off"),
        (PLAIN + "{{ ' on' if thinking }}", {"enable_thinking": True}, {}, "Hello on"),
        (BOTH, {"reasoning_effort": "high"}, {}, "Hello on xhigh"),
        (BOTH, {"reasoning_effort": "minimal"}, {}, "Hello on low"),
        (BOTH, {"reasoning_effort": "none"}, {}, "Hello off low"),
        (TWO_LEVELS, {"reasoning_effort": "minimal"}, {}, "Hello high"),
        (TWO_LEVELS, {"enable_thinking": True}, {}, "Hello high"),
        (TWO_LEVELS, {"enable_thinking": False}, {"reasoning_effort": "high"}, "Hello none"),
        (OWN["harmony"], {"reasoning_effort": "max"}, {}, "Effort: high<"),
    ],
)
def test_the_effort_reaches_a_template_in_its_own_terms(tokenizer, source, variables, defaults, expected):
    options = {"default_chat_template_kwargs": defaults}
    assert render(tokenizer, conversation(tokenizer, source, HELLO, options, variables=variables)).startswith(expected)


@pytest.mark.parametrize("name", ["trl-qwen3", "trl-qwen3_8_v2", "trl-glm4_7", "trl-gemma4_v10"])
def test_a_published_template_reasons_at_any_effort_but_none(tokenizer, name):
    source = published().get(name) or pytest.skip("needs RELIGHT_TEST_REAL")
    for effort in "none", "minimal", "low", "medium", "high", "xhigh", "max":
        asked = conversation(tokenizer, source, HELLO, variables={"reasoning_effort": effort})
        assert (asked.rules.reasoning_span(render(tokenizer, asked)) is None) == (effort == "none")
