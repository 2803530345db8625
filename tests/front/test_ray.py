"""Real Ray clusters on this machine, with the tiny model on the CPU."""

import contextlib
import ipaddress
import itertools
import json
import os
import re
import signal
import socket
import sys
import textwrap

import psutil
import pytest
import zmq

from relight import LLM
from relight.core import sockets
from relight.core.errors import StartupError
from tests.support.checkpoints import ids
from tests.support.clusters import Cluster
from tests.support.faults import Hook, hit, pid_of
from tests.support.processes import RELIGHT, Server, run, wait_until
from tests.support.split import Counts
from tests.support.streams import Streams

ON_RAY = "--distributed-executor-backend=ray"
PIPELINED, REPLICATED = "--pipeline-parallel-size=2", "--data-parallel-size=2"
SLOWLY = "time.sleep(0.02)"
ONE_CPU = {"cpus": 1}
BODIES = [
    {"prompt": ids(20, number), "max_tokens": 100, "ignore_eos": True, "temperature": number % 2, "seed": number}
    for number in range(4)
]


@pytest.fixture(scope="module")
def expected(server):
    return Streams(server, BODIES).outputs()


@pytest.fixture
def hook(tmp_path):
    return Hook(tmp_path)


def beyond_loopback(*programs):
    def is_loopback(text):
        address = ipaddress.ip_address(text)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    found = [each for program in programs for each in program.listening()]
    assert len(found) > 2
    return [(address, process.cmdline()[:4]) for address, process in found if not is_loopback(address.ip)]


def speaks_zeromq(address):
    with socket.create_connection(address, timeout=0.5) as connection, contextlib.suppress(TimeoutError):
        return connection.recv(1) == b"\xff"


@contextlib.contextmanager
def strangers(addresses):
    """At each address they try to send and to receive, with no secret and with another. Yields those who receive."""
    context, peers = zmq.Context(), []
    try:
        for (host, port), kind, secret in itertools.product(addresses, [zmq.PUSH, zmq.PULL], [None, b"x" * 32]):
            peers.append(peer := context.socket(kind))
            if secret:
                sockets.connect(peer, f"tcp://{host}:{port}", secret)
            else:
                peer.connect(f"tcp://{host}:{port}")
            if kind == zmq.PUSH:
                peer.send(b"no message of ours", zmq.DONTWAIT)  # which would end whoever read it
        yield [peer for peer in peers if peer.type == zmq.PULL]
    finally:
        context.destroy(linger=0)


def streams_that_lose(node, cluster, server, hook):
    """Ray takes seconds to end a node's processes, and the streams must outlast that."""
    hook.arm("time.sleep(0.3)")
    streams = Streams(server, BODIES).moving(3)
    cluster.remove_node(node)
    wait_until(lambda: server.status()["restarts"])
    assert not any(reply.finish_reason for reply in streams.replies)
    hook.disarm()
    return streams


def script(code, *arguments, env=None):
    status, output, log = run([sys.executable, "-c", textwrap.dedent(code), *arguments], env=env)
    assert status == 0, log
    return json.loads(output)


