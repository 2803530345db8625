"""A call that is cut off, unbalanced or unknown gives no arguments that do not parse, and takes nothing with it."""

import json
import random
import time

import pytest

from relight.text.formats import REPLY_FORMATS
from relight.text.formats.harmony import HARMONY
from relight.text.formats.reasoning import THINK
from relight.text.formats.tool import Call
from relight.text.reply.rules import ReplyRules
from tests.support.replies import MARKERS, TOOLS, parse, pieces_of

each_format = pytest.mark.parametrize("form", REPLY_FORMATS, ids=lambda form: type(form).__name__)


def written(form, name, values):
    text = form.write([Call(name, json.dumps(values))])
    if form is HARMONY:
        return f"<|start|>assistant{text}<|call|>"
    return form.openers[0] * (not text.startswith(form.openers[0])) + text


def damaged(rng, text):
    """Cut a call off, or take a bracket, a quote or a character of a marker out of it, or double one."""
    place = rng.choice([index for index, char in enumerate(text) if char in '{}[]"<>/'])
    return rng.choice(
        [text[: rng.randrange(len(text))], text[:place] + text[place + 1 :], text[: place + 1] + text[place:]]
    )


@each_format
def test_a_damaged_call_loses_no_text_and_leaves_the_next_call_alone(form):
    rules, num_as_text = ReplyRules(form.own_reasoning, TOOLS, form), 0
    for seed in range(300):
        rng = random.Random(seed)
        values = {"text": "alpha beta", "count": 1234, "place": {"name": "gamma", "tags": ["delta"]}}
        values = dict(rng.sample(sorted(values.items()), rng.randint(1, 3)))
        bad = damaged(rng, written(form, rng.choice(["edit_file", "unknown_tool"]), values))
        good = [("edit_file", {"text": "good", "count": n}) if n else ("edit", {}) for n in rng.sample(range(3), 2)]
        before, after = good[: rng.randrange(2)], good[1 : rng.randint(1, 2)]
        parts = [*(written(form, *each) for each in before), bad, *(written(form, *each) for each in after)]
        reply = rng.choice(["", "\n"]).join(parts)

        reasoning, text, calls = parse(rules, reply, rng)
        assert calls[: len(before)] == before, reply
        assert calls[len(calls) - len(after) :] == after, reply
        assert all(isinstance(arguments, dict) for _, arguments in calls)
        made = calls[len(before) : len(calls) - len(after)]
        num_as_text += not made
        for word in "alpha", "beta", "1234", "gamma", "delta":
            assert (word in bad) == (word in reasoning + text + json.dumps(made)), reply
    assert num_as_text > 100


@each_format
def test_a_call_that_is_cut_anywhere_is_either_whole_or_all_text(form):
    values = {"text": "rm -rf /tmp/build", "count": 12}
    reply, rules = written(form, "edit_file", values), ReplyRules(form.own_reasoning, TOOLS, form)
    for length in range(reply.index("edit_file") + 1, len(reply) + 1):
        _, text, calls = parse(rules, reply[:length], random.Random(length))
        assert calls == [("edit_file", values)] or (calls, text) == ([], reply[:length])


@each_format
def test_a_call_of_an_unknown_tool_is_given_to_the_client_which_can_tell_the_model(form):
    reply = written(form, "unknown_tool", {"count": 1})
    assert parse(ReplyRules(None, TOOLS, form), reply, random.Random(0)) == ("", "", [("unknown_tool", {"count": 1})])


@each_format
def test_any_jumble_is_parsed_alike_however_it_is_cut_and_text_stays_whole(form):
    call = written(form, "edit_file", {"text": "a", "count": 1})
    fragments = [*form.markers, *form.openers, call, call[:30], call[30:], *THINK, *'[]{}",: \n<\\', "edit", "to="]
    for seed in range(400):
        rng = random.Random(seed)
        reply = "".join(rng.choices([*fragments, rng.choice(MARKERS)], k=rng.randint(1, 12)))
        parse(ReplyRules(form.own_reasoning or THINK, TOOLS, form), reply, rng, rng.choice(["", "<think>"]))
        _, text, calls = parse(ReplyRules(None, TOOLS, form), reply, rng)
        assert calls or text == reply or form is HARMONY


@each_format
def test_hundreds_of_calls_that_are_cut_off_take_time_in_proportion(form):
    cut = written(form, "edit_file", {"text": "alpha"}).partition("alpha")[0]
    began = time.process_time()
    pieces = pieces_of(ReplyRules(None, TOOLS, form).parser(""), [cut] * 600)
    assert time.process_time() - began < 3
    assert {kind for kind, _ in pieces} == {"text"}
