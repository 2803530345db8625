"""More adapters than slots take turns: the real scheduler, over a model of the device where a step takes a second."""

import itertools
import random

import pytest

from relight.core.record import BATCH_PRIORITY
from relight.engine.scheduler.aging import MAX_WAIT
from tests.support.engines import record
from tests.support.simulation import Simulation, alone, made_up_adapter, random_records

A, B, C, D = map(made_up_adapter, range(4))
_numbers = itertools.count(1)


def send(simulation, adapter, max_tokens=6, **settings):
    return simulation.submit(
        record([next(_numbers)] * 3, max_tokens, adapter=adapter, **{"call": next(_numbers)} | settings)
    )


def steps_until_started(simulation, waiting, each_step=lambda: None, limit=100):
    for count in range(limit):
        if simulation.outputs[waiting.id]:
            return count
        each_step()
        simulation.advance()
    return None


@pytest.mark.parametrize("seed", range(40))
def test_every_sequence_finishes_with_its_own_adapter_whatever_happens(seed):
    rng = random.Random(seed)
    shape = {"num_blocks": rng.choice([6, 24]), "max_num_seqs": rng.choice([2, 8]), "budget": rng.choice([8, 32])}
    shape |= rng.choice([{}, {"in_flight": 2}, {"stages": 2}, {"in_flight": 2, "drafter": "ngram"}, {"host_blocks": 8}])
    simulation = Simulation(max_loras=rng.randint(1, 3), aging=seed % 2, **shape)
    stems, aborted = [rng.choices([1, 2], k=24) for _ in range(2)], set()
    for _ in range(80):
        event = rng.random()
        if event < 0.3:
            for each in random_records(rng, min(simulation.longest, 24), stems, num_adapters=5):
                simulation.submit(each)
        elif event < 0.4 and simulation.records:
            aborted.add(victim := rng.choice(list(simulation.records)))
            simulation.scheduler.abort(victim)
        elif event < 0.43:
            simulation.run_out_of_memory(rng)
        else:
            simulation.advance()
    simulation.drain()
    for each in simulation.records.values():
        assert each.id in aborted or simulation.outputs[each.id] == alone(each)


def test_a_sequence_that_waits_for_a_slot_holds_up_no_other():
    simulation = Simulation(max_loras=1)
    running, waiting, *others = (send(simulation, adapter) for adapter in (A, B, None, A))
    simulation.advance()
    assert [bool(simulation.outputs[each.id]) for each in (running, waiting, *others)] == [True, False, True, True]


@pytest.mark.parametrize("max_loras", [1, 2], ids=["no slot", "a second load"])
def test_a_sequence_that_waits_for_its_adapter_is_deferred(max_loras):
    simulation = Simulation(max_loras=max_loras)
    for adapter in A, B, B:
        send(simulation, adapter)
    simulation.advance()
    assert simulation.scheduler.load().deferred == 2
    simulation.drain()
    assert simulation.scheduler.load().deferred == 0


def test_a_call_that_alternates_between_adapters_still_fills_the_batch():
    simulation = Simulation(num_blocks=64, max_loras=1)
    for adapter in [A, B, C] * 8:
        send(simulation, adapter, call=0)
    simulation.drain()
    assert simulation.now == 3 * 6


@pytest.mark.parametrize("max_loras", [1, 2])
def test_a_steady_flow_for_the_loaded_adapters_starves_no_other(max_loras):
    simulation, flow = (
        Simulation(num_blocks=64, max_num_seqs=32, max_loras=max_loras),
        itertools.cycle([A, B][:max_loras]),
    )
    for _ in range(4):
        send(simulation, next(flow))
        simulation.advance()
    waiting = send(simulation, C)
    assert steps_until_started(simulation, waiting, lambda: send(simulation, next(flow))) <= 8


@pytest.mark.parametrize("aging", [True, False])
def test_more_urgent_requests_keep_their_slot_until_the_one_that_waits_is_overdue(aging):
    simulation = Simulation(num_blocks=64, max_num_seqs=32, max_loras=1, aging=aging)
    send(simulation, A, priority=-1)
    waiting = send(simulation, B)
    waited = steps_until_started(simulation, waiting, lambda: send(simulation, A, priority=-1))
    assert MAX_WAIT <= waited <= MAX_WAIT + 8 if aging else waited is None


def test_a_slot_opens_again_when_the_sequence_that_claimed_it_is_aborted():
    simulation = Simulation(max_loras=1)
    _, claimant = send(simulation, A, 30), send(simulation, B)
    simulation.advance()
    later = send(simulation, A)
    assert steps_until_started(simulation, later, limit=3) is None
    simulation.scheduler.abort(claimant.id)
    assert steps_until_started(simulation, later) == 1


