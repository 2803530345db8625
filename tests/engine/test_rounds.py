"""When tokens are drafted, and how many. Times are made up: a plain step takes 1, as reading the weights would."""

import itertools
from collections import Counter

import pytest
from msgspec.structs import replace

from relight.engine.scheduler.sequence import Sequence
from relight.engine.spec_decode.ngram import NgramProposer
from tests.support.engines import record
from tests.support.simulation import Simulation, alone

ROOMY = {"num_blocks": 400, "block_size": 16, "max_num_seqs": 32, "budget": 256, "in_flight": 2}


def seconds(step):
    """Beyond 16 tokens the arithmetic is the bound. The draft model is a fifth of the target's size."""
    passes = max(chunk.num_proposed for chunk in step.chunks)
    behind = sum(chunk.end - chunk.start for chunk in step.draft_chunks)
    return max(1, step.num_tokens / 16) + 0.2 * max(passes, behind / 16)


def speed_up(simulation, count, max_tokens):
    began, simulation.seconds = simulation.now, seconds
    records = [simulation.submit(record([1, 2], max_tokens, seed=len(simulation.records))) for _ in range(count)]
    simulation.drain()
    assert all(simulation.outputs[each.id] == alone(each) for each in records)
    return max_tokens * max(1, count / 16) / (simulation.now - began)


@pytest.mark.parametrize(
    ("accuracy", "count", "held", "least"), [(0.9, 1, 2.0, 1.9), (0.0, 1, 0.6, 0.96), (0.6, 32, 0.6, 0.92)]
)
def test_the_length_follows_acceptance_and_load(accuracy, count, held, least):
    def run(adaptive):
        simulation = Simulation(**ROOMY, drafter="model", accuracy=accuracy, adaptive=adaptive)
        return speed_up(simulation, count, 300 if count == 1 else 100)

    assert (run(adaptive=False) > held) == (held > 1)
    assert run(adaptive=True) > least


@pytest.mark.parametrize("recurrent", [(0, 0), (5, 2)], ids=["attention", "recurrent"])
@pytest.mark.parametrize("drafter", ["ngram", "model", "mtp", "assistant", "dflash"])
def test_a_round_is_scheduled_while_the_one_before_is_in_flight(drafter, recurrent):
    simulation, scheduled = Simulation(**ROOMY, drafter=drafter, recurrent=recurrent), []
    each = simulation.submit(record([1, 2, 2, 1] * 4, 200))
    for _ in range(30):
        simulation.advance()
        scheduled += [step.chunks[0] for step, _ in simulation.steps_in_flight]
    overlapped = sum((chunk.slack, len(chunk.drafts)) == (4, 4) for chunk in scheduled[2:])
    assert overlapped > 20 if drafter == "ngram" else overlapped == 28  # a lookup may find nothing
    simulation.drain()
    assert simulation.outputs[each.id] == alone(each)


def test_each_sequence_drafts_by_its_own_acceptance():
    simulation, drafted = (
        Simulation(**ROOMY, drafter="mtp", accuracy=lambda seed: 0.95 * seed, adaptive=True),
        Counter(),
    )

    def count(step):
        drafted.update({chunk.sequence_id: len(chunk.drafts) for chunk in step.chunks})
        return 1 + 0.05 * (step.num_tokens - len(step.chunks))

    simulation.seconds = count
    bad, good = (simulation.submit(record([1, 2], 900, seed=seed)) for seed in (0, 1))
    for _ in range(150):
        simulation.advance()
    assert 0 < drafted[bad.id] < 0.5 * 150
    assert drafted[good.id] > 3.5 * 150


@pytest.mark.parametrize("count", [1, 32])
def test_a_head_that_is_never_right_costs_under_two_percent_once_that_is_known(count):
    simulation = Simulation(**ROOMY | {"num_blocks": 800}, drafter="mtp", accuracy=0, adaptive=True)
    speed_up(simulation, count, 50)
    assert speed_up(simulation, count, 300 if count == 1 else 100) > 0.98


@pytest.mark.parametrize(("slow", "in_flight"), [(1.2, 1), (3, 1), (3, 2)])
def test_nor_do_its_probes_seem_free_after_slow_plain_steps(slow, in_flight):
    simulation = Simulation(**ROOMY | {"in_flight": in_flight}, drafter="mtp", accuracy=0, adaptive=True)
    turns = itertools.count()
    simulation.seconds = lambda step: slow if next(turns) < 6 and not step.is_round else seconds(step)
    simulation.submit(record([1, 2], 300))
    simulation.drain()
    assert simulation.scheduler.load().drafts < 30


def test_drafts_that_become_useful_are_taken_up_again():
    simulation = Simulation(**ROOMY, drafter="model", accuracy=0, adaptive=True)
    speed_up(simulation, 1, 100)
    simulation.accuracy = 0.9
    assert speed_up(simulation, 1, 400) > 1.5


def test_drafts_that_cost_too_much_are_tried_again_later():
    simulation = Simulation(**ROOMY, drafter="model", accuracy=0.8, adaptive=True)
    simulation.seconds = lambda step: 3 if step.makes_drafts else 1
    simulation.submit(record([1], 50))
    simulation.drain()
    assert simulation.scheduler.load().drafts <= 8
    speed_up(simulation, 1, 400)
    assert speed_up(simulation, 1, 100) > 1.5


