"""One replica's place on the cluster: a placement group with an agent for each rank. It fails as a whole."""

import itertools
import threading
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from relight.core.errors import brief
from relight.core.version import VERSION
from relight.front.launch.failure import Failure
from relight.front.launch.ray.agent import Agent, Node
from relight.front.launch.ray.child import RemoteChild

TICK = 0.1  # seconds between looks at the children
HURRIED_TICK = 0.005  # seconds between looks while a child is being killed
AGENT_START_TIMEOUT, ANSWER_TIMEOUT = 120, 20
CLOSE_TIMEOUT = 5


@dataclass(frozen=True)
class Need:
    """What one replica needs of the cluster."""

    resource: str  # "GPU" or "CPU"
    tensor_size: int
    num_stages: int
    sharers: int = 1  # the number of ranks that share each GPU

    @property
    def per_rank(self) -> float:
        """The share of the resource that one rank takes. Ray counts in ten-thousandths."""
        return 10_000 // self.sharers / 10_000


class Ended(Exception):
    """The placement is over, and the message says why."""


class Placement:
    """Holds one replica's agents. Its own thread makes all calls to Ray, so a silent node holds up nobody else."""

    def __init__(self, need: Need) -> None:
        self.has_room = False
        self.nodes: list[Node] = []  # by rank, once all agents run
        self.failure: Failure | None = None
        self.hurry = threading.Event()
        self._need = need
        self._closing = False
        self._lock = threading.Lock()  # It keeps a child from being adopted after the others were let go.
        self._children: dict[int, RemoteChild] = {}
        self._numbers = itertools.count()
        self._thread = threading.Thread(target=self._run, name="relight-placement", daemon=True)
        self._thread.start()

    def adopt(self, child: RemoteChild) -> None:
        """Have the agent of the child's rank start it."""
        with self._lock:
            if self.failure:
                child.let_go(self.failure)
            else:
                self._children[next(self._numbers)] = child
        self.hurry.set()

    def close(self) -> None:
        self._closing = True
        self.hurry.set()
        self._thread.join(CLOSE_TIMEOUT)

    def _run(self) -> None:
        need, group = self._need, None
        try:
            self._check_open()
            # A bundle lies on one node.
            group = ray.util.placement_group(
                [{need.resource: need.per_rank * need.tensor_size}] * need.num_stages, "PACK"
            )
            while not group.wait(1):
                self._check_open()
            self.has_room = True
            agents = [self._start_agent(group, rank) for rank in range(need.tensor_size * need.num_stages)]
            nodes = self._answers([agent.node.remote() for agent in agents], AGENT_START_TIMEOUT)
            for node in nodes:
                if node.version != VERSION:
                    raise Ended(f"node {node.name} has Relight {node.version}, and the front has {VERSION}")
            self.nodes = nodes
            while True:
                self._sync(agents)
        except Exception as error:  # Whatever ends this thread, no child may be left waiting for it.
            cause = str(error) if isinstance(error, Ended) else f"Ray failed: {brief(error)}"
        with self._lock:
            self.failure = Failure(cause, from_outside=True)
            for child in self._children.values():
                child.let_go(self.failure)
        if group and ray.is_initialized():
            ray.util.remove_placement_group(group)  # This ends the agents, and so their children.

    def _check_open(self) -> None:
        # After `ray.shutdown`, most calls would start a new cluster.
        if self._closing or not ray.is_initialized():
            raise Ended("the connection to Ray was closed")

    def _start_agent(self, group: PlacementGroup, rank: int) -> Any:
        has_gpu = self._need.resource == "GPU"
        bundle = PlacementGroupSchedulingStrategy(group, rank // self._need.tensor_size)
        actor: Any = ray.remote(Agent)
        share = {"num_gpus": self._need.per_rank * has_gpu, "num_cpus": int(not has_gpu)}
        return actor.options(**share, scheduling_strategy=bundle).remote(has_gpu)

    def _sync(self, agents: list[Any]) -> None:
        """Send the agents each child's order, give each child its answer, and wait for the next tick."""
        with self._lock:
            children = self._children.copy()
        orders: list[dict[int, Any]] = [{} for _ in agents]
        for number, child in children.items():
            if order := child.order():
                orders[child.seat.rank][number] = order
        self._check_open()
        calls = [agent.sync.remote(each) for agent, each in zip(agents, orders, strict=True)]
        states = self._answers(calls, ANSWER_TIMEOUT)
        for number, child in children.items():
            child.note(orders[child.seat.rank].get(number), states[child.seat.rank].get(number))
            if child.gone.is_set():
                with self._lock:
                    del self._children[number]
        self.hurry.wait(HURRIED_TICK if any(child.is_ending for child in children.values()) else TICK)
        self.hurry.clear()

    def _answers(self, calls: list[Any], timeout: int) -> list[Any]:
        """Return the results of one call to each rank's agent.

        The waits of a second are counted, so that time in which the front was paused is not held against an agent.
        """
        for _ in range(timeout):
            self._check_open()
            _, silent = ray.wait(calls, num_returns=len(calls), timeout=1)
            if not silent:
                return [self._answer(rank, call) for rank, call in enumerate(calls)]
        raise Ended(f"{self._where(calls.index(silent[0]))} did not answer in {timeout} s")

    def _answer(self, rank: int, call: Any) -> Any:
        try:
            return ray.get(call)
        except ray.exceptions.RayError as error:
            if self.nodes and isinstance(error, ray.exceptions.RayActorError):
                raise Ended(f"Ray lost {self._where(rank)}") from None
            raise Ended(f"{self._where(rank)} failed: {str(error).strip().splitlines()[-1]}") from None

    def _where(self, rank: int) -> str:
        return f"the worker of rank {rank}" + (f" on node {self.nodes[rank].name}" if self.nodes else "")
