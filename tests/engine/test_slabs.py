"""The host tier as slabs that a keeper serves. The sockets and descriptors are real, and the driver is a stand-in."""

import os
import socket
from types import SimpleNamespace

import psutil
import pytest
import torch
from msgspec.structs import replace

from relight.core.messages import Activate, Post
from relight.engine.distributed.rendezvous import Rendezvous
from relight.engine.kv import driver_slabs, host_store
from relight.engine.kv.slab_server import REQUEST, ServedMemory, offer_slabs
from relight.engine.runner.inspection import size_key
from relight.engine.take_over import TakeOver
from tests.support.checkpoints import ids
from tests.support.engines import LocalEngine
from tests.support.families import wandering
from tests.support.keeper import OPTIONS, Keeper
from tests.support.oracle import NEAR_TIE
from tests.support.processes import wait_until
from tests.support.slab_driver import SlabDriver

CPU, MiB = torch.device("cpu"), 2**20
PROMPTS = [ids(200, seed) for seed in range(6)]


@pytest.fixture
def driver(monkeypatch):
    return SlabDriver(monkeypatch)


@pytest.fixture
def keeper(tiny, driver, monkeypatch):
    """Its slabs have three pages each."""
    keeper = Keeper(tiny, **OPTIONS)
    page_bytes = keeper.memory.store.layout.page_bytes
    monkeypatch.setattr(host_store, "SLAB_BYTES", 3 * page_bytes)
    keeper.kept = replace(keeper.kept, slab_socket=offer_slabs(CPU, keeper.kept.plan.num_host_pages * page_bytes, []))
    driver.slabs.clear()
    return keeper


@pytest.fixture(scope="module")
def expected(tiny):
    return LocalEngine(tiny).run([wandering(prompt, 3) for prompt in PROMPTS])


def check_outputs(local, expected):
    """Return how many tokens of each prompt were cached."""
    outcomes = [local.run([wandering(prompt, 3)])[0] for prompt in PROMPTS]
    for outcome, undisturbed in zip(outcomes, expected, strict=True):
        assert outcome.logprobs == pytest.approx(undisturbed.logprobs, abs=NEAR_TIE)
    return [outcome.progress[0].num_cached for outcome in outcomes]


def connect(name):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(10)
    connection.connect(f"\0{name}")
    return connection


def test_slabs_are_created_when_wanted_and_the_next_engine_trusts_what_is_intact_in_them(keeper, driver, expected):
    first = keeper.take_over()
    assert not driver.slabs
    assert check_outputs(first, expected) == [0] * 6
    assert 3 * len(driver.slabs) == first.engine.runner.shard.host.num_pages > 20
    num_slabs, second = len(driver.slabs), keeper.take_over()
    assert len(driver.slabs) == num_slabs
    assert check_outputs(second, expected) == [192] * 6
    for slab in driver.slabs[1::2]:
        slab[100] ^= 0x40
    assert 0 < sum(check_outputs(keeper.take_over(), expected)) < 6 * 192


@torch.inference_mode()
def test_an_engine_serves_while_its_keeper_is_frozen_and_gets_the_tier_when_that_thaws(keeper, driver, expected):
    check_outputs(keeper.take_over(), expected)
    driver.thawed.clear()
    local = keeper.start_standby()
    take_over = local.engine.take_over
    take_over.begin(Activate())
    check_outputs(local, expected)
    assert take_over.awaits_host_tier
    driver.thawed.set()
    wait_until(lambda: take_over.poll() or not take_over.awaits_host_tier)
    assert check_outputs(local, expected)[0] == 192


def test_an_engine_serves_without_the_tier_of_a_dead_keeper(keeper, expected, caplog):
    check_outputs(keeper.take_over(), expected)
    keeper.kept = replace(keeper.kept, slab_socket=f"{keeper.kept.slab_socket}-gone")
    assert check_outputs(keeper.take_over(), expected)[0] == 0
    assert caplog.text.count("swap space stops growing at 0.00 GiB") == 1


def test_the_tier_stops_growing_where_the_driver_runs_out(keeper, driver, expected, caplog):
    driver.room[0] = 4 * MiB
    check_outputs(local := keeper.take_over(), expected)
    assert local.scheduler.cache.host.pool.num_pages == 6
    assert caplog.text.count("cuMemCreate: out of memory") == 1


def test_steps_use_only_the_host_pages_that_every_rank_has_got_from_its_keeper():
    take_over = TakeOver(None, SimpleNamespace(num_pages=24), "headers", None, Rendezvous(size=3))
    for rank, count in (1, b"16"), (2, b"8"):
        take_over.note_post(Post(size_key(rank), count))
    assert take_over.num_host_pages == 8


@pytest.mark.parametrize("call", ["cuDeviceGetAttribute", "cuMemCreate", "cuMemExportToShareableHandle", "cuMemMap"])
def test_a_driver_that_refuses_such_memory_is_named_in_a_notice(driver, call):
    driver.refused, notices = call, []
    assert offer_slabs(CPU, MiB, notices) == ""
    assert f"({call}: invalid argument)" in notices[0]
    assert not driver.files


def test_slabs_lie_on_the_nearest_numa_node_until_that_is_full(driver, monkeypatch, tmp_path):
    for name in "node0", "node1", "node2", "online":
        (tmp_path / name).touch()
    monkeypatch.setattr(driver_slabs, "NUMA_NODES", tmp_path)
    driver.room, driver.nearest_node = dict.fromkeys(range(3), 4 * MiB), 1
    slabs = driver_slabs.DriverSlabs(CPU)
    for _ in range(3):
        slabs.create(MiB)
    assert driver.room == {0: 2 * MiB, 1: 0, 2: 4 * MiB}


def test_the_keeper_stays_within_the_tiers_size_and_leaves_no_descriptor_open(driver):
    memory = ServedMemory(CPU, offer_slabs(CPU, 3 * MiB, []))
    memory.take(0, 2 * MiB)
    with pytest.raises(OSError, match=f"the tier has {MiB} left"):
        memory.take(2 * MiB, 2 * MiB)
    driver.mappings.clear()
    before = psutil.Process().num_fds()
    for _ in range(20):
        memory.take(0, 2 * MiB)
    driver.mappings.clear()
    wait_until(lambda: psutil.Process().num_fds() <= before, 5)


def test_an_engine_that_freezes_or_dies_in_a_request_holds_up_no_other(driver):
    name = offer_slabs(CPU, MiB, [])
    with connect(name) as frozen:
        frozen.sendall(b"half")
        with connect(name) as dying:
            dying.sendall(REQUEST.pack(0, MiB))
        assert len(ServedMemory(CPU, name).take(0, MiB)) == MiB


def test_neither_end_deals_with_another_user(driver, monkeypatch):
    name, other = offer_slabs(CPU, MiB, []), os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with connect(name) as connection:
        assert connection.recv(1) == b""
    with pytest.raises(PermissionError, match="another user"):
        ServedMemory(CPU, name).take(0, MiB)
