"""The children's program, as a subprocess of this one."""

import os
import subprocess
import sys
import time
from typing import Any

import psutil

from relight.front.launch.child import REAP_TIMEOUT


class Program(subprocess.Popen[bytes]):
    def __init__(self, way_to_front: str, environment: dict[str, str], **settings: Any) -> None:
        # As a module of its own: the caller's script may have no main guard.
        command = [sys.executable, "-P", "-m", "relight.engine", way_to_front, str(os.getpid())]
        # In a session of its own: Ctrl-C is for the front to handle.
        super().__init__(command, env=environment, start_new_session=True, **settings)

    def reap(self) -> int | None:
        """Kill it, and return its status once it is really gone."""
        self.kill()
        deadline = time.monotonic() + REAP_TIMEOUT
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)  # `wait` would sleep for up to 50 ms at a time
        return self.poll()

    def frozen(self) -> bool:
        try:
            return psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        except psutil.NoSuchProcess:
            return False
