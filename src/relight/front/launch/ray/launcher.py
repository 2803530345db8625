"""Finds each replica a place on the cluster, and another when that is lost."""

import atexit
import contextlib
import logging
import time

import ray

from relight.core.errors import StartupError
from relight.core.messages import Seat
from relight.core.options import EngineOptions
from relight.core.sockets import LOOPBACK
from relight.front.child import Child
from relight.front.launch.ray.child import RemoteChild
from relight.front.launch.ray.connection import connected
from relight.front.launch.ray.placement import Need, Placement

logger = logging.getLogger(__name__)

FIRST_ROOM_TIMEOUT = 30  # seconds; for a cluster that is large enough, but in use
ROOM_TIMEOUT = 100  # after a loss, this long without room counts as a refused start


class RayLauncher:
    def __init__(self, options: EngineOptions, environment: dict[str, str]) -> None:
        self._num_replicas = options.data_parallel_size
        self._placements: list[Placement] = []
        self._deadlines = [0.0] * self._num_replicas
        self._closed = False
        self._connection = contextlib.ExitStack()
        try:
            self._connection.enter_context(connected(environment, options.total_ranks))
            atexit.register(self.close)  # to run before Ray's own exit handler, which our threads must not outlive
            self._address = ray.util.get_node_ip_address()
            on_gpus = options.device == "cuda" or (options.device == "auto" and any(_sizes("GPU")))
            self._need = Need("GPU" if on_gpus else "CPU", options.tensor_parallel_size, options.pipeline_parallel_size)
            self._place_all()
        except BaseException:
            self.close()
            raise

    def launch(self, replica: int) -> list[Child] | None:
        placement = self._placements[replica]
        if self._closed:
            return None
        if placement.loss:
            self._placements[replica] = Placement(self._need)
            self._deadlines[replica] = time.monotonic() + ROOM_TIMEOUT
            if not placement.nodes:
                raise OSError(placement.loss.cause)
            logger.warning("placing replica %d again, as soon as there is room: %s", replica, placement.loss.cause)
            return None
        if not placement.nodes:
            if not placement.has_room and time.monotonic() > self._deadlines[replica]:
                self._deadlines[replica] = time.monotonic() + ROOM_TIMEOUT
                raise TimeoutError(f"the Ray cluster has had no room for {ROOM_TIMEOUT} s: {self._wanted(1)}")
            return None
        children: list[Child] = []
        with contextlib.ExitStack() as undo:
            for rank, node in enumerate(placement.nodes):
                front = LOOPBACK if node.address == self._address else self._address
                child = RemoteChild(self._seat(replica, rank), node.name, front, placement.hurry)
                placement.adopt(child)
                undo.callback(child.close)
                children.append(child)
            undo.pop_all()
        return children

    def close(self) -> None:
        self._closed = True
        atexit.unregister(self.close)
        for placement in self._placements:
            placement.close()
        self._connection.close()

    def _seat(self, replica: int, rank: int) -> Seat:
        addresses = [[node.address for node in placement.nodes] for placement in self._placements]
        own = addresses[replica][rank]
        host = own if len(set(addresses[replica])) > 1 else LOOPBACK
        if self._need.resource == "GPU":  # it sees its own alone
            return Seat(rank=rank, host=host)
        slot = sum(each.count(own) for each in addresses[:replica]) + addresses[replica][:rank].count(own)
        return Seat(rank=rank, slot=slot, slots=sum(each.count(own) for each in addresses), host=host)

    def _place_all(self) -> None:
        need, wanted = self._need, self._wanted(self._num_replicas)
        sizes = _sizes(need.resource)
        if sum(size // need.tensor_size for size in sizes) < need.num_stages * self._num_replicas:
            raise StartupError(
                f"the Ray cluster is too small: {wanted}, and its nodes have {', '.join(map(str, sizes))}; add nodes, "
                "or lower the parallel sizes"
            )
        self._placements += (Placement(need) for _ in range(self._num_replicas))
        deadline = time.monotonic() + FIRST_ROOM_TIMEOUT
        while not all(placement.nodes for placement in self._placements):
            if loss := next((placement.loss for placement in self._placements if placement.loss), None):
                raise StartupError(loss.cause)
            if time.monotonic() > deadline and not all(placement.has_room for placement in self._placements):
                free = ray.available_resources().get(need.resource, 0)
                raise StartupError(
                    f"the Ray cluster had no room in {FIRST_ROOM_TIMEOUT} s: {wanted}, and {sum(sizes) - free:g} of "
                    f"its {sum(sizes)} are taken; end other jobs, or add nodes"
                )
            time.sleep(0.02)

    def _wanted(self, num_replicas: int) -> str:
        need = self._need
        count = need.tensor_size * need.num_stages * num_replicas
        together = f", in sets of {need.tensor_size} on one node" if need.tensor_size > 1 else ""
        return f"the ranks need {count} {need.resource}{'s' * (count > 1)}{together}"


def _sizes(resource: str) -> list[int]:
    return sorted((int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]), reverse=True)
