"""Ranks on two hosts with addresses of their own, so that nothing between them can go by loopback."""

import json
import subprocess

import pytest

from relight import SamplingParams
from tests.support.checkpoints import ids
from tests.support.hosts import ray_on, two_hosts
from tests.support.processes import Program, wait_until

pytestmark = pytest.mark.slow

PROMPTS = [ids(20 + 9 * seed, seed) for seed in range(4)]
SETTINGS = {"temperature": 1.0, "seed": 1, "max_tokens": 40, "ignore_eos": True}
SCRIPT = f"""
import json, sys
from relight import LLM, SamplingParams

with LLM(sys.argv[1], device="cpu", distributed_executor_backend="ray", **json.loads(sys.argv[2])) as llm:
    outputs = llm.generate({PROMPTS}, SamplingParams(**{SETTINGS}), use_tqdm=False)
    print(json.dumps([[output.outputs[0].token_ids for output in outputs], llm.status()]), flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("across", ["pipeline_parallel_size", "data_parallel_size", "decode_instances"])
def test_tensor_pairs_on_two_hosts_give_the_outputs_of_one_process(tiny, llm, across, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)  # which ranks that ran within this process have set
    plain = llm.generate(PROMPTS, SamplingParams(**SETTINGS), use_tqdm=False)
    sizes = json.dumps({across: 1 if across == "decode_instances" else 2, "tensor_parallel_size": 2})
    with (
        two_hosts() as hosts,
        ray_on(hosts, cpus=2) as (settings, nodes),
        Program(hosts[0].python("-c", SCRIPT, tiny, sizes), env=settings, stdin=subprocess.PIPE) as front,
    ):
        wait_until(lambda: front.output or front.process.poll() is not None, 240)
        tokens, status = json.loads(front.output)
        assert (tokens, status["restarts"]) == ([output.outputs[0].token_ids for output in plain], 0)

        pids = {process["pid"] for process in status["processes"]}
        for host, node in zip(hosts, nodes, strict=True):
            ranks = [process for process in node.survivors() if process.pid in pids]
            assert len(ranks) == 2
            # A replica that lies on one host opens no port to the other.
            expected = {"127.0.0.1"} | ({host.address} if across == "pipeline_parallel_size" else set())
            lends = any(each["role"] == "prefill" and each["pid"] == ranks[0].pid for each in status["processes"])
            assert listening(host, ranks) == expected | ({host.address} if lends else set())
        assert status["hand_over"]["pulls"] == (4 if across == "decode_instances" else 0)

        front.process.communicate(timeout=60)
        assert front.process.returncode == 0
        assert not [process for node in nodes for process in node.survivors() if process.pid in pids]


def listening(host, processes):
    command = ["ss", "--net", host.name, "--no-header", "--listening", "--tcp", "--numeric", "--processes"]
    lines = subprocess.check_output(command, text=True).splitlines()
    ours = [line for line in lines if any(f"pid={process.pid}," in line for process in processes)]
    return {line.split()[3].rpartition(":")[0] for line in ours}