def test_a_batchs_lines_give_up_their_slot_to_a_request_and_never_take_one_from_it():
    simulation = Simulation(num_blocks=64, max_loras=1)
    lines = [send(simulation, adapter, 40, priority=BATCH_PRIORITY) for adapter in (A, A, C)]
    simulation.advance()
    assert steps_until_started(simulation, send(simulation, B)) == 2
    assert steps_until_started(simulation, send(simulation, B)) == 1
    simulation.drain()
    assert [simulation.outputs[each.id] for each in lines] == list(map(alone, lines))
    assert simulation.scheduler.load().preemptions == 2


@pytest.mark.parametrize("urgent", [[A], [A, C]], ids=["one adapter", "two that take the claim from it"])
def test_a_crowd_of_more_urgent_requests_does_not_starve_one_that_is_overdue(urgent):
    simulation = Simulation(num_blocks=1024, max_num_seqs=256, budget=512, max_loras=1, aging=True)

    def crowd():
        for adapter in urgent * 4:
            send(simulation, adapter, priority=-1)

    crowd()
    waiting = send(simulation, B)
    assert MAX_WAIT <= (steps_until_started(simulation, waiting, crowd) or 0) <= MAX_WAIT + 20


def test_a_claim_ends_when_its_sequence_is_aborted_after_it_has_returned_to_the_queue():
    simulation = Simulation(num_blocks=64, max_loras=2)
    for adapter in A, B:
        send(simulation, adapter, 40)
    simulation.advance()
    simulation.advance()
    claimants = [send(simulation, adapter) for adapter in (C, D)]
    simulation.advance()
    for each in claimants:  # The end of the first claim puts the second sequence back into the queue.
        simulation.scheduler.abort(each.id)
    later = [send(simulation, adapter) for adapter in (A, B)]
    simulation.advance()
    assert all(simulation.outputs[each.id] for each in later)


def test_an_aborted_sequence_does_not_take_the_turn_of_one_that_is_overdue():
    simulation = Simulation(num_blocks=64, max_loras=1, aging=True)
    running = send(simulation, A, 40, priority=-1)
    urgent, aborted, overdue = send(simulation, C, priority=-1), send(simulation, D), send(simulation, B)
    for _ in range(int(MAX_WAIT) + 1):
        simulation.advance()
    simulation.scheduler.abort(aborted.id)
    simulation.scheduler.abort(running.id)
    sequences = simulation.scheduler._sequences
    assert sequences[overdue.id].priority == sequences[urgent.id].priority


def started(simulation, records):
    return [len(simulation.outputs[each.id]) > len(each.output) for each in records]


def test_a_step_loads_one_adapter_and_starts_all_sequences_that_need_no_other():
    simulation = Simulation(num_blocks=64, max_loras=3)
    records = [send(simulation, adapter) for adapter in (A, B, C, None, A, B)]
    for loaded in [A], [A, B], [A, B, C]:
        simulation.advance()
        assert started(simulation, records) == [each.adapter in (None, *loaded) for each in records]
    simulation.drain()
    again = [send(simulation, adapter) for adapter in (A, B, C)]
    simulation.advance()
    assert all(started(simulation, again))


def test_sequences_that_resume_load_one_adapter_in_a_step_and_stay_ahead_of_the_queue():
    simulation = Simulation(num_blocks=64, max_loras=2)

    def resume(adapter):
        each = record([1] * 9, 6, adapter=adapter)
        return simulation.submit(record(each.prompt, 6, adapter=adapter, output=alone(each)[:2]))

    for adapter in A, B, C, D:  # This leaves blocks of A and B in the cache, and other adapters in the slots.
        resume(adapter)
        while len(simulation.scheduler):
            simulation.advance()
    records = [send(simulation, None), resume(A), resume(B)]
    simulation.advance()
    assert started(simulation, records) == [False, True, False]
    simulation.advance()
    assert all(started(simulation, records))


def test_a_steady_flow_does_not_starve_two_adapters_whose_slots_drain_in_one_step():
    simulation = Simulation(num_blocks=256, max_num_seqs=64, max_loras=2)

    def flow():
        for adapter in A, B:
            send(simulation, adapter)

    for _ in range(4):
        flow()
        simulation.advance()
    _, second = send(simulation, C), send(simulation, D)
    assert steps_until_started(simulation, second, flow) <= 16
