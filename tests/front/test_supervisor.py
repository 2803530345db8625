"""The supervisor's own faults, its watchdog and its crash records, with children that the tests play."""

import contextlib
import errno
import logging
import signal
import threading
import time

import pytest
import zmq

from relight import StartupError
from relight.core.messages import Activate, Activated, Failed, Load, Progress, Report, Start
from relight.front.supervise import backoff, own_errors, starts
from relight.front.supervise import supervisor as supervisor_module
from relight.front.supervise.crashes import redact
from tests.support.processes import wait_until
from tests.support.puppets import answer, failure_told, ready, serve, supervised

TOKEN = Report([Progress(0, 0, token=1)], Load())
SHORTAGES = [
    OSError(errno.EMFILE, "Too many open files"),
    zmq.ZMQError(errno.EMFILE),
    FileNotFoundError(errno.ENOENT, "No usable temporary directory"),
    MemoryError(),
    RuntimeError("can't start new thread"),
]


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(backoff, "MAX_DELAY", 0)
    monkeypatch.setattr(supervisor_module, "TICK", 0.01)
    with contextlib.ExitStack() as stack:

        def start(num_ranks=1, step_timeout=60, **options):
            supervisor, dispatcher, launcher = stack.enter_context(supervised(num_ranks, **options))
            serve(supervisor, ranks := launcher.next_group(), step_timeout)
            return supervisor, dispatcher, launcher, ranks

        yield start


def crashes(supervisor):
    return wait_until(lambda: supervisor.status()["crashes"], 10)


def raise_once(method, error):
    def effect(*_, **__):
        method.side_effect = None
        raise error

    method.side_effect = effect


@pytest.mark.parametrize("fault", ["garbage", "apply", "panic"])
def test_an_exception_in_listening_loses_the_engine_and_blames_no_request(start, caplog, fault):
    supervisor, dispatcher, launcher, [engine] = start()
    raise_once(dispatcher.apply, (BaseException if fault == "panic" else KeyError)(secret := "my prompt"))
    engine.say("no event" if fault == "garbage" else TOKEN)
    assert failure_told(dispatcher) is None
    serve(supervisor, launcher.next_group())
    [crash] = crashes(supervisor)
    assert crash["cause"].endswith("while listening to the engine")
    wait_until(lambda: "recovered in" in caplog.text, 10)
    assert (engine.closed, secret in caplog.text + str(crash), dispatcher.give_up.called) == (True, False, False)


@pytest.mark.parametrize("method", ["note_interruption", "detach", "attach", "close"])
def test_an_exception_during_a_recovery_is_retried(start, monkeypatch, method):
    supervisor, dispatcher, launcher, [engine] = start()
    if method == "close":
        monkeypatch.setattr(engine, "close", lambda: 1 / 0)
    else:
        raise_once(getattr(dispatcher, method), KeyError())
    engine.status = 1
    if method == "attach":
        answer(ranks := launcher.next_group(), Start, lambda _: ready())
        answer(ranks, Activate, lambda _: Activated(True))
    serve(supervisor, launcher.next_group())
    order = [call[0] for call in dispatcher.method_calls if call[0] in ("attach", "detach")]
    repeated = {"detach": ["detach"], "attach": ["attach", "detach"]}.get(method, [])
    assert (order, dispatcher.give_up.called) == (["attach", "detach", *repeated, "attach"], False)


def test_the_engine_serves_on_while_waiting_raises(start, monkeypatch, caplog):
    supervisor, dispatcher, _, [engine] = start()
    monkeypatch.setattr(supervisor_module, "wait_for_children", lambda *_: 1 / 0)
    for count in range(1, 2 * own_errors.MAX_ERRORS):
        engine.say(TOKEN)
        wait_until(lambda: dispatcher.apply.call_count == count, 10)  # noqa: B023
    wait_until(lambda: caplog.messages, 10)
    assert (
        supervisor.status()["restarts"],
        caplog.text.count("replica 1: the front hit ZeroDivisionError while waiting"),
    ) == (0, 1)


