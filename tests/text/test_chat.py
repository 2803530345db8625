import re

import pytest

from relight import InvalidRequestError
from relight.text.chat import Conversation, read_template, render
from relight.text.tokenizer import Tokenizer
from tests.support.checkpoints import edited_copy
from tests.support.templates import OWN, template

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


def test_a_template_in_its_own_file_is_found(tiny, tokenizer):
    assert (tiny / "chat_template.jinja").exists()
    assert render(tokenizer, Conversation(HELLO)) == "<s>[user] Hello\n[assistant] "


def test_without_a_template_one_must_be_given(tiny, tmp_path):
    (edited_copy(tiny, tmp_path) / "chat_template.jinja").rename(tmp_path / "mine.txt")
    tokenizer = Tokenizer(tmp_path)
    with pytest.raises(InvalidRequestError, match="no chat template; start with --chat-template"):
        render(tokenizer, Conversation(HELLO))
    assert "Hello" in render(tokenizer, Conversation(HELLO), read_template(str(tmp_path / "mine.txt")))


LATE = [
    {"role": "system", "content": "a"},
    {"role": "developer", "content": "b"},
    *HELLO,
    {"role": "developer", "content": "c"},
]
EACH = "{% for m in messages %}BODY{% endfor %}"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("[{{ m.role }}] {{ m.content }}", "[system] a\n\nb[user] Hello[system] c"),
        ("[{{ 'dev' if m.role == 'developer' else m.role }}] {{ m.content }}", "[system] a[dev] b[user] Hello[dev] c"),
        (
            "{% if m.role != 'system' or loop.first %}[{{ m.role }}] {{ m.content }}{% endif %}",
            "[system] a\n\nb[user] Hello[user] c",
        ),
        ("{% if m.role != 'system' %}[{{ m.role }}] {{ m.content }}{% endif %}", "[user] a\n\nb\n\nHello[user] c"),
        (
            "{{ raise_exception('alternate') if (m.role == 'user') != (loop.index is odd) }}{{ m.content }}|",
            "a\n\nb\n\nHello\n\nc|",
        ),
    ],
    ids=["any role", "knows the role", "first alone", "no system", "alternating"],
)
def test_a_late_developer_message_stays_in_its_place(tokenizer, body, expected):
    assert render(tokenizer, Conversation(LATE, template=EACH.replace("BODY", body))) == expected


@pytest.mark.parametrize(("arguments", "shown"), [('{"x": 1}', "{'x': 1}"), ("{", "{}"), ("", "{}")])
def test_the_arguments_of_a_past_tool_call_reach_the_template_as_an_object(tokenizer, arguments, shown):
    messages = [{"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": arguments}}]}]
    template = EACH.replace("BODY", "{{ m.content }}{% for c in m.tool_calls or () %}{{ c.function }}{% endfor %}")
    rendered = render(tokenizer, Conversation(messages, template="{{ tools or '' }}" + template))
    assert rendered == f"{{'arguments': {shown}}}"


def test_a_template_that_raises_refuses_the_request(tokenizer):
    with pytest.raises(InvalidRequestError, match="roles must alternate"):
        render(tokenizer, Conversation(HELLO, template="{{ raise_exception('roles must alternate') }}"))


def call(name):
    return {"id": f"call_{name}", "function": {"name": name, "arguments": '{"x": "é"}'}}


def parsed(name):
    return {"function": {"name": name, "arguments": {"x": "é"}}}


RESULTS = [{"role": "tool", "content": "1"}, {"role": "tool", "content": "2"}]
HISTORY = [
    *HELLO,
    {"role": "assistant", "content": None, "tool_calls": [call("f"), call("g")]},
    {"role": "tool", "tool_call_id": "call_f", "content": "1"},
    {"role": "tool", "tool_call_id": "call_g", "content": [{"type": "text", "text": "2"}]},
]


def test_a_template_that_knows_no_tools_is_told_of_them_and_of_past_calls(tokenizer):
    prompt = render(tokenizer, Conversation(HISTORY, tools=[{"function": {"name": "f"}}]))
    asked, called, answered = prompt.split("\n[")[:3]
    assert '<tools>\n{"function": {"name": "f"}}\n</tools>' in asked
    assert asked.endswith("\n\nHello")
    assert called.endswith('</tool_call>\n<tool_call>\n{"name": "g", "arguments": {"x": "é"}}\n</tool_call>')
    assert answered == "user] <tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>"


def test_a_template_that_knows_tools_gets_the_messages_as_they_are(tokenizer):
    tools = [{"function": {"name": "f"}}]
    expected = tokenizer.hf.apply_chat_template(
        [*HELLO, {"role": "assistant", "content": "", "tool_calls": [parsed("f"), parsed("g")]}, *RESULTS],
        tools, chat_template=OWN["hermes"], add_generation_prompt=True, tokenize=False,
    )  # fmt: skip
    assert render(tokenizer, Conversation(HISTORY, tools=tools, template=OWN["hermes"])) == expected


def test_mistrals_template_gets_ids_of_nine_characters_that_still_match(tokenizer):
    source = template("{{ f | tojson }}#{{ each.id }}#", start="[TOOL_CALLS][", checks="{{ m.tool_call_id }}")
    prompt = render(tokenizer, Conversation(HISTORY, template=source))
    ids = re.findall("#([0-9a-zA-Z]{9})#", prompt)
    assert [prompt.count(f"{each}<turn tool>{number}") for number, each in enumerate(ids, 1)] == [1, 1]


def test_parallel_calls_are_shown_one_by_one_each_with_its_result(tokenizer):
    prompt = render(tokenizer, Conversation([*HISTORY[:2], *HISTORY[:1:-1]], template=OWN["llama"]))
    assert re.findall(r'(?<="name": ")\w|(?<=tool>)\d', prompt) == ["f", "1", "g", "2"]


def test_tools_on_which_a_template_fails_are_described_in_its_format(tokenizer):
    picky = "{% for tool in tools or () %}{{ tool.function.parameters.properties.place.type + '' }}{% endfor %}"
    prompt = render(
        tokenizer, Conversation(HELLO, tools=[{"function": {"name": "f"}}], template=picky + OWN["qwen xml"])
    )
    assert '{"function": {"name": "f"}}' in prompt
    assert "<function=function_name>" in prompt
