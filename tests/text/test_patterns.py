"""Patterns become regexes for llguidance that match the same texts."""

import itertools
import json
import random
import re
import time

import pytest

from relight.text.grammar.regex.patterns import translate_pattern
from relight.text.grammar.regex.tree import PatternError
from tests.support.samplings import vocabulary_of
from tests.support.walks import Walker

TEXTS = ["".join(text) for length in range(5) for text in itertools.product("ab-", repeat=length)]


def in_python(regex):
    return re.compile(re.sub(r"\\x\{(\w+)\}", lambda match: rf"\U{match[1]:0>8}", regex))


def random_pattern(rng, depth=0):
    def item():
        if depth < 2 and rng.random() < 0.4:
            opener = rng.choice(["(", "(?:", "(?=", "(?!"])
            return f"{opener}{random_pattern(rng, depth + 1)}){quantifier() if opener in ('(', '(?:') else ''}"
        if rng.random() < 0.25:
            return rng.choice(["^", "$", r"\b", "(?<=a)", "(?<!-)", "(?<!ab|-a)"])
        return rng.choice(["a", "b", "-", ".", r"\w", "[^a]"]) + quantifier()

    def quantifier():
        return rng.choice(["", "", "*", "+", "?", "{2}", "{1,2}", "*?"])

    options = ("".join(item() for _ in range(rng.randrange(4))) for _ in range(rng.choice([1, 1, 2])))
    return "|".join(rng.choice(["", "^"]) + option + rng.choice(["", "$"]) for option in options)


def test_random_patterns_with_lookarounds_match_what_they_match_in_python():
    rng = random.Random(0)
    for pattern in (random_pattern(rng) for _ in range(120)):
        regexes = list(map(in_python, translate_pattern(pattern)))
        matched = [text for text in TEXTS if all(regex.match(text) for regex in regexes)]
        assert matched == list(filter(re.compile(pattern).search, TEXTS)), pattern


@pytest.fixture(scope="module")
def walker(tiny):
    return Walker(vocabulary_of(tiny))


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^(?!\.)[a-z.]+@[a-z.]+$", ["a.b@c"], [".a@c", "a"]),
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d{0,2}0*$", ["1.25", "-.5", "007"], ["", "-", "+.", "1.234"]),
        (r"^(?=[\d.]{1,5}0*$)\d*\.\d*$", ["12.34", "1.23400"], ["123.45"]),
        (r"^\<a\ \é\>[[\]&&~~]$", ["<a é>[", "<a é>&"], ["a é["]),
        (r"^[^][]\cJ\u00e9\uD83E\uDD8A\u{41}\x42$", ["a\né🦊AB"], ["[\né🦊AB"]),
        (r"^a{,b}[\w-.]{2}[^]$", ["a{,b}-.\n"], ["a{,b}+.\n"]),
        (r"^(?<year>\d)\s.$", ["1\u00a0x"], ["٣ x", "1 \r"]),
        (r"^(?!\s)[\p{L} ]+(?<! )$", ["é ü"], [" é", "é ", "1"]),
        (r'^[^"]+$', ["a\\\n"], ['a"']),
        (r"^(?!.*\\)[^\p{P}]+$", ["a\n"], ['a"', "a\\"]),
        (r"^(?:[^\\]|\\d)+$", ['a"\\d'], ["a\\"]),
        (r"\bcat\b", ["a cat.", "cat"], ["cats"]),
    ],
)
def test_llguidance_reads_the_result_as_ecmascript_reads_the_pattern(walker, pattern, good, bad):
    schema = {"type": "string", "allOf": [{"pattern": regex} for regex in translate_pattern(pattern)]}
    grammar = json.dumps({"grammars": [{"json_schema": schema}]})
    assert [text for text in good + bad if walker.accepts(grammar, json.dumps(text, ensure_ascii=False))] == good


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        (r"(a)\1", r"'\\\\1' at character 3 is not supported"),
        ("(a", "ends too early"),
        ("[z-a]", "out of order"),
        ("(?<=a+)b", "a lookbehind may hold only"),
        ("(" * 100 + ")" * 100, "nested more than 40 deep"),
        ("(?!.*a.{30}$)", "too complex"),
        ("x(?!a{999999999})", "too complex"),
        ("x(?!(a?){5000}b)", "too complex"),
    ],
    ids=lambda value: value[:16],
)
def test_what_cannot_be_translated_is_refused_soon(pattern, reason):
    began = time.process_time()
    with pytest.raises(PatternError, match=reason):
        translate_pattern(pattern)
    assert time.process_time() - began < 5
