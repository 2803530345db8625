"""What a chat template renders for a reply is parsed into the same calls, and is accepted back as history."""

import json
import os
import random
import re

import pytest

from relight import InvalidRequestError
from relight.text.chat import find_traits, render
from relight.text.tokenizer import Tokenizer
from tests.support.replies import FUNCTIONS, MARKERS, awkward_arguments, parse
from tests.support.templates import OWN, conversation, published

TEMPLATES = OWN | published()
REFUSED = {
    "MiroThinker": "the chat template refused these messages: cannot assign attribute on non-namespace object",
    "fireworks-ai-llama-3-firefunction-v2": "the chat template refused these messages: 'functions' is undefined",
    "meetkai-functionary-medium-v3.2": "its chat template writes calls in an unknown format",
}
# These show no text beside a call, and refuse it as a message of its own.
DROP_TEXT_BEFORE_CALLS = "mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506"
MOVE_THE_TOOLS = *DROP_TEXT_BEFORE_CALLS, "mistralai-Mistral-7B-Instruct-v0.3"  # to the last question
SERVED = [name for name in TEMPLATES if name not in REFUSED]
OPENING = [{"role": "system", "content": "Be exact."}, {"role": "user", "content": "Mend the file."}]


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


def asking(calls, **message):
    listed = [
        {"id": f"call_{id(values)}", "type": "function", "function": {"name": name, "arguments": json.dumps(values)}}
        for name, values in calls
    ]
    return {"role": "assistant", "content": None, "tool_calls": listed} | message


def results_of(message, turn=0):
    calls = enumerate(message["tool_calls"])
    return [{"role": "tool", "tool_call_id": call["id"], "content": f"Result {turn}.{n}."} for n, call in calls]


def rendered_reply(tokenizer, source, message):
    """Return the prompt, and what the template renders after it for the assistant's message."""
    prompt = render(tokenizer, conversation(tokenizer, source, OPENING, functions=FUNCTIONS))
    whole = conversation(tokenizer, source, [*OPENING, message], functions=FUNCTIONS, add_generation_prompt=False)
    before, after = (text.rpartition(OPENING[1]["content"])[2] for text in (prompt, render(tokenizer, whole)))
    shared = re.sub(r"<[^>]*$", "", os.path.commonprefix([before, after]))  # noqa: RUF071 - these are no paths
    return shared, after.removeprefix(shared)


@pytest.mark.parametrize("name", SERVED)
def test_the_calls_that_a_template_renders_come_out_of_the_parser(tokenizer, name):
    source, rng = TEMPLATES[name], random.Random(name)
    rules, traits = conversation(tokenizer, source, OPENING, functions=FUNCTIONS).rules, find_traits(tokenizer, source)
    for _ in range(10):
        calls = [("edit_file", awkward_arguments(rng)), ("edit", {}), ("edit_file", awkward_arguments(rng))]
        if traits.shows_calls and not traits.shows_parallel_calls:
            calls = [rng.choice(calls)]
        prompt, reply = rendered_reply(tokenizer, source, asking(calls, reasoning="First a look."))
        reasoning, text, found = parse(rules, reply, rng, prompt)
        assert found == calls, reply
        assert reasoning == ("First a look." if "First a look." in reply else "")
        assert re.sub(r"<[^<>]+>|\s", "", text) in ("", "assistant"), "only the end of the turn is left"


@pytest.mark.parametrize("name", SERVED)
def test_an_agents_history_reaches_the_prompt(tokenizer, name):
    """Each step adds something that agents send and that some template refuses or drops."""
    rng, harmless = random.Random(name), [marker for marker in MARKERS if "channel" not in marker]
    bare = [*FUNCTIONS, {"name": "undescribed"}]
    first = asking([("edit_file", awkward_arguments(rng, harmless) | {"code": f"Value 0.{n}."}) for n in range(2)])
    second = asking([("edit_file", {"code": "Value 1.0."})], content="Once more.", reasoning="It failed.")
    third = asking([("edit_file", {"code": "Value 2.0."})])
    steps = [
        [first, *results_of(first)[::-1]],
        [second, *results_of(second, 1), {"role": "user", "content": "Reminder 1."}],
        [{"role": "assistant", "content": ""}, {"role": "developer", "content": "Rule 1."}],
        [{"role": "user", "content": "Question 2."}, {"role": "user", "content": "Question 3."}],
        [{"role": "assistant", "content": "Answer 1."}, third, *results_of(third, 2)],
        [{"role": "system", "content": "Rule 2."}],
        [{"role": "assistant", "content": "Answer 2."}, {"role": "tool", "content": "Result 9.9."}],
    ]
    messages = list(OPENING)
    for step in steps:
        messages += step
        prompt = render(tokenizer, conversation(tokenizer, TEMPLATES[name], messages, functions=bare))
        said = re.findall(r"(?:Value|Result|Reminder|Rule|Question) [\d.]+|Answer 2", json.dumps(messages))
        if name not in DROP_TEXT_BEFORE_CALLS:
            said += re.findall("Once more|Answer 1", json.dumps(step))
        expected = ["Be exact.", "Mend the file.", "Edit a file.", "undescribed", *said]
        assert [each for each in expected if each not in prompt] == [], prompt
        assert "Once more" not in prompt.partition("Result 1.0")[2]


@pytest.mark.parametrize("name", [name for name in SERVED if name not in MOVE_THE_TOOLS])
def test_a_conversation_that_grows_keeps_its_prompt(tokenizer, name):
    call = asking([("edit_file", {"code": "1"})])
    steps = [
        [call, *results_of(call)],
        [call, *results_of(call, 1), {"role": "developer", "content": "Rule."}],
        [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Go on."}],
        [{"role": "system", "content": "Another rule."}],
        [call, *results_of(call, 2)],
    ]
    messages, kept = list(OPENING), ""
    for step in [], *steps:
        messages += step
        prompt = render(tokenizer, conversation(tokenizer, TEMPLATES[name], messages, functions=FUNCTIONS))
        prompt = re.sub(r"<think>\s*</think>\s*", "", prompt)  # Some templates write that in the last turn alone.
        assert prompt.startswith(kept)
        kept = prompt[: prompt.rindex(messages[-1]["content"])]


@pytest.mark.parametrize("name", SERVED)
@pytest.mark.parametrize("opening", ["system", "assistant", "interrupted"])
def test_an_unusual_opening_is_shown(tokenizer, name, opening):
    question = {"role": "user", "content": "Question."}
    messages = {
        "system": OPENING[:1],
        "assistant": [OPENING[0], {"role": "assistant", "content": "Hello."}, question],
        "interrupted": [*OPENING, asking([("edit", {})]), question],
    }[opening]
    prompt = render(tokenizer, conversation(tokenizer, TEMPLATES[name], messages, functions=FUNCTIONS))
    assert all(message["content"] in prompt for message in messages if message["content"])


@pytest.mark.parametrize("name", [name for name in REFUSED if name in TEMPLATES])
def test_the_templates_that_cannot_are_refused(tokenizer, name):
    messages = [*OPENING, {"role": "assistant", "content": "Which one?"}, {"role": "user", "content": "The first."}]
    with pytest.raises(InvalidRequestError, match=re.escape(REFUSED[name])):
        render(tokenizer, conversation(tokenizer, TEMPLATES[name], messages, functions=FUNCTIONS))
