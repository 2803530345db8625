"""Where collectives listen. gloo lets in whoever connects, so a group gets no wider an address than it needs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from relight.core.messages import Seat
from relight.core.shard import Shard
from relight.engine.distributed import process_groups
from relight.engine.distributed.rendezvous import Rendezvous
from relight.front.checkpoint.config import describe_model
from relight.ops.collectives import ProcessGroups
from tests.support.split_engine import Relay

pytestmark = pytest.mark.timeout(120)

ONE, OTHER = "127.0.0.2", "127.0.0.3"  # stand for two nodes' addresses


def connect_ranks(spec, tensor_size, hosts):
    """Connect a thread for each rank, and return their groups."""
    closed, relays = threading.Event(), []
    relays += [Relay(relays, closed) for _ in hosts]

    def connect(rank):
        shard, groups = Shard(spec, tensor_size, len(hosts) // tensor_size, rank), ProcessGroups()
        rendezvous = Rendezvous(Seat(rank=rank, host=hosts[rank]), len(hosts), relays[rank])
        process_groups.connect(groups, shard, rendezvous, "gloo", torch.device("cpu"))
        return groups

    with ThreadPoolExecutor(len(hosts)) as pool:
        try:
            return list(pool.map(connect, range(len(hosts))))
        finally:
            closed.set()


def listening():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}


def test_groups_of_one_machine_stay_on_loopback_whatever_interface_is_set(tiny, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "the-cluster's")
    before = listening()
    ranks = connect_ranks(describe_model(tiny), 2, ["127.0.0.1"] * 4)
    assert [address.ip for address in listening() - before] == ["127.0.0.1"] * 2 * len(ranks)


def test_only_the_groups_that_cross_machines_use_the_interface(tiny, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    gloo, on_interface = torch.distributed.ProcessGroupGloo, []

    class Noting(gloo):
        def __init__(self, store, rank, size, settings):
            if not isinstance(settings, gloo._Options):
                on_interface.append(store.prefix_name)
            super().__init__(store, rank, size, settings)

    monkeypatch.setattr(torch.distributed, "ProcessGroupGloo", Noting)
    monkeypatch.setattr(process_groups, "PrefixStore", NamedStore)
    connect_ranks(describe_model(tiny, {"num_hidden_layers": 3}), 2, [ONE] * 4 + [OTHER] * 2)
    # The last two ranks are the first stage. Both ends of each of their links are noted.
    assert sorted(on_interface) == ["into 1.0", "into 1.0", "into 1.1", "into 1.1"]


class NamedStore(torch.distributed.PrefixStore):
    def __init__(self, name, store):
        super().__init__(name, store)
        self.prefix_name = name
