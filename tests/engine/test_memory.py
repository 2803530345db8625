import dataclasses

import pytest
import torch

from relight import StartupError
from relight.core.options import EngineOptions
from relight.engine.kv.host_store import HostStore
from relight.engine.kv.store import KVStore
from relight.engine.startup.memory import (
    CUDA_CONTEXT,
    GPU_SLACK,
    CacheCosts,
    Card,
    GiB,
    MiB,
    Room,
    cpu_room,
    fit_standby,
    gpu_room,
    plan_host_blocks,
    plan_pages,
)
from relight.engine.startup.plan import Trial, choose_step
from tests.support.checkpoints import edited_copy, ids
from tests.support.engines import LocalEngine, record
from tests.support.simulation import FULL, cache_config


def costs(block_size, page_bytes, groups=FULL):
    return CacheCosts(cache_config(block_size, groups), page_bytes, max_pages=2**31)


def card(free=63 * GiB):
    return Card(total=80 * GiB, free=free, held=16 * GiB, weights=16 * GiB, worst_step=2 * GiB)


def cache_bytes(free=63 * GiB, **settings):
    options = EngineOptions("model", **settings)
    room = gpu_room(options, card(free))
    return plan_pages(options, room, costs(64, 8 * MiB)) * 8 * MiB


def test_the_engine_stays_within_its_share_of_the_card():
    used = cache_bytes(gpu_memory_utilization=0.5) + 18 * GiB + CUDA_CONTEXT + GPU_SLACK
    assert 40 * GiB - 16 * MiB <= used <= 40 * GiB


def test_memory_that_another_process_frees_or_takes_during_the_start_gives_a_safe_budget():
    assert cache_bytes(free=64 * GiB) == cache_bytes(free=60 * GiB)
    assert 17 * GiB < cache_bytes(free=20 * GiB) < 18 * GiB
    with pytest.raises(StartupError, match=r"no memory is left for the KV cache: .* other processes hold 62.25 GiB"):
        cache_bytes(free=GiB)


def test_engines_that_share_a_card_get_equal_parts_whichever_starts_first():
    first, second = (dataclasses.replace(card(free), sharers=2) for free in (46 * GiB, 27 * GiB))
    assert gpu_room(EngineOptions("model"), first) == gpu_room(EngineOptions("model"), second)
    ranks_of_one = dataclasses.replace(second, planners=2)
    assert gpu_room(EngineOptions("model"), ranks_of_one).available == 27 * GiB // 2 - 2 * GiB - GPU_SLACK


def test_a_size_overrides_the_default_share_but_not_a_given_one():
    assert cache_bytes(kv_cache_memory_bytes=58 * GiB) == 58 * GiB
    with pytest.raises(StartupError, match=r"--gpu-memory-utilization 0\.9 allows 72\.00 GiB; ask for at most"):
        cache_bytes(kv_cache_memory_bytes=58 * GiB, gpu_memory_utilization=0.9)


def test_a_small_cache_lowers_the_default_length_limit_and_says_so(tiny):
    ready = LocalEngine(tiny, kv_cache_tokens=512).ready
    assert ready.max_model_len == 512
    assert ready.notices == ["max_model_len is lowered from 1024 to 512, the most that the KV cache holds"]


def test_a_default_length_below_the_positions_is_explained_and_can_be_raised(tiny, tmp_path):
    folder = edited_copy(tiny, tmp_path, rope_scaling={"type": "linear", "factor": 2})
    default, raised = LocalEngine(folder).ready, LocalEngine(folder, max_model_len=2048).ready
    assert (default.max_model_len, raised.max_model_len, raised.notices) == (1024, 2048, [])
    [notice] = default.notices
    assert notice.startswith("max_model_len is 1024, because the config does not say whether")
    assert notice.endswith("--max-model-len raises it, up to 2048")


