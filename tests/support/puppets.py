"""Children that a test plays itself, at the far end of real links."""

import contextlib
import itertools
import queue
import tempfile
import time
from pathlib import Path
from unittest import mock

import msgspec
import zmq

from relight.core.link import Link
from relight.core.messages import Activate, Activated, Ready, Seat, Start
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.front.dispatch.dispatcher import Dispatcher
from relight.front.launch.child import Child
from relight.front.launch.failure import Exit, failure_from_exit
from relight.front.supervise.supervisor import Supervisor
from tests.support.processes import wait_until


class Puppet(Child):
    _pids = itertools.count(1)

    def __init__(self, context, rank):
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")
        super().__init__(Link.to_engine(context, Path(self._folder.name)), [], Seat(rank=rank), "stage")
        self._far_end = Link.to_front(Path(self._folder.name))
        wait_until(lambda: self.link.connected)
        self.asked_for_stack = False
        self.pid, self.status, self.stopped, self.dies, self.closed = next(self._pids), None, False, True, False

    def say(self, event):
        self._far_end.send(event)

    def hear(self, timeout=10):
        return self._far_end.receive(timeout)

    def check(self, name):
        return None if self.status is None else failure_from_exit(name, Exit(self.status), time.monotonic())

    def frozen(self):
        return self.stopped

    def request_stack(self):
        self.asked_for_stack = True

    def wait_for_stack(self):
        return f"the stack of {self.pid}"

    def kill(self):
        pass

    def close(self):
        self.link.close()
        self.closed = True
        return self.dies

    def put_away(self):
        self._far_end.close()
        self._folder.cleanup()


class PuppetLauncher:
    def __init__(self, num_ranks):
        self._num_ranks, self._launched, self._all = num_ranks, queue.Queue(), []
        self._context = zmq.Context()
        self.errors = []  # that the next launches raise
        self.first_start = None  # the future that the supervisor gave

    def launch(self, replica):
        if self.errors:
            raise self.errors.pop(0)
        ranks = [Puppet(self._context, rank) for rank in range(self._num_ranks)]
        self._all += ranks
        self._launched.put(ranks)
        return ranks

    def next_group(self):
        return self._launched.get(timeout=10)

    def close(self):
        for puppet in self._all:
            puppet.put_away()
        self._context.destroy(linger=0)


@contextlib.contextmanager
def supervised(num_ranks, **given):
    """Yields the started supervisor of replica 1, its mock dispatcher, and the launcher of its puppets."""
    options = EngineOptions("model", tensor_parallel_size=num_ranks, data_parallel_size=2, **given)
    dispatcher = mock.create_autospec(Dispatcher, instance=True)
    dispatcher.has_work.return_value, dispatcher.note_interruption.return_value = False, []
    with (
        contextlib.closing(PuppetLauncher(num_ranks)) as launcher,
        contextlib.closing(Supervisor(options, dispatcher, launcher, 1)) as supervisor,
    ):
        launcher.first_start = supervisor.start(options, filled(ModelSpec, layers=(), config={}), None)
        yield supervisor, dispatcher, launcher


def filled(kind, **given):
    """Make a struct with a plain value in each field that has no default and is not given."""
    plain = {int: 64, str: "auto", bool: True}
    required = [field for field in msgspec.structs.fields(kind) if field.required]
    return kind(**{field.name: plain.get(field.type) for field in required} | given)


def ready(*notices, step_timeout=60):
    return filled(Ready, step_timeout=step_timeout, notices=list(notices))


def answer(ranks, asked, reply):
    heard = [rank.hear() for rank in ranks]
    assert all(isinstance(command, asked) for command in heard), heard
    for number, rank in enumerate(ranks):
        rank.say(reply(number))
    return heard


def serve(supervisor, ranks, step_timeout=60):
    answer(ranks, Start, lambda _: ready(step_timeout=step_timeout))
    commands = answer(ranks, Activate, lambda _: Activated(True))
    wait_until(lambda: supervisor.status()["ready"], 10)
    return commands


def failure_told(dispatcher):
    failure, replica = wait_until(lambda: dispatcher.detach.call_args, 10).args
    assert replica == 1
    return failure
