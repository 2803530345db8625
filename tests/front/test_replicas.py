"""Two replicas, as real processes on the CPU."""

import asyncio
import re
import signal
import sys

import psutil
import pytest
from msgspec.structs import replace

from benchmarks import routing
from relight import AsyncLLM, SamplingParams
from relight.bench.chaos import make_bodies, run_chaos
from relight.bench.local_server import LocalServer
from relight.bench.scenarios import ChaosOptions, SoakOptions
from relight.bench.soak import run_soak
from relight.front.supervise.replicas import combine
from tests.support.checkpoints import SMOL
from tests.support.engines import made_up_ready
from tests.support.faults import hit
from tests.support.processes import RELIGHT, Server, run, wait_until
from tests.support.streams import Streams, body

POISON = 424242  # a seed
FLAGS = "--data-parallel-size=2", "--no-standby", "--kv-cache-tokens=4096"
BODIES = [body(number) for number in range(6)]


@pytest.fixture(scope="module")
def shared(tiny, hook):
    with Server(tiny, *FLAGS, "--step-timeout=1.5", env=hook.env | {"OMP_NUM_THREADS": "1"}) as server:
        server.expected = Streams(server, BODIES).outputs()
        yield server


@pytest.fixture
def pair(shared, hook):
    wait_until(lambda: all(replica["ready"] for replica in shared.status()["replicas"]), 120)
    yield shared
    hook.disarm()
    assert shared.idle()


def test_two_replicas_give_the_outputs_of_one_process(pair, llm, hook):
    hook.arm("time.sleep(0.005)")
    streams = Streams(pair, BODIES).moving()
    assert [replica["running"] for replica in pair.status()["replicas"]] == [3, 3]
    settings = [{name: value for name, value in each.items() if name != "prompt"} for each in BODIES]
    alone = llm.generate([each["prompt"] for each in BODIES], [SamplingParams(**each) for each in settings])
    assert [text for text, *_ in streams.outputs()] == [output.outputs[0].text for output in alone]


def test_the_status_the_metrics_and_the_log_cover_both(pair):
    status = pair.status()
    assert [(each["role"], each["replica"]) for each in status["processes"]] == [("engine", 0), ("engine", 1)]
    assert [each["kv"]["total_tokens"] for each in [status, *status["replicas"]]] == [8192, 4096, 4096]
    assert re.search(r"relight:replicas_ready\S+ 2.0", pair.http.get("/metrics").text)
    assert pair.log.count("a KV cache of 8192 tokens over 2 replicas") == 1


def test_a_soak_watches_each_replica(pair):
    local = LocalServer(pair.url, psutil.Process(pair.process.pid))
    report = asyncio.run(run_soak(local, SoakOptions(requests=20), 200))
    assert list(report.resident_bytes) == ["front", "engine (replica 0)", "engine (replica 1)"]
    assert (report.lost, report.held_tokens) == (0, 0)


@pytest.mark.parametrize(("sent", "replica"), [(signal.SIGKILL, 0), (signal.SIGSTOP, 1)], ids=["kill", "freeze"])
def test_streams_finish_unchanged_before_the_lost_replica_is_back(pair, hook, sent, replica):
    hook.arm("time.sleep(0.01)")
    before, streams = pair.status()["restarts"], Streams(pair, BODIES).moving(5)
    assert pair.status()["replicas"][replica]["running"] == 3
    hit(pair, "engine", sent, replica=replica)
    hook.arm("while os.path.exists(os.environ['RELIGHT_TEST_HOOK']): time.sleep(0.05)", when="not serving")
    assert streams.outputs() == pair.expected
    status = pair.status()
    assert (status["ready"], status["replicas"][replica]["ready"], status["restarts"]) == (True, False, before + 1)
    assert pair.http.get("/health").status_code == 200


@pytest.mark.slow
def test_a_request_that_crashes_both_replicas_fails_alone(pair, hook):
    before = pair.status()["restarts"]
    hook.arm(
        "os._exit(3)", when=f"serving and any(sequence_of(c).seed == {POISON} and c.end >= 40 for c in step.chunks)"
    )
    *replies, poisoned = Streams(pair, [*BODIES, body(POISON)]).join()
    assert "keeps crashing the engine" in poisoned.error
    assert [(reply.text, reply.tokens, reply.finish_reason) for reply in replies] == pair.expected
    assert (pair.status()["restarts"] - before, pair.status()["quarantined"]) == (4, 1)


@pytest.mark.slow
def test_chaos_waits_for_the_replica_that_it_hit(pair):
    options, before = ChaosOptions(streams=4, faults=4, interval=0.2), pair.status()["restarts"]
    local = LocalServer(pair.url, psutil.Process(pair.process.pid))
    report = asyncio.run(run_chaos(local, make_bodies(options, 200), options))
    assert (report.lost, report.changed, report.restarts - before) == (0, 0, 4)
    assert {fault.name for fault in report.faults} == {"engine (replica 0)", "engine (replica 1)"}
    assert all(fault.last_resumed for fault in report.faults)
    assert all(replica["ready"] for replica in pair.status()["replicas"])


def test_replicas_of_different_sizes_are_described_as_one():
    blank = made_up_ready()
    small = replace(blank, device_name="A", max_model_len=10, cache_tokens=16, host_tokens=1, notices=["x", "y"])
    large = replace(blank, device_name="B", max_model_len=30, cache_tokens=32, host_tokens=2, notices=["x"])
    assert combine([large, small]) == replace(small, device_name="B and A", cache_tokens=48, host_tokens=3)


FAILING_START = """
import os, psutil, sys, threading, time
from relight import LLM, StartupError

def kill_the_second():
    while len(engines := [p for p in psutil.Process().children() if "relight.engine" in p.cmdline()]) < 2:
        time.sleep(0.01)
    first, second = sorted(engines, key=lambda process: process.pid)
    first.suspend()
    second.kill()

threading.Thread(target=kill_the_second).start()
try:
    LLM(sys.argv[1], device="cpu", data_parallel_size=2, skip_tokenizer_init=True, step_timeout=600)
except StartupError as error:
    print(error, psutil.Process().children())
"""


def test_a_replica_that_cannot_start_fails_the_start_at_once_and_leaves_no_process(tiny):
    status, output, _ = run([sys.executable, "-c", FAILING_START, tiny], timeout=60)
    assert (status, output) == (0, "the engine was killed by SIGKILL []\n")


@pytest.mark.slow
def test_the_offline_benchmark_claims_no_limit_for_replicas(tiny):
    flags = "--workload=cpu-batch", "--runs=1", "--device=cpu", "--data-parallel-size=2"
    status, output, _ = run([*RELIGHT, "bench", "offline", tiny, *flags])
    assert (status, "limit         not known for several ranks or replicas" in output) == (0, True)


@pytest.mark.slow
def test_chats_hit_the_cache_more_often_when_routed_by_prefix():
    """Routing by load finds a history by chance, so it takes many chats for that chance to average out."""
    workload, tallies = routing.Workload(users=6, chats=54, turns=3, reply_tokens=24, pause=0.5), {}
    for policy in "prefix", "load":
        with AsyncLLM(SMOL, device="cpu", data_parallel_size=2, data_parallel_routing=policy) as llm:
            tallies[policy] = asyncio.run(routing.run(llm, workload))
    found = tallies["prefix"].cached_tokens / tallies["prefix"].findable_tokens
    gain = tallies["prefix"].hit_rate / tallies["load"].hit_rate
    print(f"by prefix: {found:.1%} of what could be found, and {gain:.2f} times the hits by load")
    assert found > 0.9
    assert gain > 1.1
