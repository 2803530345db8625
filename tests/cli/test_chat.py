import contextlib
import io
import os
import pty
import select
import socket
import subprocess
import sys

import pytest
from aiohttp import web

from relight.bench.client import printable
from relight.cli import main
from tests.bench.mock_server import DONE, MockServer, delta, event
from tests.support.processes import RELIGHT, wait_until


def parrot(body):
    said = body["messages"][-1]["content"]
    if said == "refuse":
        return web.json_response({"error": {"message": "too\nlong \x1b[2J"}}, status=400)
    ending = [60] if said == "ramble" else []
    return [delta(role="assistant", content=""), delta(content="re: "), delta(content=said), *ending, delta("stop")]


@pytest.fixture
def chat(capsys, monkeypatch):
    def run(url, *flags, piped=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped), "utf-8"))
        return main(["chat", f"--url={url}/v1", *flags]), *capsys.readouterr()

    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    return run


def contents(body):
    return [(message["role"], message["content"]) for message in body["messages"]]


def test_each_piped_line_is_a_turn_of_one_conversation(chat):
    with MockServer(parrot) as mock:
        flags = ["--system-prompt=Be brief.", "--max-tokens=5", "--temperature=0"]
        assert chat(mock.url, *flags, piped=b"\xef\xbb\xbfone\r\n\r\ntw\xff") == (0, "re: one\nre: tw\ufffd\n", "")
    last = mock.bodies[-1]
    assert (last["model"], last["max_tokens"], last["temperature"]) == ("mock", 5, 0)
    assert contents(last) == [("system", "Be brief."), ("user", "one"), ("assistant", "re: one"), ("user", "tw\ufffd")]


def test_quick_sends_one_message_and_leaves_sampling_to_the_server(chat):
    with MockServer(parrot) as mock:
        assert chat(mock.url, "-q", "hi", "--model-name=other", piped=b"unread") == (0, "re: hi\n", "")
    assert mock.bodies == [{"model": "other", "messages": [{"role": "user", "content": "hi"}], "stream": True}]


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_is_shown_apart_and_stays_out_of_the_history(chat, field):
    with MockServer(lambda _: [delta(**{field: "hm"}), delta("length", content="Yes"), DONE]) as mock:
        assert chat(mock.url, piped=b"a\nb\n") == (0, "Yes\n" * 2, "hm\n[cut off at the token limit]\n" * 2)
    assert contents(mock.bodies[1])[1] == ("assistant", "Yes")


def test_control_characters_are_spelt_out(chat):
    with MockServer(lambda _: [delta(reasoning="\x07"), delta("stop", content="\x1b[2J\x9b\x08\tok\r\n")]) as mock:
        assert chat(mock.url, "-q", "a") == (0, "\\x1b[2J\\x9b\\x08\tok\n", "\\x07\n")


@pytest.mark.parametrize(
    ("script", "shown", "message"),
    [
        (parrot, "", "status 400: too long \\x1b[2J"),
        (lambda _: [delta(content="a"), event({"error": {"message": "engine lost"}}), DONE], "a\n", "engine lost"),
        (lambda _: [delta(content="a"), DONE], "a\n", "the stream ended with no finish reason"),
    ],
)
def test_a_failed_reply_is_one_line_and_status_1(chat, script, shown, message):
    with MockServer(script) as mock:
        assert chat(mock.url, "-q", "refuse") == (1, shown, f"relight: error: {message}\n")


def test_the_key_comes_from_the_flag_or_the_environment(chat, monkeypatch):
    with MockServer(parrot, api_key="secret") as mock:
        status, _, log = chat(mock.url, "-q", "a")
        assert (status, log.endswith("/v1/models: status 401: Unauthorized\n")) == (1, True)
        assert chat(mock.url, "-q", "a", "--api-key=secret")[0] == 0
        monkeypatch.setenv("OPENAI_API_KEY", "secret")
        assert chat(mock.url, "-q", "a")[0] == 0


def test_an_address_with_no_server_or_no_scheme_is_named(chat):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        for url, cause in (f"http://{address}", "Cannot connect"), (address, "not an http"):
            status, _, log = chat(url, "-q", "a")
            assert (status, log.count("\n"), address in log, cause in log) == (1, 1, True, True), log


def test_at_a_terminal_ctrl_c_stops_a_reply_an_error_is_survived_and_ctrl_d_leaves():
    keyboard, terminal = pty.openpty()
    screen = bytearray()

    def shows(text, prompts):
        with contextlib.suppress(OSError):
            while select.select([keyboard], [], [], 0)[0]:
                screen.extend(os.read(keyboard, 4096))
        return text in screen and screen.count(b"> ") == prompts

    with MockServer(parrot) as mock:
        command = [*RELIGHT, "chat", f"--url={mock.url}/v1"]
        process = subprocess.Popen(command, preexec_fn=lambda: os.login_tty(terminal))
        try:
            for keys, text, prompts in [
                (b"", b"Chatting with mock", 1),
                (b"ramble\n", b"re: ramble", 1),
                (b"\x03", b"", 2),
                (b"refuse\n", b"relight: error: status 400", 3),
                (b"again\n", b"re: again", 4),
            ]:
                os.write(keyboard, keys)
                wait_until(lambda: shows(text, prompts), 20)  # noqa: B023
            wait_until(lambda: mock.open == 0, 5)
            os.write(keyboard, b"\x04")
            assert process.wait(10) == 0
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
    assert contents(mock.bodies[-1]) == [("user", "ramble"), ("assistant", "re: ramble"), ("user", "again")]


def test_relights_own_reply_is_printed(chat, server):
    expected = server.chat("Hello", max_tokens=8, temperature=0)["choices"][0]["message"]["content"]
    status, output, _ = chat(server.url, "-q", "Hello", "--max-tokens=8", "--temperature=0")
    assert status == 0
    assert output.rstrip("\n") == printable(expected.replace("\r", "")).rstrip("\n") != ""
