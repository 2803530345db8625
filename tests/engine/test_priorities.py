"""Who goes first, and who is evicted: the real scheduler, over a model of the device where a step takes a second."""

import itertools
import random

import pytest

from relight.core.record import BATCH_PRIORITY
from relight.engine.scheduler.aging import MAX_WAIT, STARTS_PER_RAISE
from tests.support.engines import LocalEngine, record
from tests.support.simulation import Simulation, alone

LOWEST, HIGHEST = 2**63 - 1, -(2**63)


class Clients:
    """Each sends its next request as soon as its last has finished."""

    groups = itertools.count(1)

    def __init__(self, simulation, count, priorities, max_tokens=6):
        self.simulation, self.priorities, self.max_tokens = simulation, priorities, max_tokens
        self.open = [self.send() for _ in range(count)]
        self.num_finished = 0

    def send(self):
        call = next(self.groups)
        each = record([call + 2] * 3, self.max_tokens, priority=next(self.priorities), call=call)
        return self.simulation.submit(each)

    def refill(self):
        for index, each in enumerate(self.open):
            if each.id in self.simulation.finished:
                self.open[index] = self.send()
                self.num_finished += 1


def run(simulation, steps, *clients):
    for _ in range(steps):
        simulation.advance()
        for each in clients:
            each.refill()


@pytest.mark.parametrize(("urgent", "ordinary"), [(-1, 0), (HIGHEST, LOWEST)])
@pytest.mark.parametrize("aging", [True, False])
def test_long_waiting_raises_a_priority_whatever_the_gap_unless_the_order_is_strict(urgent, ordinary, aging):
    simulation = Simulation(num_blocks=64, max_num_seqs=4, aging=aging)
    clients = Clients(simulation, 8, itertools.repeat(urgent))
    waiting = simulation.submit(record([1, 2], 6, priority=ordinary))
    run(simulation, int(MAX_WAIT), clients)
    assert not simulation.outputs[waiting.id]
    run(simulation, 20, clients)
    assert (waiting.id in simulation.finished) == aging


@pytest.mark.parametrize("priorities", [itertools.repeat, lambda first: itertools.count(first, -1)])
def test_a_request_that_needs_the_whole_cache_finishes_among_more_urgent_ones(priorities):
    simulation = Simulation(num_blocks=12, max_num_seqs=4, aging=True, in_flight=2)
    clients = Clients(simulation, 8, priorities(-1))
    large = simulation.submit(record([1] * 8, 40))
    run(simulation, 200, clients)
    assert simulation.outputs[large.id] == alone(large)
    assert clients.num_finished > 20


def test_urgent_requests_keep_most_places_when_all_others_are_overdue():
    simulation = Simulation(num_blocks=64, max_num_seqs=4, aging=True)
    urgent, ordinary = Clients(simulation, 8, itertools.repeat(-1)), Clients(simulation, 100, itertools.repeat(0))
    run(simulation, 300, urgent, ordinary)
    assert ordinary.num_finished > 20
    assert urgent.num_finished >= (STARTS_PER_RAISE - 1) * (ordinary.num_finished - 2)


def batch_lines(simulation, count, prompt_len, max_tokens):
    prompts = ([100 + line] * prompt_len for line in range(count))
    return [simulation.submit(record(each, max_tokens, priority=BATCH_PRIORITY, call=each[0])) for each in prompts]


@pytest.mark.parametrize("full", [{"num_blocks": 256, "max_num_seqs": 4}, {"num_blocks": 26, "max_num_seqs": 16}])
def test_a_request_takes_its_place_from_a_batch_at_once(full):
    simulation = Simulation(aging=True, **full)
    lines = batch_lines(simulation, 30, 20, 40)
    run(simulation, 2 * int(MAX_WAIT))
    request = simulation.submit(record([1] * 16, 2, priority=LOWEST))
    run(simulation, 2)
    assert simulation.outputs[request.id]
    simulation.drain()
    assert all(simulation.outputs[line.id] == alone(line) for line in lines)