def test_samples_compute_their_prompt_once_for_the_draft_too_and_only_when_it_is_needed():
    simulation = Simulation(**ROOMY, drafter="model", max_drafts=1, accuracy=0)
    simulation.submit(record([1] * 161, 1))
    simulation.advance()
    for seed in range(8):
        simulation.submit(record([1] * 161, 3, seed=seed))
    assert simulation.caught_up == 0
    simulation.drain()
    assert simulation.caught_up == 160


@pytest.mark.parametrize(("host_blocks", "computed"), [(50, 0), (0, 62)])
def test_the_drafts_kv_comes_back_from_the_host_tier(host_blocks, computed):
    simulation = Simulation(
        num_blocks=6, block_size=16, budget=256, host_blocks=host_blocks, drafter="model", max_drafts=1
    )
    for prompt, max_tokens in ([1] * 63, 3), ([2] * 94, 2), ([1] * 63, 3):
        before = simulation.caught_up
        simulation.submit(record(prompt, max_tokens))
        while len(simulation.scheduler):
            simulation.advance()
    assert computed <= simulation.caught_up - before <= computed + 1


def test_drafts_never_preempt():
    simulation = Simulation(num_blocks=4, block_size=4, drafter="model", max_drafts=9, accuracy=0)
    simulation.submit(record([1] * 2, 12))
    simulation.submit(record([2] * 9, 3))
    simulation.drain()
    load = simulation.scheduler.load()
    assert (load.preemptions, load.drafts > 0) == (0, True)


@pytest.mark.parametrize(("drafter", "max_drafts"), [("mtp", 3), ("model", 4), ("dflash", 15)])
def test_nor_do_they_take_a_block_that_another_sequence_will_need(drafter, max_drafts):
    for lengths in itertools.product(range(2, 30, 5), repeat=2):
        sizes = {"num_blocks": 4, "block_size": 16, "budget": 64, "in_flight": 2}
        simulation = Simulation(**sizes, drafter=drafter, max_drafts=max_drafts, accuracy=0.5)
        for token, length in enumerate(lengths, 1):
            simulation.submit(record([token] * length, 33 - length))
        simulation.drain()
        assert simulation.scheduler.load().preemptions == 0


@pytest.mark.parametrize("accuracy", [0.4, 0.7])
def test_a_server_whose_steps_all_have_prompts_loses_nothing_to_drafts(accuracy):
    def run(drafter):
        simulation = Simulation(**ROOMY, drafter=drafter, accuracy=accuracy, adaptive=True)
        simulation.seconds = seconds
        for number in range(150):  # one at each step, so that none only decodes
            simulation.submit(record([1, 2] * 6, 15, salt=bytes([number])))
            simulation.advance()
        simulation.drain()
        return simulation.now

    assert run("mtp") < 1.02 * run(None)


@pytest.mark.parametrize(("limits", "drafts"), [({}, 2 * 18), ({"max_load": 1}, 0), ({"max_length": 10}, 2 * 7)])
def test_limits_on_load_and_length(limits, drafts):
    simulation = Simulation(drafter="model", accuracy=0, draft_limits=limits)
    for token in 1, 2:
        simulation.submit(record([token] * 2, 20))
    simulation.drain()
    assert simulation.scheduler.load().drafts == drafts


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        ([1, 2, 7, 7, 7, 1, 2, 8, 8, 8, 1, 2], [8, 8, 8]),  # the latest match
        ([0, 1, 2, 7, 7, 7, 1, 2, 8, 8, 0, 1, 2], [7, 7, 7]),  # the longest
        ([9, 0, 1, 2, 7, 7, 0, 1, 2, 8, 8, 9, 0, 1, 2], [8, 8, 9]),  # of up to three tokens
        ([5, 1, 2, 1, 2], [1, 2, 1]),
        ([0xD800, 200_000, 4, 0xD800, 200_000], [4, 0xD800, 200_000]),
        ([1, 2, 3, 2], []),
        ([1], []),
    ],
)
def test_lookup(tokens, drafts):
    sequence = Sequence(record(tokens), 16)
    chunk = sequence.make_chunk(len(tokens) - 1, len(tokens), samples=True)
    assert NgramProposer(range(2, 4)).drafts(sequence, chunk, 3) == ([], drafts)


@pytest.mark.parametrize(("num_rejected", "drafts"), [(0, [6, 7]), (1, [5, 6]), (2, [4, 5])])
def test_a_lookup_goes_on_from_wherever_the_round_in_flight_ends(num_rejected, drafts):
    sequence = Sequence(record([1, 2, 3, 4, 5, 6, 7, 8, 1, 2]), 16)
    chunk = replace(sequence.make_chunk(12, 13, samples=True), slack=2)
    sequence.add_drafts(chunk, *NgramProposer(range(2, 4)).drafts(sequence, chunk, 2))
    assert chunk.tokens_moved_back(num_rejected)[1:] == drafts
