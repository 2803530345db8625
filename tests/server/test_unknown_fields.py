"""A field that no protocol defines is logged once, within a bound, and a refusal says what to do."""

import pytest

from relight.server import field_rules
from relight.server.anthropic.body import MessagesBody
from relight.server.openai.chat_body import ChatBody
from relight.server.openai.completions_body import CompletionBody
from relight.server.openai.responses.body import ResponsesBody
from tests.support.processes import wait_until

QUESTION = {"role": "user", "content": "Hello"}


@pytest.fixture(autouse=True)
def nothing_logged_yet(monkeypatch):
    for log in field_rules.unknown_fields, field_rules.notices:
        monkeypatch.setattr(log, "_logged", set())


def test_a_server_logs_a_mistaken_field_once_and_never_its_value(scripted):
    # The fuzz test may have filled the log of the other shared server.
    for _ in range(2):
        scripted.complete(max_tokens=1, max_new_tokens=90, guided_choices=["my secret"])
        scripted.chat(max_tokens=1, max_new_tokens=90, prompt_cache_options={"comparison_response_id": "a"})
    scripted.post("/detokenize", tokens=[5], skip_specials=True)
    wait_until(lambda: "'skip_specials'" in scripted.log)
    names = "max_new_tokens", "guided_choices", "prompt_cache_options.comparison_response_id"
    assert [scripted.log.count(f"'{name}'") for name in names] == [1, 1, 1]
    assert "my secret" not in scripted.log


def test_a_server_logs_a_field_that_its_chat_template_does_not_read(server):
    server.chat(max_tokens=1, verbosity="low")
    wait_until(lambda: "sets verbosity, which has no effect" in server.log)


def test_a_refusal_has_the_fields_path_and_a_remedy(server):
    error = server.http.post("/v1/responses", json={"input": "a", "reasoning": {"mode": "pro"}}).json()["error"]
    assert error["param"] == "reasoning"
    assert error["message"].startswith("reasoning.mode: not supported, because ")
    assert error["message"].endswith('leave it out, or set it to "standard"')


def test_generate_refuses_what_the_other_routes_log_or_pass_over(server):
    for name in "max_new_tokens", "session_id":
        response = server.http.post("/generate", json={"prompt": "a", name: 1})
        assert (response.status_code, response.json()["detail"].partition(":")[0]) == (400, name)


@pytest.mark.parametrize(
    ("body", "request_", "path"),
    [
        (ChatBody, {"messages": [QUESTION | {"toolcalls": []}]}, "messages.toolcalls"),
        (ChatBody, {"messages": [{"content": [{"type": "text", "txt": "a"}]}]}, "messages.content.txt"),
        (ChatBody, {"messages": [], "tools": [{"function": {"params": {}}}]}, "tools.function.params"),
        (CompletionBody, {"prompt": "a", "stream_options": {"usage": True}}, "stream_options.usage"),
        (ResponsesBody, {"input": "a", "prompt_cache_options": {"warm": True}}, "prompt_cache_options.warm"),
        (MessagesBody, {"messages": [], "max_tokens": 1, "output_config": {"efort": 1}}, "output_config.efort"),
    ],
)
def test_an_unknown_field_of_an_inner_object_is_logged_with_its_path(caplog, body, request_, path):
    body.model_validate(request_ | {"absent": None})
    [line] = caplog.messages
    assert f"'{path}' is unknown" in line


def test_a_name_is_escaped_and_shortened(caplog):
    for ending in "ab":
        CompletionBody.model_validate({"prompt": "a", "%s\n\x1b[2J\ud800" + "x" * 10**6 + ending: 1})
    [line] = caplog.messages
    assert line.isascii()
    assert line.isprintable()
    assert len(line) < 250


def test_a_flood_of_names_is_bounded_and_hides_no_notice(caplog):
    for start in 0, 10_000:
        CompletionBody.model_validate({"prompt": "a"} | {f"field_{n}": 1 for n in range(start, start + 10_000)})
    assert len(caplog.messages) == len(field_rules.unknown_fields._logged) + 1 == 257
    assert "no more will be" in caplog.messages[-1]
    ResponsesBody.model_validate({"input": "a", "reasoning": {"summary": "auto"}})
    assert "reasoning.summary" in caplog.messages[-1]


def test_truncation_side_goes_beside_the_prompt_only_when_it_is_given():
    assert "truncation_side" not in CompletionBody(prompt="a", truncation_side=None).prompt_settings()
    assert CompletionBody(prompt="a", truncation_side="right").prompts()[0]["truncation_side"] == "right"
