"""The supervisor with an engine of three ranks, which the tests play."""

import contextlib
import signal
import time
from unittest import mock

import pytest

from relight.core.messages import (
    Abort,
    Activate,
    Activated,
    Failed,
    Kept,
    Load,
    Plan,
    Post,
    Progress,
    Report,
    Start,
)
from tests.support.processes import wait_until
from tests.support.puppets import answer, failure_told, filled, ready, serve, supervised

SECONDARY = Failed("the connection broke", secondary=True)


def kept(rank):
    return Kept(None, [bytes([rank])], [], filled(Plan), [])


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(supervised(3, **options))


def test_ranks_meet_through_the_front_and_rank_0_alone_speaks_for_them(start):
    supervisor, dispatcher, launcher = start()
    ranks = launcher.next_group()
    ranks[1].say(Post("address", b"here"))
    seats = [rank.hear().seat for rank in ranks]
    assert [(seat.rank, len(seat.secret), seat.secret) for seat in seats] == [
        (n, 32, seats[0].secret) for n in range(3)
    ]
    assert ranks[0].hear() == ranks[2].hear() == Post("address", b"here")

    ranks[2].say(ready("b", "c", step_timeout=70))
    ranks[0].say(ready("a", "b"))
    assert [rank.hear(0.1) for rank in ranks] == [None] * 3
    ranks[1].say(ready())
    answer(ranks, Activate, lambda _: Activated(True))
    engine, told, replica = wait_until(lambda: dispatcher.attach.call_args, 10).args
    assert (told, replica) == (ready("a", "b", "c"), 1)

    engine.send(Abort([1]))
    ranks[1].say(Report([], Load(running=1)))
    assert [ranks[0].hear(), ranks[1].hear(0.1), ranks[2].hear(0)] == [Abort([1]), None, None]
    ranks[0].say(Report([], Load(running=2)))
    assert wait_until(lambda: dispatcher.apply.call_args_list, 10) == [mock.call([Report([], Load(running=2))], 1)]
    assert supervisor.status()["processes"] == [
        {"role": "engine", "pid": rank.pid, "host": "stage", "rank": number, "replica": 1, "ready": True}
        for number, rank in enumerate(ranks)
    ]


@pytest.mark.parametrize(
    ("fault", "cause", "from_outside"),
    [
        (lambda rank: setattr(rank, "status", -signal.SIGKILL), "rank 2 of the engine was killed by SIGKILL", True),
        (lambda rank: setattr(rank, "stopped", True), "rank 2 of the engine was frozen", True),
        (lambda rank: rank.say(Failed("bad index")), "bad index (rank 2)", False),
    ],
    ids=["kill", "freeze", "error"],
)
def test_the_cause_is_named_though_secondary_failures_come_first(start, caplog, fault, cause, from_outside):
    supervisor, dispatcher, launcher = start()
    serve(supervisor, ranks := launcher.next_group())
    ranks[0].say(SECONDARY)
    ranks[1].say(SECONDARY)
    time.sleep(0.2)
    fault(ranks[2])
    failure = failure_told(dispatcher)
    assert (failure.cause.startswith(cause), failure.from_outside) == (True, from_outside)
    serve(supervisor, launcher.next_group())
    assert all(rank.closed for rank in ranks)
    wait_until(lambda: any(line.startswith("replica 1: recovered in ") for line in caplog.messages), 10)


@pytest.mark.parametrize(("stopped", "cause"), [(True, "was frozen"), (False, "finished no step")])
def test_a_silent_worker_loses_the_group(start, stopped, cause):
    supervisor, dispatcher, launcher = start()
    serve(supervisor, ranks := launcher.next_group(), step_timeout=0.5)
    ranks[1].stopped = stopped
    for rank in ranks[::2]:
        time.sleep(0.1)
        rank.say(Report([], Load()))
    assert failure_told(dispatcher).cause.startswith(f"rank 1 of the engine {cause}")


@pytest.mark.parametrize(("tokens", "blamed"), [(300, False), (1, True)])
def test_the_next_engine_learns_of_a_step_that_ran_out_of_memory(start, tokens, blamed):
    supervisor, dispatcher, launcher = start()
    ranks = launcher.next_group()
    assert serve(supervisor, ranks) == [Activate(0, takes_over=False)] * 3
    ranks[1].say(Failed("out of memory", failed_tokens=tokens))
    assert (failure_told(dispatcher) is not None) == blamed
    ranks = launcher.next_group()
    assert serve(supervisor, ranks) == [Activate(tokens, takes_over=True)] * 3
    ranks[0].status = 3
    assert serve(supervisor, launcher.next_group()) == [Activate(0, takes_over=True)] * 3


@pytest.mark.parametrize("fault", [None, "an old rank lives on", "a keeper rank dies", "one rank's weights differ"])
def test_the_standby_takes_over_only_behind_the_fence(start, fault):
    supervisor, _, launcher = start(standby=True)
    keeper, engine = launcher.next_group(), launcher.next_group()
    answer(keeper, Start, kept)
    standby = launcher.next_group()
    for ranks in engine, standby:
        assert [each.kept for each in answer(ranks, Start, lambda _: ready())] == [kept(rank) for rank in range(3)]
    answer(engine, Activate, lambda _: Activated(True))
    wait_until(lambda: [each["ready"] for each in supervisor.status()["processes"]] == [True] * 9, 10)

    engine[2].dies = fault != "an old rank lives on"
    (keeper if fault == "a keeper rank dies" else engine)[1].status = -signal.SIGKILL
    if fault in (None, "one rank's weights differ"):
        answer(standby, Activate, lambda rank: Activated(rank != 2 or not fault))
        assert all(rank.closed for rank in engine)
    assert launcher.next_group()[1].hear().kept == (None if fault else kept(1))
    assert [rank.closed for rank in keeper + standby] == [bool(fault)] * 6
    assert standby[0].hear(0) is None


def test_after_a_second_crash_with_no_progress_the_cache_is_emptied_and_no_record_waits_for_it(start):
    supervisor, dispatcher, launcher = start(standby=True)
    keeper, engine = launcher.next_group(), launcher.next_group()
    answer(keeper, Start, kept)
    answer(engine, Start, lambda _: ready())
    answer(engine, Activate, lambda _: Activated(True))
    told = []
    for has_progress in False, False, True:
        standby = launcher.next_group()
        answer(standby, Start, lambda _: ready())
        wait_until(lambda: [each["ready"] for each in supervisor.status()["processes"]] == [True] * 9, 10)
        if has_progress:
            engine[0].say(Report([Progress(1, 5, token=7)], Load()))
            wait_until(lambda: dispatcher.apply.called, 10)
        engine[1].status, engine = -signal.SIGKILL, standby
        [command, *_] = answer(engine, Activate, lambda _: Activated(True))
        assert command.takes_over
        told.append((command.empties_cache, dispatcher.detach.call_args.kwargs["records_wait"]))
    assert told == [(False, True), (True, False), (False, True)]
