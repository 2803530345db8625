"""Faults that need a seam. The product has none, so Python's own start-up hook makes one in each engine process."""

import contextlib
import os
import resource
import signal
import textwrap
from pathlib import Path

from tests.support.processes import wait_until

DEVICE_ASSERT = "torch._assert_async(torch.zeros((), dtype=torch.bool, device='cuda'))"


class Hook:
    """Code that an engine runs before each step, with `engine`, `runner`, `step` and `disarm()` in scope."""

    def __init__(self, folder):
        self._file = folder / "hook.py"
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent / "hooks"), os.environ.get("PYTHONPATH")]))
        self.env = {"RELIGHT_TEST_HOOK": str(self._file), "PYTHONPATH": path}

    def install(self, monkeypatch):
        """For an `LLM` in this process, whose children get its path."""
        monkeypatch.setenv("RELIGHT_TEST_HOOK", str(self._file))
        monkeypatch.syspath_prepend(Path(__file__).parent / "hooks")

    def arm(self, code, *, when="serving"):
        draft = self._file.with_suffix(".new")
        draft.write_text(f"import os, signal, time, torch\nif {when}:\n{textwrap.indent(code, '    ')}\n")
        draft.replace(self._file)

    def disarm(self):
        self._file.unlink(missing_ok=True)


class Shortages:
    """Takes resources from a server that was started with `env` and a `Hook`'s.

    Descriptors run out for real. The rest is injected, because root ignores the limits on processes and on folders.
    """

    RESOURCES = "descriptors", "processes", "temporary folder", "threads in the child"

    def __init__(self, folder):
        self._folder = folder
        self.env = {"RELIGHT_TEST_SHORTAGES": str(folder)}

    @contextlib.contextmanager
    def of(self, server, name):
        with contextlib.ExitStack() as restore:
            if name == "descriptors":
                limits = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
                restore.callback(resource.prlimit, server.process.pid, resource.RLIMIT_NOFILE, limits)
                # `poll` refuses more descriptors than the limit, and the front watches three for each child.
                resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (9, limits[1]))
            else:
                (self._folder / name).touch()
                restore.callback((self._folder / name).unlink)
            yield


def pid_of(front, role, rank=0, replica=0):
    """Of a server's or an `LLM`'s child, once it is ready."""

    def ready():
        wanted = {"role": role, "rank": rank, "replica": replica, "ready": True}
        return [each["pid"] for each in front.status()["processes"] if wanted.items() <= each.items()]

    return wait_until(ready, 120)[0]


def hit(front, role, sent=signal.SIGKILL, rank=0, replica=0):
    os.kill(pid := pid_of(front, role, rank, replica), sent)
    return pid
