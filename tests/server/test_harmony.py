"""gpt-oss calls a tool and then answers, in each protocol. The prompt that it gets for the answer is checked too."""

import json

import pytest

from relight.text.chat import CheckedConversation
from tests.support import harmony
from tests.support.harmony import ANSWER, ARGUMENTS, FIRST_THOUGHT, NEXT, PREAMBLE, QUESTION, RESULT, SECOND_THOUGHT
from tests.support.in_process import serving
from tests.support.sdk_types import H, M, R, post

pytestmark = pytest.mark.skipif(not harmony.TEMPLATE, reason="RELIGHT_TEST_REAL names no folder of published files")

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Look it up."}
ASKED = {"role": "user", "content": QUESTION}
AFTER_THE_DATE = (
    "Reasoning: high\n\n# Valid channels: analysis, commentary, final. Channel must be included for every message.\n"
    "Calls to these tools must go to the commentary channel: 'functions'.<|end|>"
    "<|start|>developer<|message|># Instructions\n\nBe brief.\n\n# Tools\n\n## functions\n\nnamespace functions {\n\n"
    "// Look it up.\ntype get_weather = (_: {\ncity: string,\n}) => any;\n\n} // namespace functions<|end|>"
    f"<|start|>user<|message|>{QUESTION}{NEXT}<|channel|>analysis<|message|>{FIRST_THOUGHT}{NEXT}"
    f"<|channel|>commentary<|message|>{PREAMBLE}{NEXT} to=functions.get_weather<|channel|>commentary json<|message|>"
    f"{ARGUMENTS}<|call|><|start|>functions.get_weather to=assistant<|channel|>commentary<|message|>{RESULT}{NEXT}"
)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    with serving(harmony.save_harmony_model(tmp_path_factory.mktemp("gpt-oss")), kv_cache_tokens=4096) as server:
        yield server


@pytest.fixture
def last_prompt(monkeypatch):
    prompts, render = [], CheckedConversation.render
    monkeypatch.setattr(CheckedConversation, "render", lambda *given: prompts.append(render(*given)) or prompts[-1])
    return lambda: prompts[-1].pieces[0].partition("\n\n")[2]


def test_chat(gpt_oss, last_prompt):
    body = {"tools": [{"type": "function", "function": WEATHER | {"parameters": SCHEMA}}], "reasoning_effort": "high"}
    messages = [{"role": "system", "content": "Be brief."}, ASKED]
    [choice] = post(gpt_oss, H, messages=messages, **body)["choices"]
    [call] = (message := choice["message"])["tool_calls"]
    assert (message["reasoning"], message["content"], choice["finish_reason"]) == (
        FIRST_THOUGHT,
        PREAMBLE,
        "tool_calls",
    )
    assert call["function"] == {"name": "get_weather", "arguments": ARGUMENTS}

    messages += message, {"role": "tool", "tool_call_id": call["id"], "content": RESULT}
    choices = [chunk["choices"][0] for chunk in post(gpt_oss, H, messages=messages, stream=True, **body)]
    thought, text = ("".join(each["delta"].get(key) or "" for each in choices) for key in ("reasoning", "content"))
    assert (thought, text, choices[-1]["finish_reason"]) == (SECOND_THOUGHT, ANSWER, "stop")
    assert last_prompt() == AFTER_THE_DATE


def test_responses(gpt_oss, last_prompt):
    body = {"tools": [{"type": "function", "parameters": SCHEMA} | WEATHER], "instructions": "Be brief."}
    body["reasoning"] = {"effort": "high"}
    thought, preamble, call = post(gpt_oss, R, input=[ASKED], stream=True, **body)[-1]["response"]["output"]
    assert (thought["content"][0]["text"], preamble["content"][0]["text"]) == (FIRST_THOUGHT, PREAMBLE)
    assert (call["name"], call["arguments"]) == ("get_weather", ARGUMENTS)

    result = {"type": "function_call_output", "call_id": call["call_id"], "output": RESULT}
    reply = post(gpt_oss, R, input=[ASKED, thought, preamble, call, result], **body)
    items = [(item["type"], item["content"][0]["text"]) for item in reply["output"]]
    assert (items, reply["status"]) == ([("reasoning", SECOND_THOUGHT), ("message", ANSWER)], "completed")
    assert last_prompt() == AFTER_THE_DATE


def test_messages(gpt_oss, last_prompt):
    body = {"tools": [WEATHER | {"input_schema": SCHEMA}], "system": "Be brief.", "max_tokens": 200}
    body |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    reply = post(gpt_oss, M, messages=[ASKED], **body)
    thought, preamble, call = reply["content"]
    assert (thought["thinking"], preamble["text"], reply["stop_reason"]) == (FIRST_THOUGHT, PREAMBLE, "tool_use")
    assert (call["name"], call["input"]) == ("get_weather", json.loads(ARGUMENTS))

    result = {"type": "tool_result", "tool_use_id": call["id"], "content": RESULT}
    history = [ASKED, {"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [result]}]
    deltas = [event["delta"] for event in post(gpt_oss, M, messages=history, stream=True, **body) if "delta" in event]
    thought, text = ("".join(delta.get(key, "") for delta in deltas) for key in ("thinking", "text"))
    assert (thought, text, deltas[-1]["stop_reason"]) == (SECOND_THOUGHT, ANSWER, "end_turn")
    assert last_prompt() == AFTER_THE_DATE