def test_a_length_past_the_positions_of_the_model_is_refused(tiny):
    with pytest.raises(StartupError, match="60000 exceeds this model's 1024 positions"):
        LocalEngine(tiny, max_model_len=60000)


def test_a_standby_is_planned_for_unless_it_would_take_most_of_the_cache():
    notices = []
    standby, room = fit_standby(EngineOptions("model"), card(), costs(64, 8 * MiB), notices)
    alone = gpu_room(EngineOptions("model"), card())
    assert (standby, notices) == (True, [])
    assert alone.available - room.available == 2 * CUDA_CONTEXT + 2 * GiB + GPU_SLACK
    assert not fit_standby(EngineOptions("model"), card(free=8 * GiB), costs(64, 8 * MiB), notices)[0]
    assert not fit_standby(EngineOptions("model", kv_cache_memory_bytes=58 * GiB), card(), costs(64, 8 * MiB), notices)[
        0
    ]
    assert [notice[:19] for notice in notices] == ["there is no standby"] * 2


def test_swap_space_is_capped_with_a_notice_where_the_machine_has_less():
    notices = []
    assert (plan_host_blocks(4, 10 * GiB, MiB, notices), notices) == (4096, [])
    assert plan_host_blocks(64, 10 * GiB, MiB, notices) == 8192
    assert notices == ["swap_space is lowered from 64 GiB to 8.00 GiB: 10.00 GiB is free"]


def test_the_host_tier_takes_memory_only_when_evictions_are_near(tiny):
    engine = LocalEngine(tiny, kv_cache_tokens=4096, max_num_batched_tokens=64, swap_space=64)
    engine.run([record(ids(500), 1)])
    assert engine.engine.runner.shard.host.num_pages == 0
    engine.run([record(ids(500, seed), 1) for seed in range(1, 10)])
    assert 0 < engine.engine.runner.shard.host.num_pages * engine.store.as_pages()[0].nbytes <= 64 * MiB


def test_a_length_that_is_asked_for_gets_its_cache_where_memory_allows():
    room = cpu_room(free=10 * GiB, one_sequence=8 * GiB, all_sequences=80 * GiB)
    assert plan_pages(EngineOptions("model"), room, costs(16, MiB)) == 5 * 1024
    assert plan_pages(EngineOptions("model", max_model_len=2**17), room, costs(16, MiB)) == 8 * 1024


def test_a_length_that_is_asked_for_needs_only_two_windows_in_the_layers_that_have_one():
    room, mixed = cpu_room(free=10 * GiB, one_sequence=0, all_sequences=0), costs(16, MiB, [(0, 1), (1024, 5)])
    num_pages = plan_pages(EngineOptions("model", max_model_len=2**17), room, mixed)
    assert 0 <= num_pages - (2**17 // 16 + 5 * (2 * 1024 // 16 + 1)) < 6


def test_the_host_tier_stops_growing_with_a_notice_when_the_machine_fills_up(caplog):
    readings = iter([8 * GiB, GiB])
    host = HostStore(KVStore(None, torch.empty(1, 2, 3, 2**21)), 100, lambda: next(readings))
    for _ in range(2):
        host.grow(100)
    assert (host.num_pages, caplog.text.count("swap space stops growing at 0.06 GiB")) == (4, 1)


@pytest.mark.parametrize(
    ("spare", "encoder", "tokens"),
    [(6000, 0, 8192), (3000, 0, 4096), (100, 0, 256), (6000, 2500, 8192), (4000, 2500, 8192), (2600, 1500, 4096)],
)
def test_the_step_is_halved_only_while_that_leaves_the_cache_more(spare, encoder, tokens):
    """In MiB: four tokens take one, and the largest image's encoder takes the same in any step."""

    def measure(size):
        step = max(size // 4, encoder)
        card = Card(total=0, free=0, held=0, weights=0, worst_step=step)
        return Trial(size, step <= spare, card, Room(spare - step, spare - step, ""))

    assert choose_step(measure, 8192, has_tower=bool(encoder)).tokens == tokens
