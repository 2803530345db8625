"""Children on the front's own machine: subprocesses, each with Unix sockets in a private folder."""

import contextlib
import os
import select
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import zmq

from relight.core.clock import RunningClock
from relight.core.errors import ShortageError
from relight.core.link import Context, Link, remove_folder
from relight.core.messages import Command, Event, Seat, Start
from relight.core.options import EngineOptions
from relight.front.launch.child import REAP_TIMEOUT, STACK_TIMEOUT, Child
from relight.front.launch.failure import Failure, failure_from_exit
from relight.front.launch.program import Program

MAX_PARENT_FOLDER_BYTES = 70  # A Unix socket's whole path must stay under about 104 bytes.
CONNECT_TIMEOUT = 120  # seconds for a new process to open its sockets


class LocalLauncher:
    def __init__(self, options: EngineOptions, environment: dict[str, str]) -> None:
        self._replicas, self._slots = options.replicas, options.total_ranks
        # A child looks for a GPU before it has the options.
        self._environment = environment | {"CUDA_VISIBLE_DEVICES": ""} if options.device == "cpu" else environment
        self._context: Context = zmq.Context()

    def launch(self, replica: int) -> list[Child]:
        children: list[Child] = []
        role, options = self._replicas[replica]
        first_slot = sum(each.options.num_ranks for each in self._replicas[:replica])
        with contextlib.ExitStack() as undo:
            for rank in range(options.num_ranks):
                seat = Seat(role=role, rank=rank, slot=first_slot + rank, slots=self._slots)
                children.append(LocalChild(self._context, seat, self._environment))
                undo.callback(children[-1].close)
            undo.pop_all()
        return children

    def close(self) -> None:
        self._context.destroy(linger=0)


class LocalChild(Child):
    def __init__(self, context: Context, seat: Seat, environment: dict[str, str]) -> None:
        host = socket.gethostname()
        with contextlib.ExitStack() as resources:
            self._folder = _make_folder()
            resources.callback(remove_folder, self._folder)
            link: Link[Command, Event] = Link.to_engine(context, self._folder)
            resources.callback(link.close)
            # Only the child holds the other end of this pipe, so it closes the moment that the child exits.
            lifeline, child_end = os.pipe()
            resources.callback(os.close, lifeline)
            try:
                self._program = Program(str(self._folder), environment, subprocess.DEVNULL, child_end)
            finally:
                os.close(child_end)
            resources.callback(self._program.close)
            self._resources = resources.pop_all()
        super().__init__(link, [lifeline, self._program.output_fd], seat, host)
        self.pid = self._program.process.pid
        self._exit_watch = select.poll()
        self._exit_watch.register(lifeline, select.POLLIN)
        self._age = RunningClock()
        self._has_connected = False

    def can_take(self, start: Start) -> bool:
        return self._note_connection()

    def relay_output(self) -> None:
        self._program.relay_output()

    def check(self, name: str) -> Failure | None:
        if not self._note_connection():
            if not os.path.isdir(self._folder):
                return Failure(f"the folder {self._folder} was removed before {name} had connected", shortage=True)
            if self._age.now() > CONNECT_TIMEOUT:
                return Failure(f"{name} did not connect in {CONNECT_TIMEOUT} s", shortage=True, hung=True)
        if not self._exit_watch.poll(0):
            return None
        noticed = time.monotonic()
        self.kill()
        if ended := self._program.wait(REAP_TIMEOUT):
            return failure_from_exit(name, ended, noticed)
        return Failure(f"{name} is stuck in exiting", noticed=noticed)

    def frozen(self) -> bool:
        return self._program.frozen()

    def request_stack(self) -> None:
        self._program.request_stack()

    def wait_for_stack(self) -> str:
        self._exit_watch.poll(STACK_TIMEOUT * 1000)
        return self._program.read_stack()

    def kill(self) -> None:
        self._program.process.kill()

    def close(self) -> bool:
        with self._resources:
            self.kill()
            return self._program.wait(REAP_TIMEOUT) is not None

    def _note_connection(self) -> bool:
        """Say whether the link has ever been connected. From then on other threads may send, so it is not asked."""
        self._has_connected = self._has_connected or self.link.connected
        return self._has_connected


def _make_folder() -> Path:
    """Make a private folder in the temporary one, or in /tmp if that is unusable or its path is too long."""
    with contextlib.suppress(OSError):
        parent = tempfile.gettempdir()
        if len(os.fsencode(parent)) <= MAX_PARENT_FOLDER_BYTES:
            return Path(tempfile.mkdtemp(prefix="relight-", dir=parent))
    try:
        return Path(tempfile.mkdtemp(prefix="relight-", dir="/tmp"))
    except OSError as error:
        raise ShortageError(f"cannot make a temporary folder ({error}); set TMPDIR to a writable one") from None
