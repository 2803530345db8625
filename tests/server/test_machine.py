"""The machine runs short of something, or nobody reads the log. The server is real, and so are most of the limits."""

import contextlib
import fcntl
import json
import os
import random
import re
import resource
import shutil
import signal
import socket
import ssl
import threading

import httpx
import psutil
import pytest
import trustme

from tests.support.faults import Hook, Shortages, hit, pid_of
from tests.support.processes import Server, relight_after, wait_until
from tests.support.streams import Streams, body

SEED = int(os.environ.get("SHORTAGES_SEED", "0"))
SLOWLY = "time.sleep(0.01)"
BODIES = [body(number) for number in range(2)]
LOW_LIMITS = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (512, 1024))"
SIGNS = {
    "descriptors": "Too many open files",
    "processes": "cannot start a process: [Errno 11]",
    "temporary folder": "No space left on device",
    "threads in the child": "killed by SIGABRT",
}


class PipedServer(Server):
    """Its standard error is a pipe, which is read only while `reading` is set."""

    def __init__(self, **settings):
        self.reading, self._read = threading.Event(), bytearray()
        self.reading.set()
        read_end, write_end = os.pipe()
        fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, 4096)
        threading.Thread(target=self._read_log, args=[read_end], daemon=True).start()
        try:
            super().__init__(stderr=write_end, **settings)
        finally:
            os.close(write_end)

    def _read_log(self, read_end):
        with open(read_end, "rb", buffering=0) as pipe:
            while self.reading.wait() and (data := pipe.read(4096)):
                self._read += data.replace(b"~", b"")  # The tests fill the pipe with these.

    @property
    def log(self):
        return self._read.decode(errors="replace")


@contextlib.contextmanager
def started(tiny, folder, *flags, first=LOW_LIMITS):
    hook, shortages = Hook(folder), Shortages(folder)
    command = [*relight_after(first), "serve", tiny, "--port=0", "--device=cpu", "--disable-log-stats", *flags]
    with PipedServer(command=command, env=hook.env | shortages.env | {"OMP_NUM_THREADS": "1"}) as server:
        server.hook, server.shortages = hook, shortages
        server.expected = Streams(server, BODIES).outputs()
        try:
            yield server
        finally:
            server.reading.set()


@pytest.fixture(scope="module")
def shared(tiny, tmp_path_factory):
    with started(tiny, tmp_path_factory.mktemp("faults"), "--enable-log-requests", "--max-log-len=9999") as server:
        yield server


@pytest.fixture
def server(shared):
    shared.logged = len(shared.log)
    shared.hook.arm(SLOWLY)
    yield shared
    shared.hook.disarm()
    shared.reading.set()
    assert Streams(shared, BODIES).outputs() == shared.expected


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=120)


def read_to_end(client):
    with client, client.makefile("rb") as reply:
        return reply.read()


def post(server, request):
    content = json.dumps(request)
    head = f"Host: localhost\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
    (client := connect(server)).sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{content}".encode())
    return client


@pytest.fixture
def _many_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_soft_limit_on_descriptors_is_raised_to_the_hard_one(server):
    assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (1024, 1024)
    assert re.search(r"the limit on open files is 1024, so connections past \d{3} wait", server.log)


@pytest.mark.usefixtures("_many_descriptors")
def test_a_kill_under_more_connections_than_descriptors_loses_no_stream(server):
    pid_of(server, "standby")
    front, engine = psutil.Process(server.process.pid), pid_of(server, "engine")
    beside = Streams(server, BODIES).moving()
    os.kill(engine, signal.SIGSTOP)  # No request ends until all have come.
    request = {"prompt": "a", "max_tokens": 2, "ignore_eos": True, "stream": True}
    clients = [post(server, request) for _ in range(1100)]
    wait_until(lambda: front.num_fds() > 900)
    os.kill(engine, signal.SIGKILL)
    replies = list(map(read_to_end, clients))
    assert sum(b'"finish_reason":"length"' in reply and b"[DONE]" in reply for reply in replies) == 1100
    assert beside.outputs() == server.expected
    assert "Too many open files" not in server.log[server.logged :]