@pytest.mark.parametrize(
    ("full", "prompt_len", "count"),
    [({"num_blocks": 512, "max_num_seqs": 16}, 4, 12), ({"num_blocks": 64, "max_num_seqs": 64}, 100, 1)],
    ids=["a burst needs rows", "a long prompt needs blocks"],
)
def test_a_batch_gives_up_all_the_room_that_requests_need_in_one_step_and_no_more(full, prompt_len, count):
    simulation = Simulation(budget=256, **full)
    lines = batch_lines(simulation, 70, 8, 40)
    run(simulation, 3)
    requests = [simulation.submit(record([2 + call] * prompt_len, 2, call=call)) for call in range(count)]
    run(simulation, 1)
    assert all(simulation.outputs[each.id] for each in requests)
    assert simulation.scheduler.load().running >= count + 4
    simulation.drain()
    assert all(simulation.outputs[each.id] == alone(each) for each in lines + requests)


def test_a_request_does_not_wait_for_a_prefix_that_a_batch_is_yet_to_compute():
    simulation = Simulation(num_blocks=512, max_num_seqs=32, budget=16, aging=True)
    lines = [simulation.submit(record([1] * 80 + [end], 2, priority=BATCH_PRIORITY, call=-end)) for end in (3, 4)]
    run(simulation, 1)
    clients = Clients(simulation, 2, itertools.repeat(0), max_tokens=1)  # Their prompts keep the batch's out.
    samples = [simulation.submit(record([1] * 80 + [2], 2, seed=seed, call=-1)) for seed in range(4)]
    before = simulation.computed
    run(simulation, 12, clients)
    assert {each.id for each in samples} <= set(simulation.finished)
    assert simulation.computed - before - 3 * clients.num_finished < 81  # the samples shared what was left
    simulation.drain()
    assert all(simulation.outputs[each.id] == alone(each) for each in lines + samples)


def test_a_step_with_a_prompt_of_a_request_has_none_of_a_batch():
    simulation = Simulation(num_blocks=256, budget=32)
    batch_lines(simulation, 4, 100, 2)
    run(simulation, 1)
    request = simulation.submit(record([1] * 20, 2))
    assert [(chunk.start, chunk.end) for chunk in simulation.scheduler.schedule().chunks] == [(0, len(request.prompt))]


@pytest.mark.parametrize(
    ("interactive", "priority", "size"), [(True, BATCH_PRIORITY, 16), (None, BATCH_PRIORITY, 32), (True, LOWEST, 32)]
)
def test_on_an_interactive_engine_a_batch_keeps_its_steps_short(tiny, interactive, priority, size):
    scheduler = LocalEngine(tiny, max_num_batched_tokens=32, interactive=interactive).scheduler
    scheduler.submit(record([5] * 100, 1, priority=priority))
    assert [scheduler.schedule().num_tokens for _ in range(2)] == [size, size]


def test_decodes_count_toward_a_batchs_half_of_a_step_and_yet_leave_its_prompts_some():
    simulation, sizes = Simulation(num_blocks=2000, max_num_seqs=32, budget=32, aging=True), {}
    batch_lines(simulation, 60, 20, 200)

    def note(step):
        sizes[sum(chunk.start >= 19 for chunk in step.chunks)] = step.num_tokens
        return 1

    simulation.seconds = note
    run(simulation, 100)
    assert {size for num_decodes, size in sizes.items() if num_decodes <= 12} == {16}
    assert {size - num_decodes for num_decodes, size in sizes.items() if 12 < num_decodes <= 28} == {4}


def test_a_batch_gets_only_the_places_that_requests_leave_however_long_it_waits():
    simulation = Simulation(num_blocks=64, max_num_seqs=4, aging=True)
    clients = Clients(simulation, 8, itertools.repeat(0))
    [line] = batch_lines(simulation, 1, 3, 6)
    run(simulation, 100, clients)
    assert not simulation.outputs[line.id]
    simulation.drain()
    assert simulation.outputs[line.id] == alone(line)


def test_a_large_urgent_request_does_not_hide_an_overdue_one():
    simulation = Simulation(num_blocks=64, max_num_seqs=4, aging=True)
    for seed in range(200):
        simulation.submit(record([1], 6, seed=seed, priority=-1, call=1))
    waiting = simulation.submit(record([2], 6))
    run(simulation, 25)
    assert waiting.id in simulation.finished


