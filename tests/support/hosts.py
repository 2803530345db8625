"""Two hosts on this machine: network namespaces that a virtual cable joins to each other, and to nothing else."""

import contextlib
import shutil
import subprocess
import sys
import uuid
from typing import NamedTuple

import pytest

from tests.support.clusters import ROOT
from tests.support.processes import Program, wait_until


class Host(NamedTuple):
    name: str
    address: str

    def python(self, *arguments):
        return ["ip", "netns", "exec", self.name, sys.executable, *arguments]


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


@contextlib.contextmanager
def two_hosts():
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    hosts = [Host(f"relight-{uuid.uuid4().hex[:8]}", f"192.0.2.{number}") for number in (1, 2)]
    with contextlib.ExitStack() as made:
        try:
            for host in hosts:
                ip(f"netns add {host.name}")
                made.callback(ip, f"netns delete {host.name}")
        except subprocess.CalledProcessError:
            pytest.skip("needs the right to make network namespaces")
        ip(f"link add cable netns {hosts[0].name} type veth peer name cable netns {hosts[1].name}")
        for host in hosts:
            for setting in f"address add {host.address}/24 dev cable", "link set cable up", "link set lo up":
                ip(f"-n {host.name} {setting}")
        yield hosts


@contextlib.contextmanager
def ray_on(hosts, cpus):
    """A node on each host, made by `ray start`. Yields the environment that finds them, and the nodes."""
    settings = {"RAY_ADDRESS": f"{hosts[0].address}:6379", "RAY_AUTH_MODE": "disabled"}
    with contextlib.ExitStack() as started:
        nodes = []
        for host in hosts:
            role = [f"--address={settings['RAY_ADDRESS']}"] if nodes else ["--head", "--include-dashboard=false"]
            flags = f"--node-ip-address={host.address}", f"--num-cpus={cpus}", "--object-store-memory=100000000"
            command = host.python("-um", __name__, *role, *flags, "--disable-usage-stats", "--block")
            nodes.append(node := started.enter_context(Program(command, cwd=ROOT, env={"RAY_AUTH_MODE": "disabled"})))
            wait_until(lambda node=node: "Ray runtime started" in node.output or node.process.poll() is not None, 120)
            assert node.process.poll() is None, node.output
        yield settings, nodes


if __name__ == "__main__":
    from ray._private.node import Node
    from ray.scripts.scripts import start

    Node.start_api_server = lambda *_, **__: None  # it would call the clouds' metadata addresses
    start()