@pytest.mark.slow
@pytest.mark.usefixtures("_many_descriptors")
def test_connections_that_bring_no_request_give_way(server):
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(connect(server)) for _ in range(1100)]
        assert httpx.get(f"{server.url}/health", timeout=25, trust_env=False).status_code == 200
        assert silent[0].recv(1) == b""


def test_endless_headers_and_trailers_are_cut_off(server):
    for before in b"", b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\n":
        with connect(server) as client:
            client.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\n" + before)
            with pytest.raises(ConnectionError):
                client.sendall(b"x-filler: " + b"a" * 2**25)
    assert server.http.get("/health", headers={"x-filler": "a" * 60000}).status_code == 200
    assert "limit of 65536 bytes" in server.http.get("/health", headers={"x-filler": "a" * 66000}).text


def dropped_lines(server):
    return float(re.search(r"^relight:dropped_log_lines_total\S+ (\S+)", server.http.get("/metrics").text, re.M)[1])


def fill_the_log(server):
    """Fill the pipe with the front's own lines, and then the queue with what the engine prints."""
    server.reading.clear()
    for _ in range(20):
        assert server.http.post("/v1/completions", json={"prompt": "~" * 900, "max_tokens": 1}, timeout=20).is_success
    server.hook.arm("disarm()\nfor fd in 1, 2: os.write(fd, (b'~' * 9999 + b'\\n') * 300)")
    server.complete(max_tokens=1)
    wait_until(lambda: dropped_lines(server))


def test_a_log_that_nobody_reads_stops_nothing_and_its_lines_are_counted(server):
    pid_of(server, "standby")
    fill_the_log(server)
    server.hook.arm(SLOWLY)
    streams = Streams(server, BODIES).moving(5)
    hit(server, "engine")
    assert (streams.outputs(), server.http.get("/health").status_code) == (server.expected, 200)
    assert dropped_lines(server)
    server.reading.set()

    def announced():
        return sum(map(int, re.findall(r"(\d+) log lines were dropped", server.log)))

    # More lines may be dropped until the queue has drained, such as the one about the next standby.
    wait_until(lambda: announced() == dropped_lines(server))


def wait_for_a_failed_launch(server, name, count=1):
    before = server.log.count(SIGNS[name])
    wait_until(lambda: server.log.count(SIGNS[name]) >= before + count)


def open_files(server):
    """The front's descriptors other than TCP connections, and its folders of sockets."""
    front = psutil.Process(server.process.pid)
    return front.num_fds() - len(front.net_connections("tcp")), len(server.sockets_left())


def recover_through(server, names, rng, cold=True, failures=1):
    """Kill the engine, and the standby too if `cold`, while each of these resources in turn is lacking."""
    standby, engine = pid_of(server, "standby"), pid_of(server, "engine")
    before, streams = open_files(server), Streams(server, BODIES).moving(rng.randint(1, 20))
    with contextlib.ExitStack() as lacking:
        lacking.enter_context(server.shortages.of(server, names[0]))
        for pid in [standby, engine] if cold else [engine]:
            os.kill(pid, signal.SIGKILL)
        wait_for_a_failed_launch(server, names[0], failures)
        for name in names[1:]:
            with lacking.pop_all():  # The next shortage begins before this one ends.
                lacking.enter_context(server.shortages.of(server, name))
            wait_for_a_failed_launch(server, name, failures)
        if not cold:
            assert streams.outputs() == server.expected
    assert server.http.get("/health").status_code == 200
    assert streams.outputs() == server.expected
    pid_of(server, "standby")
    wait_until(lambda: open_files(server) == before, 10)


def test_a_recovery_outlasts_a_shortage_of_each_resource(server):
    rng = random.Random(SEED)
    recover_through(server, rng.sample(Shortages.RESOURCES, 4), rng)


