"""A child process, as the front holds it. The same program becomes an engine, a standby or a keeper."""

import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from relight.core.link import Link
from relight.core.messages import Command, Event, Failed, Ready

LONGEST_SOCKET_FOLDER = 70  # a Unix socket's whole path must stay under about 104 bytes
START_TIMEOUT = 3600  # seconds; large weights on a slow disk take a good part of this
REAP_TIMEOUT = 10
LAST_WORDS_TIMEOUT = 0.1
SENT_BY_OTHERS = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}


@dataclass(frozen=True)
class Loss:
    """Why a child is gone, or has to go."""

    cause: str
    from_outside: bool = False  # killed or frozen, so that it is unlikely to be its own work's doing
    frames: str = ""
    noticed: float = field(default_factory=time.monotonic)


class Child:
    def __init__(self, environment: dict[str, str]) -> None:
        parent = tempfile.gettempdir()
        parent = parent if len(os.fsencode(parent)) <= LONGEST_SOCKET_FOLDER else "/tmp"
        self._folder = Path(tempfile.mkdtemp(prefix="relight-", dir=parent))
        self.link = Link.to_engine(self._folder)
        # Only the child holds the other end of this pipe, so it closes the moment that the child exits.
        self.lifeline, child_end = os.pipe()
        try:
            self._process = subprocess.Popen(
                # As a module of its own: the caller's script may have no main guard.
                [sys.executable, "-P", "-m", "relight.engine", str(self._folder), str(os.getpid())],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[child_end],
                start_new_session=True,  # Ctrl-C is for the front to handle
            )
        except BaseException:
            self._clean_up()
            raise
        finally:
            os.close(child_end)
        self.pid = self._process.pid
        self.briefed: float | None = None  # when it was told what to start
        self.ready: Ready | None = None
        self._last_heard = time.monotonic()
        self._exit_watch = select.poll()
        self._exit_watch.register(self.lifeline, select.POLLIN)

    def send(self, command: Command) -> None:
        self.link.send(command)

    def news(self, role: str, timeout: float | None) -> Event | Loss | None:
        """Its next message, or its end, without waiting. With a `timeout`, silence for that long is its end too."""
        event = self.link.receive(0)
        if not event and self._exit_watch.poll(0):
            noticed = time.monotonic()
            if not self.reap():
                return Loss(f"the {role} is stuck in exiting", noticed=noticed)
            if (code := self._process.returncode) < 0:
                return Loss(f"the {role} was killed by {_signal_name(-code)}", -code in SENT_BY_OTHERS, noticed=noticed)
            # Its last message may still be on the way through ZeroMQ's thread.
            if not (event := self.link.receive(LAST_WORDS_TIMEOUT)):
                return Loss(f"the {role} exited with status {code}", noticed=noticed)
        if not event:
            return None if timeout is None else self._silence(role, timeout)
        self._last_heard = time.monotonic()
        return Loss(event.reason, frames=event.frames) if isinstance(event, Failed) else event

    def kill(self) -> None:
        """A child holds nothing worth a polite exit."""
        self._process.kill()

    def reap(self) -> bool:
        """Kill it, and say whether it is really gone, so that nothing of it can still run on the device."""
        self.kill()
        deadline = time.monotonic() + REAP_TIMEOUT
        while self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)  # `Popen.wait` would sleep for up to 50 ms at a time
        return self._process.returncode is not None

    def close(self) -> bool:
        """`reap`, for good. Nothing may be sending or receiving any more."""
        reaped = self.reap()
        self._clean_up()
        return reaped

    def _silence(self, role: str, timeout: float) -> Loss | None:
        now = time.monotonic()
        if not self.ready:  # loading and compiling take as long as they take, unless the process is frozen
            if self.briefed and now - self.briefed > START_TIMEOUT:
                return Loss(f"the {role} did not start in {START_TIMEOUT} s")
            if now - self._last_heard > timeout / 4 and not self._frozen():
                self._last_heard = now
        if now - self._last_heard <= timeout:
            return None
        if self._frozen():
            return Loss(f"the {role} was frozen for longer than --step-timeout", from_outside=True)
        return Loss(f"the {role} finished no step within --step-timeout") if self.ready else None

    def _frozen(self) -> bool:
        try:
            return psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        except psutil.NoSuchProcess:
            return False

    def _clean_up(self) -> None:
        self.link.close()
        os.close(self.lifeline)
        shutil.rmtree(self._folder, ignore_errors=True)


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
