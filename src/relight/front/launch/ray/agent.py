"""The actor that holds one rank's GPU or CPU, and runs that rank's engine, standby and keeper on it."""

import contextlib
import os
import socket
import subprocess
from typing import NamedTuple

import psutil
import ray

from relight.core import logs
from relight.core.errors import brief
from relight.core.shortages import is_shortage
from relight.core.version import VERSION
from relight.front.launch.failure import Exit
from relight.front.launch.program import Program


class Node(NamedTuple):
    id: str
    name: str
    address: str
    version: str


class Order(NamedTuple):
    """What the front wants done for one child."""

    ticket: bytes | None  # It is sent until the process has started.
    folders: list[str]  # The agent reports those that its node lacks.
    wants_stack: bool


class State(NamedTuple):
    """What the agent answers about one child."""

    pid: int
    ended: Exit | None
    frozen: bool
    missing: list[str]
    launch_error: str = ""
    shortage: bool = False  # The launch failed for lack of a resource.


class Agent:
    """Runs one rank's children. They exit when it does, and Ray ends it when the front or its node is gone."""

    def __init__(self, has_gpu: bool) -> None:
        logs.stderr.start()
        self._programs: dict[int, Program] = {}
        # Children get the node's own environment, in which Ray has named the GPU. Ray has also limited the threads,
        # which is undone unless the node had a limit already.
        self._environment = dict(os.environ)
        if "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ():
            self._environment.pop("OMP_NUM_THREADS", None)
        if not has_gpu:
            self._environment["CUDA_VISIBLE_DEVICES"] = ""

    def node(self) -> Node:
        """Describe the node on which this agent runs."""
        return Node(
            ray.get_runtime_context().get_node_id(), socket.gethostname(), ray.util.get_node_ip_address(), VERSION
        )

    def sync(self, orders: dict[int, Order]) -> dict[int, State]:
        """Run these children, and kill the others. Each is reported until it has been reaped and is not ordered."""
        states = {}
        for number, order in orders.items():
            if order.ticket and number not in self._programs:
                try:
                    self._programs[number] = self._start(order.ticket)
                except (OSError, MemoryError) as error:  # The agent goes on, since it may hold a healthy engine.
                    states[number] = State(0, None, False, [], launch_error=brief(error), shortage=is_shortage(error))
        for number, program in list(self._programs.items()):
            states[number] = self._attend(program, orders.get(number))
            if number not in orders and states[number].ended:
                self._programs.pop(number).close()
        return states

    def _attend(self, program: Program, order: Order | None) -> State:
        if not order:
            program.process.kill()
        elif order.wants_stack:
            program.request_stack()
        program.relay_output()
        missing = [folder for folder in order.folders if not os.path.isdir(folder)] if order else []
        return State(program.process.pid, program.wait(0), program.frozen(), missing)

    def _start(self, ticket: bytes) -> Program:
        # Other users can read a command line, so the secret goes through a pipe.
        program = Program("-", self._environment, subprocess.PIPE)
        stdin = program.process.stdin
        assert stdin
        with contextlib.suppress(BrokenPipeError), stdin:
            stdin.write(ticket)
        return program
