"""Two real schedulers over models of their devices, with a front and a link that the tests play."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from relight.core.handover import KVSource, Offer
from relight.engine.kv_transfer import connector
from tests.support.engines import record
from tests.support.simulation import DYNAMIC, FULL, LONGROPE, MIXED_GROUPS, Simulation, alone, random_records

PERIOD = 30


class Pair:
    def __init__(self, num_ranks=1, **sizes):
        self.now = 0
        limits = {"lease_period": PERIOD, "pull_timeout": PERIOD, "num_ranks": num_ranks, "clock": lambda: self.now}
        self.prefill, self.decode = Simulation(**sizes, hand_over=limits), Simulation(**sizes, hand_over=limits)
        self.leased = {}  # by record id, how many tokens the front had then

    def submit(self, each):
        self.prefill.submit(replace(each, hands_over=True))
        return each

    def abort(self, record_id):
        self.prefill.scheduler.abort(record_id)
        self.decode.scheduler.abort(record_id)
        self.prefill.offers.pop(record_id, None)

    def advance(self):
        self.prefill.advance()
        while self.prefill.offers:
            record_id, offer = self.prefill.offers.popitem()
            output = self.prefill.outputs[record_id]
            handed = replace(self.prefill.records[record_id], hands_over=False, offer=offer, output=list(output))
            self.decode.submit(replace(handed, num_prompt_logprobs=len(handed.prompt) - 1))
            self.leased[record_id] = len(output)
        self.decode.advance()
        for record_id in [each for each, count in self.leased.items() if len(self.decode.outputs[each]) > count]:
            self.prefill.scheduler.abort(record_id)
            del self.leased[record_id]

    def wait(self, seconds):
        """Both engines run for this long, and nothing comes."""
        for _ in range(seconds):
            self.now += 1
            self.prefill.advance()
            self.decode.advance()

    def until_pulled(self):
        while not self.decode.pulls:
            self.advance()
        return next(iter(self.decode.pulls))

    def drain(self):
        """Returns whether each pull was intact."""
        intact = []
        for _ in range(20_000):
            if not (len(self.prefill.scheduler) or len(self.decode.scheduler) or self.prefill.offers):
                break
            self.advance()
            intact += [self.decode.finish_pull(each, self.prefill) for each in list(self.decode.pulls)]
        self.prefill.drain()
        self.decode.drain()
        return intact

    def output(self, each):
        return self.decode.outputs.get(each.id, self.prefill.outputs[each.id])


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32),
    num_blocks=st.integers(2, 9),
    block_size=st.sampled_from([1, 2, 4, 8, 32]),
    max_num_seqs=st.integers(1, 8),
    budget=st.sampled_from([1, 7, 64]),
    in_flight=st.sampled_from([1, 2]),
    stages=st.sampled_from([1, 1, 2]),
    host_blocks=st.sampled_from([0, 4, 50]),
    rope=st.sampled_from([None, None, DYNAMIC, LONGROPE]),
    drafter=st.sampled_from([None, None, "ngram", "model"]),
    groups=st.sampled_from([FULL, FULL, *MIXED_GROUPS]),
    recurrent=st.sampled_from([(0, 0), (0, 0), (1, 1), (5, 2)]),
)
def test_whatever_befalls_the_pulls_every_sequence_finishes_and_every_block_comes_back(seed, **sizes):
    rng, pair = random.Random(seed), Pair(**sizes)
    capacity = min(pair.prefill.longest, 60)
    stems, records, aborted = [rng.choices([1, 2], k=capacity) for _ in range(2)], [], set()
    for _ in range(120):
        if rng.random() < 0.15:
            records += map(pair.submit, random_records(rng, capacity, stems))
        if records and rng.random() < 0.05:
            aborted.add(victim := rng.choice(records).id)
            pair.abort(victim)
        if rng.random() < 0.03:
            rng.choice([pair.prefill, pair.decode]).run_out_of_memory(rng)
        if pair.decode.pulls and rng.random() < 0.4:
            fault = rng.choice([{}, {}, {}, {"corrupt": True}, {"silently": True}])
            pair.decode.finish_pull(rng.choice(list(pair.decode.pulls)), pair.prefill, **fault)
        pair.now += rng.choice([0, 1, 1, 5])
        pair.advance()
    pair.wait(PERIOD + 1)
    pair.drain()
    for each in records:
        output, expected = pair.output(each), alone(each)
        assert output == (expected[: len(output)] if each.id in aborted else expected)


@pytest.mark.parametrize("prompt_len", [1, 7, 8, 9])
def test_the_decode_engine_computes_no_prompt_token(prompt_len):
    pair = Pair(in_flight=2)
    each = pair.submit(record([1] * prompt_len, 5))
    assert pair.drain() == [True]
    assert (pair.output(each), pair.prefill.computed, pair.decode.computed) == (alone(each), prompt_len, 4)


def test_only_what_the_decode_engine_lacks_is_pulled():
    pair = Pair()
    pair.decode.submit(record([1] * 12, 1))
    pair.submit(record([1] * 12 + [2] * 6, 2))
    pull_id = pair.until_pulled()
    assert len(pair.decode.pulls[pull_id].targets) == 2


def test_a_window_hands_over_only_the_blocks_that_are_still_read():
    pair = Pair(num_blocks=24, groups=[(0, 1), (6, 3)])
    each = pair.submit(record([1, 2] * 50, 5))
    pull_id = pair.until_pulled()
    targets = pair.decode.pulls[pull_id].targets
    assert Counter(block.group for block in targets) == {0: 25, 1: 2}
    assert pair.prefill.cache.pool.num_held == 25 + 2 * 3
    assert pair.drain() == [True]
    assert (pair.output(each), pair.decode.computed) == (alone(each), 4)


def test_a_shared_prefix_is_pulled_once_although_its_windows_never_are():
    pair = Pair(num_blocks=60, groups=[(0, 1), (6, 1)])
    pair.submit(record([1] * 40 + [2] * 20, 2))
    while not pair.decode.finished:
        pair.advance()
        for pull_id in list(pair.decode.pulls):
            pair.decode.finish_pull(pull_id, pair.prefill)
    pair.submit(record([1] * 60, 2))
    pull_id = pair.until_pulled()
    assert Counter(block.group for block in pair.decode.pulls[pull_id].targets) == {0: 5, 1: 2}
    assert pair.drain() == [True]


def test_an_offer_of_other_blocks_than_are_needed_is_passed_over():
    pair = Pair()
    each = pair.decode.submit(replace(record([1] * 10, 3, output=[1]), offer=Offer(KVSource(), [[(1,), (2,)]])))
    assert pair.drain() == []
    assert (pair.decode.outputs[each.id], pair.decode.computed) == (alone(each), 12)


def test_others_go_on_decoding_during_a_pull():
    pair = Pair()
    running = pair.decode.submit(record([2], 30))
    pair.submit(record([1] * 12, 2))
    pair.until_pulled()
    for _ in range(40):
        pair.advance()
    assert pair.decode.finished == [running.id]


def test_leases_hold_new_prompts_back():
    pair = Pair(num_blocks=4)
    first, second = (pair.submit(record([token] * 12, 2)) for token in (1, 2))
    for _ in range(20):
        pair.advance()
    assert (len(pair.prefill.outputs[first.id]), pair.prefill.outputs[second.id]) == (1, [])
    assert pair.drain() == [True, True]


def test_blocks_return_within_a_lease_period_unless_it_is_renewed():
    pair = Pair()
    first, _ = (pair.submit(record([token] * 8, 2)) for token in (1, 2))
    pair.advance()
    held = []
    for seconds in PERIOD - 1, 2, PERIOD + 1:
        pair.wait(seconds)
        pair.prefill.advance()
        pair.prefill.scheduler.connector.renew_lease(first.id)
        held.append(pair.prefill.scheduler.cache.pool.num_held)
    assert held == [4, 2, 0]


def test_a_pull_that_nobody_answers_is_computed_after_its_deadline():
    pair = Pair()
    each = pair.submit(record([1] * 10, 3))
    pair.decode.finish_pull(pair.until_pulled(), pair.prefill, silently=True)
    pair.advance()
    assert pair.decode.computed == 0
    pair.wait(PERIOD + 1)
    pair.drain()
    assert (pair.output(each), pair.decode.computed) == (alone(each), 10 + 2)


def test_a_pause_of_all_processes_ends_no_lease():
    pair = Pair()
    pair.submit(record([1] * 8, 2))
    pair.advance()
    pair.now += 100 * PERIOD
    pair.prefill.advance()
    assert pair.prefill.scheduler.cache.pool.num_held == 2
    pair.wait(PERIOD)
    assert pair.prefill.scheduler.cache.pool.num_held == 0


def test_a_pause_of_all_processes_fails_no_pull():
    pair = Pair()
    each = pair.submit(record([1] * 10, 3))
    pair.until_pulled()
    pair.now += 100 * PERIOD
    pair.drain()
    assert (pair.output(each), pair.decode.computed) == (alone(each), 2)


def test_a_pull_needs_every_rank():
    pair = Pair(num_ranks=2)
    pair.submit(record([1] * 10, 3))
    pair.decode.finish_pull(pull_id := pair.until_pulled(), pair.prefill)
    pair.advance()
    assert pair.decode.computed == 0
    pair.decode.scheduler.connector.note_outcome(pull_id)
    pair.advance()
    assert pair.decode.computed == 1


def test_pulls_are_bounded(monkeypatch):
    monkeypatch.setattr(connector, "MAX_PULLED_TOKENS", 10)
    pair = Pair()
    for seed in range(4):
        pair.submit(record([1, 2] * 3, 2, salt=bytes([seed])))
    for _ in range(5):
        pair.advance()
    assert len(pair.decode.pulls) == 2
    assert pair.drain() == [True] * 4