def test_exceptions_with_no_success_between_them_are_beyond_repair(start, monkeypatch):
    supervisor, dispatcher, launcher, ranks = start()
    monkeypatch.setattr(own_errors, "MAX_ERROR_SECONDS", 0)

    def fail_to_apply():
        raise_once(dispatcher.apply, KeyError())
        ranks[0].say(TOKEN)
        wait_until(lambda: ranks[0].closed, 10)

    for succeeds in [False] * 3 + [True] + [False] * 4:
        fail_to_apply()
        serve(supervisor, ranks := launcher.next_group())
        if succeeds:
            dispatcher.apply.reset_mock()
            ranks[0].say(TOKEN)
            wait_until(lambda: dispatcher.apply.called, 10)
    assert not dispatcher.fail_fatally.called
    fail_to_apply()
    [reason] = wait_until(lambda: dispatcher.fail_fatally.call_args, 10).args
    assert "beyond repair: the front hit KeyError while listening to the engine, the last of 5 errors" in reason


def test_requests_wait_through_a_shortage_in_the_front_or_in_the_child(start):
    supervisor, dispatcher, launcher, [engine] = start()
    launcher.errors += SHORTAGES * 3
    engine.status = 1
    for _ in range(starts.MAX_REFUSED_STARTS):
        answer(launcher.next_group(), Start, lambda _: Failed("no memory is left", shortage=True))
    serve(supervisor, launcher.next_group())
    assert (launcher.errors, dispatcher.give_up.called, supervisor.status()["restarts"]) == ([], False, 1)


def test_requests_fail_when_a_shortage_lasts_and_the_starts_go_on(start, monkeypatch):
    supervisor, dispatcher, launcher, [engine] = start()
    monkeypatch.setattr(starts, "SHORTAGE_TIMEOUT", 0.05)
    launcher.errors += SHORTAGES[:1] * 20
    engine.status = 1
    serve(supervisor, launcher.next_group())
    [call] = dispatcher.give_up.call_args_list
    assert call.args == ("no engine can start: cannot start a process: [Errno 24] Too many open files", 1)


@pytest.mark.parametrize(
    "error", [FileNotFoundError(errno.ENOENT, "No such file", "/venv/bin/python"), zmq.ZMQError(errno.EINVAL)]
)
def test_a_launch_that_fails_for_another_reason_than_a_shortage_is_a_refused_start(start, error):
    supervisor, dispatcher, launcher, [engine] = start()
    launcher.errors += [error] * starts.MAX_REFUSED_STARTS
    engine.status = 1
    serve(supervisor, launcher.next_group())
    dispatcher.give_up.assert_called_once_with(f"no engine can start: cannot start a process: {error}", 1)


@pytest.mark.parametrize("shortage", [False, True])
def test_the_first_start_fails_if_its_engine_dies_before_the_standby_is_warm_and_that_fails_too(start, shortage):
    supervisor, dispatcher, launcher, [engine] = start(standby=True)
    [standby] = launcher.next_group()
    assert isinstance(standby.hear(), Start)
    engine.status = 1
    failure_told(dispatcher)
    wait_until(lambda: ("engine", standby.pid) in [(p["role"], p["pid"]) for p in supervisor.status()["processes"]], 10)
    standby.say(Failed("no memory is left", shortage=shortage))
    with pytest.raises(StartupError, match="no memory is left"):
        launcher.first_start.result(10)
    wait_until(lambda: standby.closed, 10)


def test_a_standby_that_cannot_be_launched_never_harms_the_engine(start):
    supervisor, dispatcher, launcher, [engine] = start(standby=True)
    [standby] = launcher.next_group()
    launcher.errors += [*SHORTAGES, KeyError()]
    standby.status = 1
    answer(launcher.next_group(), Start, lambda _: ready())
    assert (supervisor.status()["ready"], engine.closed, dispatcher.detach.called) == (True, False, False)


