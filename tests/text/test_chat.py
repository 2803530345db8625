import pytest

from relight import InvalidRequestError
from relight.text.chat import Conversation, read_template, render
from relight.text.tokenizer import Tokenizer
from tests.support.checkpoints import edited_copy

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


def test_developer_messages_join_the_system_message_unless_the_template_knows_them(tokenizer):
    messages = [{"role": "system", "content": "a"}, *HELLO, {"role": "developer", "content": "b"}]
    assert render(tokenizer, Conversation(messages, False)) == "<s>[system] a\n\nb\n[user] Hello\n"
    knowing = "{# developer #}{{ messages[-1].role }}"
    assert render(tokenizer, Conversation(messages, template=knowing)) == "developer"


@pytest.mark.parametrize(("arguments", "shown"), [('{"x": 1}', "{'x': 1}"), ("{", "{}"), ("", "{}")])
def test_the_arguments_of_a_past_tool_call_reach_the_template_as_an_object(tokenizer, arguments, shown):
    messages = [{"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": arguments}}]}]
    template = "{{ messages[0].tool_calls[0].function.arguments }}"
    assert render(tokenizer, Conversation(messages, template=template)) == shown


def test_a_template_that_raises_refuses_the_request(tokenizer):
    with pytest.raises(InvalidRequestError, match="roles must alternate"):
        render(tokenizer, Conversation(HELLO, template="{{ raise_exception('roles must alternate') }}"))


def call(name):
    return {"id": f"call_{name}", "function": {"name": name, "arguments": '{"x": "é"}'}}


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
    template = "{{ tools | length }} {{ messages[0].content }} {{ messages[2].role }} {{ messages[2].tool_call_id }}"
    assert render(tokenizer, Conversation(HISTORY, tools=[{}], template=template)) == "1 Hello tool call_f"


def test_mistrals_template_gets_ids_of_nine_characters_that_still_match(tokenizer):
    template = "{# [TOOL_CALLS] #}{{ messages[1].tool_calls[1].id }} {{ messages[3].tool_call_id }}"
    called, answered = render(tokenizer, Conversation(HISTORY, template=template)).split()
    assert called == answered
    assert (len(called), called.isalnum()) == (9, True)
