import signal
import sys
import time

import psutil
import pytest

from tests.support.faults import Hook, hit
from tests.support.processes import RELIGHT, Program, Server, run, wait_until
from tests.support.streams import Streams

BODY = {"prompt": "a", "ignore_eos": True, "logprobs": 0}


@pytest.fixture
def slow_server(tiny, tmp_path):
    (hook := Hook(tmp_path)).arm("time.sleep(0.05)")
    with Server(tiny, "--shutdown-timeout=4", env=hook.env) as server:
        yield server


def check_nothing_is_left(program):
    wait_until(lambda: not program.survivors(), 10)
    assert program.sockets_left() == []
    assert "Traceback" not in program.log


def test_sigterm_drains_to_the_deadline_even_through_a_crash_and_exits_0(slow_server):
    streams = Streams(slow_server, [BODY | {"max_tokens": 20}, BODY | {"max_tokens": 1000}]).moving()
    slow_server.process.terminate()
    wait_until(lambda: slow_server.http.get("/health").status_code == 503)
    assert "shutting down" in slow_server.http.post("/v1/completions", json=BODY).json()["error"]["message"]
    hit(slow_server, "engine")
    short, long = streams.join()
    assert (len(short.tokens), short.finish_reason) == (20, "length")
    assert (long.error, long.finish_reason) == ("the engine has been closed", None)
    assert slow_server.process.wait(10) == 0
    check_nothing_is_left(slow_server)


def test_ctrl_c_is_prompt(slow_server):
    streams, began = Streams(slow_server, [BODY | {"max_tokens": 1000}]).moving(), time.monotonic()
    slow_server.process.send_signal(signal.SIGINT)
    assert streams.join()[0].error == "the engine has been closed"
    assert time.monotonic() - began < 3
    assert slow_server.process.wait(5) == 130
    check_nothing_is_left(slow_server)


def test_a_killed_front_leaves_no_child_not_even_a_frozen_one(slow_server):
    Streams(slow_server, [BODY | {"max_tokens": 1000}]).moving()
    hit(slow_server, "standby", signal.SIGSTOP)
    slow_server.process.kill()
    check_nothing_is_left(slow_server)


def test_a_signal_waits_for_the_end_of_torchs_import(tmp_path):
    """The stand-in for torch outlasts a repetition of the signal."""
    (tmp_path / "torch.py").write_text("import signal, time\nsignal.raise_signal(15)\ntime.sleep(0.7)\nprint('whole')")
    program = (
        f"import sys, time; sys.path.insert(0, {str(tmp_path)!r}); from relight.cli.signals import exit_on_signals\n"
        "with exit_on_signals({15: 7}):\n    import torch\n    time.sleep(5)\n    print('not stopped')"
    )
    status, output, _ = run([sys.executable, "-c", program])
    assert (status, output.strip()) == (7, "whole")


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_during_the_start_leaves_nothing(tiny, sent, status):
    with Program([*RELIGHT, "serve", tiny, "--port=0"]) as program:
        wait_until(lambda: len(psutil.Process(program.process.pid).children()) == 2)
        time.sleep(0.5)
        program.process.send_signal(sent)
        assert program.process.wait(10) == status
        check_nothing_is_left(program)
