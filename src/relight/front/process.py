"""An engine's process, as the front holds it."""

import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from relight.core.errors import EngineUnavailableError
from relight.core.link import Link
from relight.core.messages import Command, Event

LONGEST_SOCKET_FOLDER = 70  # a Unix socket's whole path must stay under about 104 bytes
REAP_TIMEOUT = 30
LAST_WORDS_TIMEOUT = 0.1


class EngineProcess:
    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        parent = parent if len(os.fsencode(parent)) <= LONGEST_SOCKET_FOLDER else "/tmp"
        self._folder = Path(tempfile.mkdtemp(prefix="relight-", dir=parent))
        self._link = Link.to_engine(self._folder)
        # Only the child holds the other end of this pipe, so it closes the moment that the child exits.
        self._lifeline, child_end = os.pipe()
        self._process = subprocess.Popen(
            # As a module of its own: the caller's script may have no main guard.
            [sys.executable, "-P", "-m", "relight.engine", str(self._folder), str(os.getpid())],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.DEVNULL,
            pass_fds=[child_end],
            start_new_session=True,  # Ctrl-C is for the front to handle
        )
        os.close(child_end)
        self.pid = self._process.pid

    def send(self, command: Command) -> None:
        self._link.send(command)

    def receive(self, timeout: float) -> Event | None:
        """The next event, or None after `timeout` seconds. Raises once the engine is gone and all it sent is read."""
        if event := self._link.receive(timeout, unless=self._lifeline):
            return event
        watch = select.poll()
        watch.register(self._lifeline, select.POLLIN)
        if not watch.poll(0):
            return None
        # Its last message may still be on the way through ZeroMQ's thread.
        if event := self._link.receive(LAST_WORDS_TIMEOUT):
            return event
        code = self._process.wait(REAP_TIMEOUT)
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        raise EngineUnavailableError(f"the engine process {how}")

    def kill(self) -> None:
        """An engine holds nothing worth a polite exit."""
        self._process.kill()
        self._process.wait(REAP_TIMEOUT)

    def close(self) -> None:
        """Nothing may be sending or receiving any more."""
        self.kill()
        self._link.close()
        os.close(self._lifeline)
        shutil.rmtree(self._folder, ignore_errors=True)