def test_stages_on_two_nodes_lose_no_request_with_one_of_them(tiny, expected, hook):
    with Cluster(ONE_CPU, ONE_CPU, env=hook.env) as cluster:
        settings = cluster.env | {"GLOO_SOCKET_IFNAME": "the-front's"}
        with Server(tiny, ON_RAY, PIPELINED, "--no-standby", env=settings) as server:
            pids = [pid_of(server, "engine", rank) for rank in range(2)]
            nodes = list(map(cluster.node_of, pids))
            assert sorted(nodes) == [0, 1]
            assert "the-front's" not in psutil.Process(pids[0]).environ().values()
            assert beyond_loopback(cluster, server) == []

            found = cluster.listening() + server.listening()
            ours = [each for each, owner in found if owner.pid in (*pids, server.process.pid) and speaks_zeromq(each)]
            assert len(ours) == 5  # two for each rank's link, and one for the worker's commands
            with strangers(ours) as receivers:
                assert Streams(server, BODIES).outputs() == expected
                assert not any(receiver.poll(0) for receiver in receivers)

            streams = streams_that_lose(nodes[1], cluster, server, hook)
            wait_until(lambda: not (cluster.ranks() or server.status()["ready"]))
            cluster.add_node(cpus=1)
            assert streams.outputs() == expected
            assert (server.status()["restarts"], server.status()["quarantined"]) == (1, 0)
            assert re.match("Ray lost the worker of rank 1|rank 1 .* killed", server.status()["last_recovery"]["cause"])
            assert {cluster.node_of(rank.pid) for rank in cluster.ranks()} == {nodes[0], 2}

            server.process.terminate()
            assert (server.process.wait(30), cluster.ranks()) == (0, [])
            assert "SIGTERM" not in server.log


@pytest.mark.slow
def test_a_replica_serves_for_one_whose_node_is_gone_until_a_node_joins(tiny, expected, hook):
    with (
        Cluster(ONE_CPU, ONE_CPU, env=hook.env) as cluster,
        Server(tiny, ON_RAY, REPLICATED, "--no-standby", env=cluster.env) as server,
    ):
        nodes = [cluster.node_of(pid_of(server, "engine", replica=replica)) for replica in range(2)]
        assert (sorted(nodes), Streams(server, BODIES).outputs()) == ([0, 1], expected)
        assert streams_that_lose(nodes[0], cluster, server, hook).outputs() == expected
        assert [each["replica"] for each in server.status()["processes"]] == [1]
        cluster.add_node(cpus=1)
        assert cluster.node_of(pid_of(server, "engine", replica=0)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["prefill", "decode"])
def test_split_serving_on_two_nodes_loses_no_request_with_either(tiny, expected, hook, lost):
    layout = "--context-tensor-parallel-size=1", "--decoding-tensor-parallel-size=2", "--no-standby"
    with (
        Cluster({"cpus": 2}, ONE_CPU, env=hook.env) as cluster,
        Server(tiny, ON_RAY, *layout, env=cluster.env) as server,
    ):
        pids = {"prefill": pid_of(server, "prefill"), "decode": pid_of(server, "decode", replica=1)}
        assert {role: cluster.node_of(pid) for role, pid in pids.items()} == {"prefill": 1, "decode": 0}
        counts = Counts(server)
        assert Streams(server, BODIES).outputs() == expected
        assert counts.since() == {"prefill": 80, "decode": 4 * 99, "pulls": 4, "pulled_tokens": 80, "failed_pulls": 0}
        assert not any("memfd:relight" in each.path for each in psutil.Process(pids["decode"]).memory_maps())
        assert beyond_loopback(cluster, server) == []
        assert streams_that_lose(cluster.node_of(pids[lost]), cluster, server, hook).outputs() == expected
        assert server.idle()
        assert Streams(server, BODIES).outputs() == expected


@pytest.mark.slow
def test_prefill_and_decode_instances_share_a_gpu_if_there_is_no_other():
    code = """
        import json, os
        from relight.core.options import EngineOptions
        from relight.front.launch.ray.launcher import RayLauncher

        launcher = RayLauncher(EngineOptions("model", prefill_instances=2), dict(os.environ))
        seats = [launcher._seat(replica, 0) for replica in range(3)]
        print(json.dumps([[seat.role, seat.slots] for seat in seats]))
    """
    with Cluster({"gpus": 1}) as cluster:
        assert script(code, env=cluster.env) == [["prefill", 3], ["prefill", 3], ["decode", 3]]


