"""Ray clusters of several nodes on this machine, on loopback. Each is a process, so that pytest never imports Ray."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.processes import Program, wait_until

ROOT = Path(__file__).parents[2]


class Cluster(Program):
    """The head has no resources, so that any node with ranks can be removed. Those count from 0."""

    def __init__(self, *nodes, env=None):
        super().__init__([sys.executable, "-m", __name__], cwd=ROOT, env=env, stdin=subprocess.PIPE)
        try:
            address = self._answer(0)
            self._raylets = []
            for resources in nodes:
                self.add_node(**resources)
        except BaseException:
            self.__exit__()
            raise
        self.env = {"RAY_ADDRESS": address, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "disabled"}

    def add_node(self, cpus=0, gpus=0):
        self._raylets.append(int(self._ask(f"add {cpus} {gpus}")))

    def remove_node(self, number):
        self._ask(f"remove {number}")

    def node_of(self, pid):
        return self._raylets.index(psutil.Process(pid).parent().ppid())

    def ranks(self):
        return [process for process in self.survivors() if "relight.engine" in (process.info["cmdline"] or [])]

    def _ask(self, line):
        answered = len(self.output.splitlines())
        os.write(self.process.stdin.fileno(), f"{line}\n".encode())
        return self._answer(answered)

    def _answer(self, number):
        wait_until(lambda: self.output.count("\n") > number or self.process.poll() is not None, 120)
        return self.output.splitlines()[number]


def main():
    from ray import cluster_utils

    from relight.front.launch.ray.connection import private_nodes

    with private_nodes({}):
        cluster, nodes = cluster_utils.Cluster(enable_token_auth=False), []
        cluster.add_node(num_cpus=0, include_dashboard=False, no_monitor=True, include_log_monitor=False)
        print(cluster.address, flush=True)
        for line in sys.stdin:
            match line.split():
                case "add", cpus, gpus:
                    nodes.append(cluster.add_node(num_cpus=int(cpus), num_gpus=int(gpus)))
                    print(nodes[-1].all_processes["raylet"][0].process.pid, flush=True)
                case "remove", number:
                    cluster.remove_node(nodes[int(number)], allow_graceful=False)
                    print("removed", flush=True)


if __name__ == "__main__":
    main()
