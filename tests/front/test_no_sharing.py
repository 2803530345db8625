"""A machine whose processes cannot share the GPU, as on WSL2 or in exclusive compute mode."""

import os
import re
from pathlib import Path

import pytest

from tests.support.faults import hit
from tests.support.processes import Server

HOOKS = Path(__file__).parents[1] / "support" / "no_sharing"
CAUSES = {
    "export": "cuIpcGetMemHandle: operation not supported",
    "import": "cuIpcOpenMemHandle_v2: operation not supported",
    "context": "a second process cannot use GPU 0 .*busy or unavailable",
}
DEVICES = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]


def serve(tiny, device, fault, *flags):
    path = os.pathsep.join(filter(None, [str(HOOKS), os.environ.get("PYTHONPATH")]))
    env = {"PYTHONPATH": path, "RELIGHT_TEST_NO_SHARING": fault}
    if device == "cpu":
        env["RELIGHT_TEST_CPU_SHARING"] = "1"
    return Server(tiny, "--dtype=float32", "--kv-cache-tokens=2048", "--enforce-eager", *flags, device=device, env=env)


def text(server):
    return server.complete(temperature=0, max_tokens=8)["choices"][0]["text"]


def roles(server):
    return [process["role"] for process in server.status()["processes"]]


@pytest.mark.parametrize(
    ("device", "fault"),
    [
        ("cpu", "import"),
        *(pytest.param("cpu", fault, marks=pytest.mark.slow) for fault in ("export", "context")),
        *(pytest.param("cuda", fault, marks=pytest.mark.gpu) for fault in CAUSES),
    ],
)
def test_the_default_server_starts_without_a_standby_says_so_and_still_recovers(tiny, device, fault):
    with serve(tiny, device, fault) as server:
        assert len(re.findall(f"there is no standby, because .*{CAUSES[fault]}", server.log)) == 1
        assert roles(server) == ["engine"]
        before = text(server)
        hit(server, "engine")
        assert text(server) == before
        assert (server.status()["restarts"], roles(server)) == (1, ["engine"])


@pytest.mark.parametrize("device", DEVICES)
def test_split_serving_hands_over_by_tcp_where_memory_cannot_be_exported(tiny, device):
    with serve(tiny, device, "export", "--prefill-instances=1", "--no-standby") as server:
        assert re.search(f"handed over by TCP, .*{CAUSES['export']}", server.log)
        assert server.complete("The sky is " * 20, max_tokens=8, ignore_eos=True)["usage"]["completion_tokens"] == 8
        hand_over = server.status()["hand_over"]
        assert (hand_over["pulls"], hand_over["failed_pulls"]) == (1, 0)
