"""Engines die and others adopt their blocks. The model of the device fails if a token reads KV that is not its own."""

import bisect
import random

import pytest

from tests.support.engines import record
from tests.support.kept_simulation import KeptSimulation
from tests.support.simulation import DYNAMIC, FULL, LONGROPE, MIXED_GROUPS, alone, random_records

CHOICES = {
    "num_blocks": [3, 5, 9, 20],
    "block_size": [4, 16, 32, 64],
    "max_num_seqs": [1, 3, 8],
    "budget": [7, 40, 512],
    "in_flight": [1, 2],
    "stages": [1, 1, 2],
    "host_blocks": [0, 4, 50],
    "rope": [None, None, None, DYNAMIC, LONGROPE],
    "drafter": [None, None, "ngram", "model", "mtp", "dflash"],
    "max_drafts": [1, 3, 15],
    "groups": [FULL, FULL, *MIXED_GROUPS],
    "recurrent": [(0, 0), (0, 0), (1, 1), (5, 2)],
}
KINDS = {
    "full": {},
    "windows": {"groups": ((0, 1), (70, 2))},
    "only a window": {"groups": ((64, 1),)},
    "recurrent": {"recurrent": (5, 2)},
    "drafted": {"drafter": "model"},
    "recurrent and drafted": {"recurrent": (5, 2), "drafter": "ngram"},
    "recurrent with a head": {"recurrent": (5, 2), "drafter": "mtp"},
}


def check_outputs(simulation):
    simulation.drain()
    assert set(simulation.finished) == simulation.records.keys() - simulation.aborted
    for each in simulation.records.values():
        output, expected = simulation.outputs[each.id], alone(each)
        assert output == (expected[: len(output)] if each.id in simulation.aborted else expected)


@pytest.mark.parametrize("seeds", [range(120), pytest.param(range(120, 3000), marks=pytest.mark.slow)], ids=len)
def test_no_token_reads_what_a_dead_engine_damaged_or_left_unfinished(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        simulation = KeptSimulation(**{name: rng.choice(each) for name, each in CHOICES.items()})
        capacity = min(simulation.longest, 130)
        stems = [rng.choices([1, 2], k=capacity) for _ in range(2)]
        for _ in range(80):
            if rng.random() < 0.06:
                for each in random_records(rng, capacity, stems):
                    simulation.submit(each)
            if simulation.records and rng.random() < 0.03:
                simulation.scheduler.abort(victim := rng.choice(list(simulation.records)))
                simulation.aborted |= {victim} - set(simulation.finished)
            if rng.random() < 0.02:
                simulation.run_out_of_memory(rng)
            if rng.random() < 0.15:
                if rng.random() < 0.3:
                    simulation.scheduler.schedule()  # It takes blocks, and never runs.
                for _ in range(rng.choice([0, 0, 1, 5])):
                    simulation.damage(rng)
                simulation.crash(loses_report=rng.random() < 0.3)
            simulation.advance()
        check_outputs(simulation)


def submit_streams(simulation, lengths, max_tokens):
    rng = random.Random(0)
    return [simulation.submit(record(rng.choices([1, 2], k=length), max_tokens)) for length in lengths]


@pytest.mark.parametrize("loses_report", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_computes_at_most_a_span_again_and_another_if_the_front_is_behind(kind, loses_report):
    simulation = KeptSimulation(num_blocks=40, block_size=64, budget=512, in_flight=2, **KINDS[kind])
    [stream] = submit_streams(simulation, [150], 140)
    while len(simulation.outputs[stream.id]) < 130:
        num_received, caught_up = len(simulation.outputs[stream.id]), simulation.caught_up
        while len(simulation.outputs[stream.id]) == num_received:
            simulation.advance()
        assert simulation.scheduler.load().recomputed_tokens < 16 + 4 * loses_report
        assert simulation.caught_up - caught_up < (40 if num_received else 150)
        simulation.crash(loses_report=loses_report)
    check_outputs(simulation)


@pytest.mark.parametrize("kind", KINDS)
def test_streams_that_fill_the_cache_do_not_evict_each_other_when_they_come_back(kind):
    def start(num_blocks):
        simulation = KeptSimulation(num_blocks=num_blocks, block_size=64, budget=256, **KINDS[kind])
        streams = submit_streams(simulation, range(322, 346, 3), 30)
        while simulation.scheduler.load().waiting and not simulation.finished:
            simulation.advance()
        while not simulation.outputs[streams[-1].id] and not simulation.finished:
            simulation.advance()
        return simulation

    smallest = start(bisect.bisect(range(200), False, lo=20, key=lambda size: not start(size).finished))
    num_running = smallest.scheduler.load().running
    smallest.submit(record([3] * 300, 1, priority=-1))  # It would wait for room, had there been no crash.
    smallest.crash()
    for _ in range(2):  # Those that complete a state in the first step give their old one back for the second.
        smallest.advance()
    assert smallest.scheduler.load().running >= num_running == 8
    assert smallest.scheduler.load().recomputed_tokens < 8 * 16
    check_outputs(smallest)


def hits(simulation, prompts):
    found = []
    for prompt in prompts:
        each = simulation.submit(record(prompt, 1))
        while len(simulation.scheduler):
            simulation.advance()
        found.append(simulation.cached[each.id])
    return found


def test_idle_prefixes_are_evicted_in_the_order_of_their_last_use():
    simulation = KeptSimulation(num_blocks=7, block_size=16)
    first, second, third = ([token] * 32 + [1] for token in (2, 3, 4))
    assert hits(simulation, [first, second, first]) == [0, 0, 32]
    simulation.crash()
    assert hits(simulation, [third * 2, first]) == [0, 32]
    assert hits(simulation, [second]) == [0]


@pytest.mark.parametrize("kind", KINDS)
def test_an_idle_prefix_hits_as_far_as_before_in_either_tier(kind):
    def hits_of_later_turns(crashes):
        simulation = KeptSimulation(num_blocks=24, block_size=16, budget=64, host_blocks=200, **KINDS[kind])
        prompts = [random.Random(seed).choices([1, 2], k=200) for seed in range(5)]
        hits(simulation, prompts)
        for _ in range(crashes):
            simulation.crash()
        found = hits(simulation, [prompt[:190] + [3] * 9 for prompt in prompts[::-1]])
        assert simulation.cache.num_restored_pages
        return found

    assert hits_of_later_turns(2) == hits_of_later_turns(0)
    assert min(hits_of_later_turns(2)) >= 160
