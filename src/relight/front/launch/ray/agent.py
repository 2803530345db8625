"""The actor that holds one rank's GPU or CPU, and runs that rank's engine, standby and keeper on it."""

import contextlib
import os
import socket
import subprocess
from typing import NamedTuple

import psutil
import ray

from relight.core.version import VERSION
from relight.front.launch.program import Program


class Node(NamedTuple):
    id: str
    name: str
    address: str
    version: str


class Order(NamedTuple):
    ticket: bytes | None  # until the process has started
    folders: list[str]  # to look for


class State(NamedTuple):
    pid: int
    status: int | None
    frozen: bool
    missing: list[str]


class Agent:
    """Its children exit when it does, and Ray ends it when the front or its node is gone."""

    def __init__(self, has_gpu: bool) -> None:
        self._programs: dict[int, Program] = {}
        # The node's own environment, in which Ray has named the GPU. It has also limited the threads, unless the
        # node had a limit already.
        self._environment = dict(os.environ)
        if "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ():
            self._environment.pop("OMP_NUM_THREADS", None)
        if not has_gpu:
            self._environment["CUDA_VISIBLE_DEVICES"] = ""

    def node(self) -> Node:
        return Node(
            ray.get_runtime_context().get_node_id(), socket.gethostname(), ray.util.get_node_ip_address(), VERSION
        )

    def sync(self, orders: dict[int, Order]) -> dict[int, State]:
        """Run these children, and kill the others. Each is reported until it has been reaped and is not ordered."""
        for number, order in orders.items():
            if order.ticket and number not in self._programs:
                self._programs[number] = self._start(order.ticket)
        states = {}
        for number, program in list(self._programs.items()):
            if number not in orders:
                program.kill()
            folders = orders[number].folders if number in orders else []
            missing = [folder for folder in folders if not os.path.isdir(folder)]
            states[number] = State(program.pid, program.poll(), program.frozen(), missing)
            if number not in orders and program.returncode is not None:
                del self._programs[number]
        return states

    def _start(self, ticket: bytes) -> Program:
        # Other users can read a command line, so the secret goes through a pipe.
        program = Program("-", self._environment, stdin=subprocess.PIPE)
        assert program.stdin
        with contextlib.suppress(BrokenPipeError), program.stdin:
            program.stdin.write(ticket)
        return program
