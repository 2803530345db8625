"""Collectives over torch.distributed: NCCL where each rank has a GPU of its own, and otherwise gloo."""

import datetime
import ipaddress
import os
import socket
from collections.abc import Callable
from typing import Any, Literal

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, PrefixStore, Store

from relight.core.errors import brief
from relight.core.messages import START_TIMEOUT
from relight.core.shard import Shard
from relight.core.sockets import LOOPBACK
from relight.engine.distributed.rendezvous import Rendezvous, RendezvousStore
from relight.engine.errors import PeerLostError, is_out_of_memory
from relight.ops.collectives import ProcessGroups

Backend = Literal["nccl", "gloo"]

# A rank may wait this long for one that compiles. Once they serve, the front ends a hung collective far sooner.
TIMEOUT = datetime.timedelta(seconds=START_TIMEOUT)
NCCL_ENVIRONMENT = {
    "NCCL_RAS_ENABLE": "0",  # a diagnostic service with a port of its own
    # Monitoring and the dump on timeout would use the store from other threads, for as long as the process lives.
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
}


class TorchGroup:
    """Runs collectives in one process group of torch.distributed.

    NCCL's work is queued on the current stream, like any kernel, so a CUDA graph can hold it. gloo's is waited for.
    """

    def __init__(self, backend: Backend, store: Store, name: str, rank: int, size: int, *, local: bool = True) -> None:
        """Join the group called `name`. `local` says that all of its ranks are on this machine."""
        self._size = size
        self._store = store  # torch does not keep its Python half alive
        self._is_gloo = backend == "gloo"
        group_class: Any = dist.ProcessGroupGloo if self._is_gloo else dist.ProcessGroupNCCL
        # NCCL has one interface for the gathered process, so it cannot keep a single group on loopback.
        settings = _gloo_on_loopback() if local and backend == "gloo" else TIMEOUT
        self._group = group_class(PrefixStore(name, store), rank, size, settings)

    def all_reduce(self, x: Tensor) -> Tensor:
        self._run(self._group.allreduce, [x], options=dist.AllreduceOptions())
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        options = dist.BroadcastOptions()
        options.rootRank = options.rootTensor = 0
        self._run(self._group.broadcast, [x], options=options)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self._size, *x.shape)
        if self._is_gloo:
            self._run(self._group.allgather, [list(gathered)], [x], options=AllgatherOptions())
        else:
            self._run(self._group._allgather_base, gathered, x, options=AllgatherOptions())
        return gathered

    def _run(self, collective: Callable[..., Any], *tensors: object, options: Any) -> None:
        options.asyncOp = self._is_gloo
        try:
            work = collective(*tensors, options)
            if self._is_gloo:
                work.wait()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise PeerLostError(f"the engine lost touch with its other ranks: {brief(error)}") from error


def _gloo_on_loopback() -> Any:
    """Make gloo's options for a group that no other machine can reach. gloo lets in whoever connects."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=LOOPBACK)]
    options._timeout = TIMEOUT
    return options


def connect(
    groups: ProcessGroups, shard: Shard, rendezvous: Rendezvous, backend: Backend, device: torch.device
) -> None:
    """Join this rank's tensor-parallel group and its neighbouring pipeline stages, and store the groups in `groups`.

    All ranks must call this together.
    """
    configure(rendezvous.seat.host)
    store = RendezvousStore(rendezvous)
    # A stage's ranks lie on one machine, and the ranks are numbered stage by stage, from the last.
    rank_hosts = rendezvous.exchange("host", rendezvous.seat.host)
    stage_hosts = list(reversed(rank_hosts[:: shard.tensor_size]))

    def join(name: str, rank: int, size: int, peer_stage: int) -> TorchGroup:
        group = TorchGroup(backend, store, name, rank, size, local=stage_hosts[peer_stage] == rendezvous.seat.host)
        group.broadcast(torch.zeros(1, device=device))  # NCCL connects at its first use
        return group

    if shard.tensor_size > 1:
        groups.tensor_parallel = join(f"stage {shard.stage}", shard.tensor_rank, shard.tensor_size, shard.stage)
    if not shard.is_first:
        groups.previous_stage = join(f"into {shard.stage}.{shard.tensor_rank}", 1, 2, shard.stage - 1)
    if not shard.is_last:
        groups.next_stage = join(f"into {shard.stage + 1}.{shard.tensor_rank}", 0, 2, shard.stage + 1)


def configure(host: str) -> None:
    """Set the environment variables of NCCL and gloo, except those that the user has set."""
    for name, value in (NCCL_ENVIRONMENT | _interface_settings(host)).items():
        os.environ.setdefault(name, value)


def _interface_settings(host: str) -> dict[str, str]:
    """Return the variables that make NCCL and gloo listen on the interface of `host`.

    Left alone, they would pick a public one.
    """
    loopback = ipaddress.ip_address(host).is_loopback
    for name, addresses in psutil.net_if_addrs().items():
        for each in addresses:
            if each.address == host or (loopback and each.family == socket.AF_INET and each.address.startswith("127.")):
                return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}
    return {}