@pytest.mark.slow
@pytest.mark.parametrize("cold", [True, False], ids=["cold", "standby"])
@pytest.mark.parametrize("name", Shortages.RESOURCES)
def test_a_recovery_outlasts_a_longer_shortage_of_one(server, name, cold):
    recover_through(server, [name], random.Random(f"{SEED} {name}"), cold, failures=4)


@pytest.mark.slow
def test_a_cleaner_may_remove_the_sockets_and_the_temporary_folder_itself(server):
    standby, streams = pid_of(server, "standby"), Streams(server, BODIES).moving(5)
    shutil.rmtree(server.temporary)
    try:
        hit(server, "engine")
        wait_until(lambda: pid_of(server, "engine") == standby)
        [starting] = wait_until(lambda: [each for each in server.status()["processes"] if not each["ready"]])
        shutil.rmtree(psutil.Process(starting["pid"]).cmdline()[-3])
        assert streams.outputs() == server.expected
        assert pid_of(server, "standby") != starting["pid"]
    finally:
        os.makedirs(server.temporary, exist_ok=True)


@pytest.mark.slow
def test_without_uvloop_idle_connections_time_out_and_a_full_log_does_not_delay_the_exit(tiny, tmp_path):
    first = "import sys, relight.server.connections as it; sys.modules['uvloop'] = None; it.HEAD_TIMEOUT = 1"
    with started(tiny, tmp_path, "--no-standby", "--enable-log-requests", first=first) as server:
        assert not any("uvloop" in each.path for each in psutil.Process(server.process.pid).memory_maps())
        server.hook.arm("time.sleep(0.03)")
        streams, silent, partial = Streams(server, BODIES), connect(server), connect(server)
        partial.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /hea")
        assert (read_to_end(silent), read_to_end(partial).count(b"200 OK")) == (b"", 1)
        assert streams.outputs() == server.expected
        fill_the_log(server)
        server.process.terminate()
        assert server.process.wait(15) == 0


@pytest.mark.slow
def test_a_front_beyond_repair_fails_its_requests_and_exits_with_status_1(tiny, tmp_path):
    first = f"""if True:
        import os
        from relight.front.dispatch.dispatcher import Dispatcher
        from relight.front.supervise import own_errors

        own_errors.MAX_ERRORS, own_errors.MAX_ERROR_SECONDS, apply = 1, 0, Dispatcher.apply
        Dispatcher.apply = lambda *given: 1 / 0 if os.path.exists("{tmp_path}/broken") else apply(*given)
    """
    with started(tiny, tmp_path, "--no-standby", first=first) as server:
        server.hook.arm("time.sleep(0.05)")
        streams = Streams(server, BODIES).moving()
        (tmp_path / "broken").touch()
        assert ["the front is beyond repair" in reply.error for reply in streams.join()] == [True, True]
        assert (server.process.wait(30), server.survivors(), server.sockets_left()) == (1, [], [])
        wait_until(lambda: "relight: error: the front is beyond repair: the front hit ZeroDivisionError" in server.log)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "import sys; sys.modules['uvloop'] = None"], ids=["uvloop", "asyncio"])
def test_tls_is_served_and_a_failed_handshake_leaves_nothing_open(tiny, tmp_path, first):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    authority.configure_trust(trust)
    flags = "--port=0", "--device=cpu", "--no-standby", f"--ssl-certfile={tmp_path}/server.pem"
    with Server(command=[*relight_after(first), "serve", tiny, *flags], trust=trust) as server:
        assert server.complete()["choices"]
        front = psutil.Process(server.process.pid)
        before, silent = front.num_fds(), connect(server)
        for _ in range(20):
            connect(server).close()
            with contextlib.suppress(ConnectionError):
                read_to_end(post(server, {}))
        with contextlib.suppress(ConnectionError):
            assert read_to_end(silent) == b""
        wait_until(lambda: front.num_fds() <= before, 10)
        assert server.complete()["choices"]
        assert "Traceback" not in server.log