def test_an_engine_is_replaced_if_it_has_work_and_its_reports_show_no_progress(start):
    supervisor, dispatcher, _, [engine] = start(step_timeout=0.4)

    def report_past_the_timeout(make_report, count=35):
        for number in range(count):
            if not engine.closed:
                engine.say(make_report(number))
                time.sleep(0.02)
        return supervisor.status()["restarts"]

    assert report_past_the_timeout(lambda _: Report([], Load())) == 0
    dispatcher.has_work.return_value = True
    assert report_past_the_timeout(lambda number: Report([], Load(computed_tokens=number))) == 0
    assert report_past_the_timeout(lambda number: Report([], Load(retried_steps=number))) == 0
    assert report_past_the_timeout(lambda _: Report([], Load(stalled=True))) == 0
    assert report_past_the_timeout(lambda number: Report([], Load(preemptions=number)), 200) == 1
    assert "advanced no request" in failure_told(dispatcher).cause
    assert crashes(supervisor)[0]["stack"] == f"the stack of {engine.pid}"


def test_a_crash_is_one_record_before_any_recovery_and_asks_no_rank_for_its_stack(start, caplog):
    _, dispatcher, _, ranks = start(num_ranks=2)
    dispatcher.note_interruption.return_value = ["two\nlines", "x" * 5000, *map(str, range(200))]
    ranks[1].say(Failed("bad index", stack="  File here"))
    [record] = wait_until(lambda: caplog.messages, 10)
    first, requests, *stack = record.splitlines()
    assert first == f"replica 1: lost the engine: bad index (rank 1) (pid {ranks[1].pid} on stage)"
    assert requests.startswith(f"requests in flight: 'two\\nlines', '{'x' * 100}...', '0', ")
    assert (requests.endswith("'97' and 102 more"), stack) == (True, ["stack:", "  File here"])
    assert not any(rank.asked_for_stack for rank in ranks)


def test_a_hang_records_the_stack_of_every_rank(start):
    supervisor, _, _, ranks = start(num_ranks=2, step_timeout=0.2)
    expected = [f"rank {number}, pid {rank.pid}:\nthe stack of {rank.pid}" for number, rank in enumerate(ranks)]
    assert crashes(supervisor)[0]["stack"] == "\n".join(expected)


def test_status_keeps_the_last_ten_crashes_even_while_a_log_handler_is_blocked(start):
    supervisor, _, launcher, ranks = start()
    unblock, handled, pids = threading.Event(), [], []
    handler = logging.Handler()
    handler.emit = lambda record: unblock.wait(60) and handled.append(record)
    logging.getLogger("relight").addHandler(handler)
    try:
        for _ in range(12):
            pids.append(ranks[0].pid)
            ranks[0].status = -signal.SIGKILL
            serve(supervisor, ranks := launcher.next_group())
        assert ([crash["pid"] for crash in crashes(supervisor)], handled) == (pids[2:], [])
        unblock.set()
        wait_until(lambda: len(handled) == 24, 10)
    finally:
        unblock.set()
        logging.getLogger("relight").removeHandler(handler)


@pytest.mark.parametrize(
    ("message", "recorded"),
    [
        ("KeyError: 'my prompt'", "KeyError: '...'"),
        ('ValueError: can\'t parse "it\'s \\"mine\\"" at 3', "ValueError: can't parse '...' at 3"),
        ("ValueError: b'cut off in the mid", "ValueError: '...'"),
        ("IndexError: tensor([  11,  222, 3, 4, 5, 6]) in [8, 64]", "IndexError: tensor([  ...]) in [8, 64]"),
        ("AttributeError: 'NoneType' object has no attribute 'x'",) * 2,
    ],
)
def test_quotations_and_token_ids_are_taken_out_of_a_cause(message, recorded):
    assert redact(f"the engine hit {message}") == f"the engine hit {recorded}"
