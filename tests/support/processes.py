"""Real `relight` processes, on loopback."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import uuid

import httpx
import psutil

RELIGHT = [sys.executable, "-m", "relight"]
MARK = "RELIGHT_TEST_RUN"  # in the environment, so that it passes to all descendants, orphans too


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.01)
    return result


class Program:
    """A command with a temporary folder of its own, and everything that it starts."""

    def __init__(self, command, *, cwd=None, env=None, stdin=subprocess.DEVNULL, stderr=None):
        self._mark = uuid.uuid4().hex
        self._stack = contextlib.ExitStack()
        self.temporary = self._stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        self._out, self._err = (self._stack.enter_context(tempfile.TemporaryFile("a+")) for _ in "oe")  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            # Ray's processes take titles, which would overwrite the mark but for SPT_NOENV.
            env=os.environ | {MARK: self._mark, "SPT_NOENV": "1", "TMPDIR": self.temporary} | (env or {}),
            stdin=stdin,
            stdout=self._out,
            stderr=stderr or self._err,
        )

    @property
    def output(self):
        return os.pread(self._out.fileno(), 2**24, 0).decode()

    @property
    def log(self):
        return os.pread(self._err.fileno(), 2**24, 0).decode()

    def survivors(self):
        found = psutil.process_iter(["environ", "cmdline"])
        return [process for process in found if (process.info["environ"] or {}).get(MARK) == self._mark]

    def listening(self):
        """The address of each TCP socket on which one of its processes listens, with that process."""
        found = []
        for process in self.survivors():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [(each.laddr, process) for each in process.net_connections() if each.status == "LISTEN"]
        return found

    def sockets_left(self):
        return [name for name in os.listdir(self.temporary) if name.startswith("relight-")]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.survivors():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.communicate()
        print(self.log, file=sys.stderr)  # pytest shows it if the test failed
        self._stack.close()


def relight_after(code):
    """The `relight` command, in a process that runs this code first."""
    return [sys.executable, "-c", f"{code}\nfrom relight.cli import main\nraise SystemExit(main())"]


def run(command, timeout=240, **settings):
    """Run to the end, which must leave nothing behind. Returns the status, the output and the log."""
    with Program(command, **settings) as program:
        status = program.process.wait(timeout)
        assert (program.survivors(), program.sockets_left()) == ([], [])
        return status, program.output, program.log


class Server(Program):
    def __init__(self, model=None, *flags, device="cpu", command=None, trust=True, **settings):
        super().__init__(command or [*RELIGHT, "serve", model, "--port=0", f"--device={device}", *flags], **settings)
        try:
            wait_until(lambda: "serving on" in self.log or self.process.poll() is not None, 240)
            assert "serving on" in self.log, self.log
            self.url = re.search(r'serving on ([^\s"]+)', self.log)[1]
        except BaseException:
            self.__exit__()
            raise
        self.trust = trust
        self.http = httpx.Client(base_url=self.url, timeout=120, verify=trust, trust_env=False)
        self._stack.enter_context(self.http)

    def status(self):
        return self.http.get("/status").json()

    def idle(self):
        status = self.status()
        return (status["running"], status["waiting"], status["kv"]["held_tokens"]) == (0, 0, 0)

    def post(self, route, **body):
        response = self.http.post(route, json=body)
        assert response.status_code == 200, response.text
        return events(response.text) if body.get("stream") else response.json()

    def complete(self, prompt="The sky is", **body):
        return self.post("/v1/completions", prompt=prompt, **body)

    def chat(self, content="Hello", **body):
        return self.post("/v1/chat/completions", **{"messages": [{"role": "user", "content": content}]} | body)


def events(text):
    *found, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    found = [event for event in found if event != ": keep-alive"]
    assert all(event.startswith("data: ") for event in found)
    return [json.loads(event[6:]) for event in found]