@pytest.mark.slow
def test_with_no_room_left_requests_fail_with_the_cause_until_a_node_joins(tiny, expected, hook):
    impatient = "import relight.cli, relight.front.launch.ray.launcher as it; it.ROOM_TIMEOUT = 1; relight.cli.main()"
    command = [sys.executable, "-c", impatient, "serve", tiny, "--port=0", "--device=cpu", ON_RAY, "--no-standby"]
    with Cluster(ONE_CPU, env=hook.env) as cluster, Server(command=command, env=cluster.env) as server:
        streams = streams_that_lose(0, cluster, server, hook)
        assert ["no room for 1 s: the ranks need 1 CPU" in reply.error for reply in streams.join()] == [True] * 4
        assert server.http.get("/health").status_code == 503
        cluster.add_node(cpus=1)
        pid_of(server, "engine")
        assert Streams(server, BODIES).outputs() == expected


@pytest.mark.slow
def test_remote_ranks_are_replaced_and_die_with_the_front(tiny, expected, hook):
    with (
        Cluster({"cpus": 2}, {"cpus": 2}, env=hook.env) as cluster,
        Server(tiny, ON_RAY, "--tensor-parallel-size=2", "--step-timeout=5", env=cluster.env) as server,
    ):

        def cause_after(fault):
            pid_of(server, "standby")
            hook.arm(SLOWLY)
            streams = Streams(server, BODIES).moving(5)
            fault()
            hook.disarm()
            assert streams.outputs() == expected
            return server.status()["last_recovery"]["cause"]

        frozen, standby = pid_of(server, "engine", 1), pid_of(server, "standby")
        assert cause_after(lambda: os.kill(frozen, signal.SIGSTOP)).startswith("rank 1 of the engine was frozen")
        assert (psutil.pid_exists(frozen), pid_of(server, "engine")) == (False, standby)
        [crash] = server.status()["crashes"]
        assert (crash["rank"], crash["pid"]) == (1, frozen)
        assert re.search(rf"(?s)rank 1, pid {frozen}:\n.*worker.py.* in serve", crash["stack"])
        assert cause_after(lambda: hit(server, "engine", rank=1)) == "rank 1 of the engine was killed by SIGKILL"

        node = cluster.node_of(pid_of(server, "engine"))
        cause_after(lambda: cluster.remove_node(node))
        assert {cluster.node_of(pid_of(server, "engine", rank)) for rank in range(2)} == {1 - node}

        hit(server, "engine", signal.SIGSTOP)
        server.process.kill()
        wait_until(lambda: not cluster.ranks(), 20)


@pytest.mark.slow
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_local_ray_stays_on_loopback_and_ends_with_the_server(tiny, expected, tmp_path, sent, status):
    settings = {"RAY_ADDRESS": "", "HOME": str(tmp_path)}  # Ray keeps a token there
    with Server(tiny, "--worker-use-ray", "--no-standby", env=settings) as server:
        assert Streams(server, BODIES).outputs() == expected
        commands = [" ".join(process.info["cmdline"]).split(" --")[0] for process in server.survivors()]
        assert [command.endswith("raylet") for command in commands].count(True) == 1
        assert not any(command.endswith("dashboard.py") for command in commands)  # it asks for cloud metadata
        assert beyond_loopback(server) == []
        wait_until(lambda: server.log.count("POST /v1/completions") == len(BODIES))
        logged = len(server.log)
        server.process.send_signal(sent)
        assert server.process.wait(30) == status
        assert [line for line in server.log[logged:].splitlines() if "INFO shutting down" not in line] == []
        # When their node is killed, these two of Ray's take a minute or more to give up on it.
        late = {"ray::DashboardAgent", "ray::RuntimeEnvAgent"} if sent == signal.SIGKILL else set()
        wait_until(lambda: all(late & set(each.info["cmdline"] or []) for each in server.survivors()), 20)


@pytest.mark.slow
def test_a_local_group_listens_on_loopback_alone_and_never_imports_ray(tiny):
    with Server(tiny, PIPELINED, "--no-standby") as server:
        assert beyond_loopback(server) == []
        assert not [each for process in server.survivors() for each in process.memory_maps() if "_raylet" in each.path]


