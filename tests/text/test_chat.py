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