@pytest.mark.parametrize("aging", [True, False])
def test_a_full_cache_evicts_the_least_urgent_sequence(aging):
    simulation = Simulation(num_blocks=12, aging=aging)
    for token in 3, 4, 5:
        simulation.submit(record([token] * 4, 30, priority=100, call=token))
    run(simulation, 2)
    urgent = simulation.submit(record([1] * 4, 20, priority=-100))
    run(simulation, 20)
    assert simulation.scheduler.load().preemptions
    assert simulation.finished == [urgent.id]  # with a token in every step
    simulation.drain()


def test_running_sequences_keep_decoding_through_a_more_urgent_prefill():
    simulation = Simulation(num_blocks=64, budget=8)
    stream = simulation.submit(record([1], 20))
    run(simulation, 1)
    simulation.submit(record([2] * 100, 1, priority=-1))
    run(simulation, 10)
    assert len(simulation.outputs[stream.id]) == 11


def long_prompt(token, **place):
    return record([1] * 8 + [token] * 392, 1, **place)


@pytest.mark.parametrize("sizes", [{}, {"in_flight": 2}, {"stages": 2}], ids=str)
@pytest.mark.parametrize("num_long", [1, 4])
@pytest.mark.parametrize("prefix", [[], [1] * 8], ids=["apart", "same-system-prompt"])
def test_a_short_prompt_does_not_wait_for_long_ones(sizes, num_long, prefix):
    simulation = Simulation(num_blocks=500, budget=16, **sizes)
    long = [simulation.submit(long_prompt(3 + number, call=number)) for number in range(num_long)]
    short = simulation.submit(record([*prefix, 2, 2, 2], 2, call=-1))
    run(simulation, 8)  # a long prompt takes 25
    assert simulation.finished == [short.id]
    simulation.drain()
    assert simulation.finished[1:] == [each.id for each in long]


def test_a_long_prompt_counts_as_short_if_most_of_it_is_cached():
    simulation = Simulation(num_blocks=500, budget=16)
    simulation.submit(record([2] * 100, 1))
    run(simulation, 7)
    simulation.submit(long_prompt(3))
    next_turn = simulation.submit(record([2] * 105, 1))
    run(simulation, 2)
    assert next_turn.id in simulation.finished


def test_a_short_prompt_overtakes_no_more_urgent_one():
    simulation = Simulation(num_blocks=500, budget=16)
    records = [simulation.submit(long_prompt(token, priority=-1)) for token in (3, 4)]
    records.append(simulation.submit(record([2, 2], 1)))
    run(simulation, 24)
    assert not simulation.finished
    simulation.drain()
    assert simulation.finished == [records[index].id for index in (0, 2, 1)]  # it starts after both


def test_short_prompts_leave_a_long_one_half_of_each_step():
    simulation = Simulation(num_blocks=500, max_num_seqs=32, budget=16)
    long = simulation.submit(long_prompt(1))
    clients = Clients(simulation, 30, itertools.repeat(0), max_tokens=1)
    run(simulation, 2 * 400 // 16, clients)
    assert long.id in simulation.finished
    assert clients.num_finished > 100


def test_steps_stay_full_with_prompts_of_mixed_lengths():
    simulation, rng = Simulation(num_blocks=2000, max_num_seqs=32, budget=16), random.Random(0)
    lengths = rng.choices([1, 3, 10, 17, 40, 150], k=60)
    for number, length in enumerate(lengths):
        simulation.submit(record([3 + number] * length, 1))
    simulation.drain()
    assert simulation.computed == sum(lengths)
    assert simulation.now == -(-sum(lengths) // 16)


@pytest.mark.parametrize(("interactive", "place"), [(True, 1), (None, 6)])
def test_only_an_interactive_engine_raises_priorities(tiny, monkeypatch, interactive, place):
    monkeypatch.setattr("relight.engine.scheduler.aging.MAX_WAIT", 0)
    records = [record([5], 1, priority=0 if call == 1 else -1, call=call) for call in range(7)]
    outcomes = LocalEngine(tiny, max_num_seqs=1, interactive=interactive).run(records)
    starts = [outcome.progress[0].started for outcome in outcomes]
    assert sorted(starts).index(starts[1]) == place
