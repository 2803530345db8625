import itertools
import math
import statistics

import pytest

from relight.planner.layout import Instance, Pool
from relight.planner.simulation.server import Request, Server
from relight.planner.simulation.trace import new_requests, running_requests
from relight.planner.timing.costs import Costs
from relight.planner.timing.work import Work, decode_work
from tests.support.planning import LAUNCH, ROUND_TRIP, scenario, true_seconds

COLOCATED = [Pool(Instance("engine"), 1)]
SPLIT = [Pool(Instance("prefill"), 1), Pool(Instance("decode"), 1)]
REMOTE = [SPLIT[0], Pool(Instance("decode", remote=True), 1)]
PREFILL = true_seconds(Work(1000, 1, 0, 500_000))


def served(pools, requests, **options):
    Server(scenario(**options), pools, requests).run()
    assert all(each.end < math.inf for each in requests)
    return requests


def test_a_lone_request_takes_its_steps():
    [request] = served(COLOCATED, [Request(3, 1000, 11)])
    assert request.ttft == pytest.approx(PREFILL + ROUND_TRIP, rel=0.02)
    assert request.tpot == pytest.approx(true_seconds(decode_work(1, 1005)), rel=0.02)


def test_tensor_ranks_cannot_outrun_the_host_that_launches_their_steps():
    requests = served([Pool(Instance("prefill", 8, 1, 1024), 1)], [Request(0, 1024, 1) for _ in range(10)])
    assert requests[-1].ttft == pytest.approx(10 * LAUNCH, rel=0.02)


def test_a_prompt_waits_for_the_two_steps_in_flight():
    step = true_seconds(decode_work(1, 100))
    waits = [served(COLOCATED, [Request(0, 90, 40), Request(0.1 + n * step / 8, 1000, 1)])[1].ttft for n in range(8)]
    assert step < min(waits) - PREFILL - ROUND_TRIP < max(waits) - PREFILL - ROUND_TRIP < 2.1 * step


def test_a_prefill_instance_waits_as_queueing_theory_says():
    """One prompt fills a step, so it is an M/D/1 queue."""
    given, instance, load = scenario([(256, 1)]), Instance("prefill", budget=256), 0.6
    [service] = Costs(given, instance).step(Work(256, 1, 0, 256 * 128))
    requests = served([Pool(instance, 1)], new_requests(given, load / service, 4000 * service / load))
    wait = statistics.fmean(each.ttft for each in requests) - service - given.fit.round_trip
    assert wait == pytest.approx(load * service / 2 / (1 - load), rel=0.12)


def test_prompts_slow_the_decodes_unless_they_are_split_off():
    def tpot(pools):
        return served(pools, [Request(0, 100, 50), *(Request(0.02 + n * 0.04, 1000, 1) for n in range(6))])[0].tpot

    assert tpot(SPLIT) == pytest.approx(0.005, rel=0.03)
    assert tpot(COLOCATED) == pytest.approx(0.005 + 6 * (PREFILL - 0.005) / 49, rel=0.03)


def test_the_hand_over_delays_the_second_token_by_its_bytes():
    [request] = served(REMOTE, [Request(0, 1024, 2)], gpus=16, socket_bandwidth=0.5)
    assert request.ttft < 0.03
    assert request.tpot == pytest.approx(1024 * 2**17 / 0.5e9 + 0.006, rel=0.01)


def test_leases_hold_back_prompts_behind_a_slow_link():
    def last_ttft(bandwidth):
        requests = [Request(n * 0.1, 1000, 2) for n in range(20)]
        return served(REMOTE, requests, gpus=16, socket_bandwidth=bandwidth, engine={"cache_tokens": 4096})[-1].ttft

    assert last_ttft(3) < 0.03
    assert last_ttft(0.2) > 5


@pytest.mark.parametrize(
    "pools", [COLOCATED, SPLIT, [Pool(Instance("prefill", 1, 2), 2), Pool(Instance("decode", 1, 3), 1)]]
)
def test_every_request_finishes_through_a_full_cache(pools):
    def end(**engine):
        return max(each.end for each in served(pools, [Request(0, 100, 150) for _ in range(8)], engine=engine))

    assert end(cache_tokens=512) >= (1 if pools[0].instance.gpus > 1 else 2) * end()


def test_the_front_spreads_requests_and_a_pipeline_overlaps_them():
    def end(pool):
        return max(each.end for each in served([pool], [Request(0, 2048, 1) for _ in range(40)]))

    alone = end(Pool(Instance("engine"), 1))
    assert end(Pool(Instance("engine"), 4)) == pytest.approx(alone / 4, rel=0.01)
    assert end(Pool(Instance("engine", 1, 4), 1)) == pytest.approx(alone / 4 * 46 / 40, rel=0.03)  # to fill and drain


def test_a_shared_prefix_is_computed_once():
    first, second = served(COLOCATED, [Request(0, 64, 1), Request(1, 64, 1)], prefix_len=1984)
    assert first.ttft > 0.05
    assert second.ttft < 0.01


def test_decodes_behind_a_shared_prefix_read_it_once():
    requests = served(COLOCATED, [Request(0, 64, 1), *(Request(2, 16, 41) for _ in range(32))], prefix_len=8192)
    assert requests[-1].tpot == pytest.approx(true_seconds(decode_work(32, 8228, 8192)), rel=0.03)


@pytest.mark.parametrize("pools", [[Pool(Instance("engine"), 3)], [Pool(each.instance, 2) for each in SPLIT]])
@pytest.mark.parametrize("shape", ["llama-8b", "qwen3.8-27b"])
def test_a_chats_next_turn_follows_the_reply_and_finds_its_history_cached(pools, shape):
    settings = {"lengths": [(512, 65)], "shape": shape, "prefix_len": 1024, "chat": (3, 0.5)}
    requests = served(pools, new_requests(scenario(**settings), 4, 2), **settings)
    assert [each.follows for each in requests] == [False, True, True] * 2 + [False, True]
    for number, (earlier, later) in enumerate(itertools.pairwise(requests), 1):
        if later.follows:
            assert later.arrival == earlier.end + 0.5
            assert later.cached >= 1024 + 576 * (number % 3)


def test_a_chats_history_counts_toward_its_contexts():
    workload = scenario([(100, 11)] * 4, prefix_len=1000, chat=(2,)).workload
    assert (workload.longest, workload.mean_cached, workload.mean_context) == (1222, 1055.5, 161)


def test_a_steady_state_has_as_many_requests_as_littles_law_says_and_they_start_at_once():
    running = served(COLOCATED, running_requests(scenario([(2000, 11), (2000, 31)]), 200, 0.01))
    assert len(running) == pytest.approx(200 * 0.01 * 20, abs=2)
    assert max(each.under_way for each in running) < 0.1  # their prompts would take two seconds