@pytest.mark.slow
def test_the_callers_own_connection_stays_and_ours_ends_with_its_last_user(tiny):
    code = """
        import json, sys, ray
        from relight import LLM

        def start():
            return LLM(sys.argv[1], device="cpu", distributed_executor_backend="ray")

        seen = []
        first, second = start(), start()
        first.close()
        seen.append(second.generate("a", use_tqdm=False)[0].finished)
        second.close()
        seen.append(ray.is_initialized())
        ray.init()
        start().close()
        seen.append(ray.is_initialized())
        left_open = start()
        print(json.dumps(seen))
    """
    with Cluster({"cpus": 2}) as cluster:
        assert script(code, tiny, env=cluster.env) == [True, False, True]
        wait_until(lambda: not cluster.ranks(), 20)


@pytest.mark.slow
def test_ranks_get_a_gpu_each_and_a_cluster_that_cannot_do_says_why(tiny):
    """The GPUs exist in Ray's books alone, and no rank is told to start."""
    code = """
        import json, os, pathlib, sys, time, msgspec, psutil
        from relight.core.errors import StartupError
        from relight.core.messages import Start
        from relight.core.options import EngineOptions
        from relight.front.checkpoint.config import describe_model
        from relight.front.launch import choose_launcher
        from relight.front.launch.ray import launcher as module

        sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
        options = EngineOptions("m", **sizes, distributed_executor_backend="ray")
        launcher = choose_launcher(options, dict(os.environ))
        engine, standby = launcher.launch(0), launcher.launch(0)
        spec = msgspec.structs.replace(describe_model(pathlib.Path(sys.argv[1]), None), folder="/nowhere")
        while not (all(child.pid for child in engine + standby) and engine[0].check("")):
            assert not engine[0].can_take(Start(options, spec))
            time.sleep(0.01)
        processes = [psutil.Process(child.pid) for child in engine + standby]
        seen = {"places": [(each.parent().ppid(), each.environ()["CUDA_VISIBLE_DEVICES"]) for each in processes]}
        seen["folder"] = engine[0].check("").cause
        nodes = launcher._placements[0].nodes
        nodes[2:] = [node._replace(address="127.0.0.2") for node in nodes[2:]]  # as if on another machine
        seen["seats"] = [(child.seat.host, child.seat.slot, child.seat.slots) for child in launcher.launch(0)]
        module.FIRST_ROOM_TIMEOUT = 2
        try:
            choose_launcher(options, dict(os.environ))
        except StartupError as error:
            seen["busy"] = str(error)
        print(json.dumps(seen))
    """
    with Cluster({"gpus": 3}, {"gpus": 3}) as cluster:
        seen = script(code, tiny, env=cluster.env | {"CUDA_VISIBLE_DEVICES": "7"})
        places = list(map(tuple, seen["places"]))
        assert (places[:4] == places[4:], len(set(places))) == (True, 4)
        assert places[0][0] == places[1][0] != places[2][0] == places[3][0]
        assert {gpu for _, gpu in places} <= {"0", "1", "2"}
        assert seen["seats"] == [["127.0.0.1", 0, 1]] * 2 + [["127.0.0.2", 0, 1]] * 2
        assert "has no folder /nowhere; every node needs the checkpoint" in seen["folder"]
        assert "need 4 GPUs, in sets of 2 on one node, and 4 of its 6 are taken" in seen["busy"]

        flags = ON_RAY, "--tensor-parallel-size=2", "--data-parallel-size=3", "--port=0"
        status, _, log = run([*RELIGHT, "serve", tiny, *flags], env=cluster.env)
        assert status == 1
        assert "too small: the ranks need 6 GPUs, in sets of 2 on one node, and its nodes have 3, 3, 0" in log


def test_without_ray_the_error_names_the_extra_before_the_model_is_looked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(StartupError, match=r"pip install 'relight\[ray\]'"):
        LLM("/no/such/model", distributed_executor_backend="ray")
