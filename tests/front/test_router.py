"""Replicas that are the real scheduler with no model, so that what they find in their caches is real."""

import random
from collections import Counter

import msgspec
import pytest

from relight import SamplingParams
from relight.core.errors import EngineUnavailableError
from relight.core.images import Image, ImageSpan
from relight.core.messages import Report, Submit, TokenLogprobs
from relight.core.packing import RecordUnpacker
from relight.engine.step import Result
from relight.front.dispatch import router
from relight.front.dispatch.dispatcher import Dispatcher
from relight.front.dispatch.prefixes import SPAN, PrefixIndex, span_keys
from relight.front.launch.failure import Failure
from relight.front.outputs.processor import OutputProcessor
from relight.front.request import Request
from tests.support.checkpoints import ids
from tests.support.engines import made_up_ready, record
from tests.support.metrics import observed
from tests.support.simulation import plain_scheduler

BLOCK, POISON = 16, 424242
CRASH, KILL = Failure("a crash"), Failure("a kill", from_outside=True)


def token_after(tokens, seed):
    return hash((seed, len(tokens), tokens[-1])) % 200


class Engine:
    def __init__(self, rows, cache_tokens):
        self.scheduler = plain_scheduler(cache_tokens // BLOCK, BLOCK, rows, 512)
        self.records, self.unpacker = [], RecordUnpacker()

    def send(self, command):
        if isinstance(command, Submit):
            for each in self.unpacker.unpack(command):
                self.records.append(each)
                self.scheduler.submit(each)
        else:
            for record_id in command.ids:
                self.scheduler.abort(record_id)

    def step(self):
        """None if it crashes."""
        progress = []
        if step := self.scheduler.schedule():
            sequences = [self.scheduler._sequences[chunk.sequence_id] for chunk in step.chunks]
            if any(sequence.seed == POISON for sequence in sequences):
                return None
            results = [Result() for _ in step.chunks]
            for chunk, sequence, result in zip(step.chunks, sequences, results, strict=True):
                if chunk.samples:
                    token = result.token = token_after(sequence.tokens, sequence.seed)
                    result.token_logprobs = TokenLogprobs(
                        -1.0, 1, list(range(token, token + 8)), [-1.0 - i for i in range(8)]
                    )
            progress = self.scheduler.commit(step, results)
        return Report(progress, self.scheduler.load())


class Cluster:
    def __init__(self, size=2, by_prefix=True, rows=256, cache_tokens=2**16):
        self.dispatcher = Dispatcher(None, ["engine"] * size, by_prefix)
        self.rows, self.cache_tokens = rows, cache_tokens
        self.engines, self.requests, self.crashes = {}, [], Counter()
        self.size, self.now, self.back_at = size, 0, {}
        for replica in range(size):
            self.attach(replica)

    def attach(self, replica, engine=None, **keywords):
        self.engines[replica] = engine or Engine(self.rows, self.cache_tokens)
        sizes = {"cache_tokens": self.cache_tokens, "max_model_len": self.cache_tokens}
        self.dispatcher.attach(
            self.engines[replica], made_up_ready(max_num_seqs=self.rows, **sizes), replica, **keywords
        )

    def lose(self, replica, loss=KILL, back_after=None, **keywords):
        del self.engines[replica]
        self.dispatcher.detach(loss, replica, **keywords)
        if back_after:
            self.back_at[replica] = self.now + back_after

    def submit(self, *prompts, max_tokens=8, n=1, seed=0, salt=b""):
        requests = [
            Request("r", None, [record(p, max_tokens, seed=seed + i, salt=salt) for i in range(n)], PARAMS)
            for p in prompts
        ]
        self.dispatcher.submit(requests)
        self.requests += requests
        return requests[0]

    def step(self, *replicas):
        self.now += 1
        for replica in [replica for replica, moment in self.back_at.items() if moment == self.now]:
            self.attach(replica)
        for replica in replicas or list(self.engines):
            if report := self.engines[replica].step():
                self.dispatcher.apply([report], replica)
            else:
                self.crashes[replica] += 1
                self.lose(replica, CRASH, back_after=5)

    @property
    def busy(self):
        assert self.now < 20_000
        return any(not sample.finish_reason for request in self.requests for sample in request.samples)

    def drain(self):
        """Every sample that was not ended early must have the tokens that it would have alone."""
        while self.busy:
            self.step()
        self.step()
        for sample in (sample for each in self.requests for sample in each.samples):
            tokens = list(sample.record.prompt)
            for _ in range(sample.record.sampling.max_tokens if sample.finish_reason == "length" else 0):
                tokens.append(token_after(tokens, sample.record.seed))
            assert sample.finish_reason != "length" or sample.record.prompt + sample.tokens == tokens
        assert self.loads() == [0] * len(self.engines)
        router = self.dispatcher._placement._router
        assert (router._routes, router._users) == ({}, {})

    def loads(self):
        return [len(engine.scheduler) for _, engine in sorted(self.engines.items())]

    def computed(self):
        return [engine.scheduler.num_computed_tokens for _, engine in sorted(self.engines.items())]

    def endings(self):
        return Counter(sample.finish_reason for request in self.requests for sample in request.samples)


PARAMS = SamplingParams()


def prompts(count, length=40):
    return [ids(length, number) for number in range(count)]


def test_the_estimate_is_bounded_and_drops_the_ends_of_the_least_recently_used_first():
    prefixes, (first, second, third) = PrefixIndex(8 * SPAN), (span_keys(0, each) for each in prompts(3, 4 * SPAN + 5))
    for keys in first, second, first, third[:3]:
        prefixes.use(keys)
    assert [prefixes.find(keys) for keys in (first, second, third)] == [4, 1, 3]


def test_a_next_turn_goes_to_the_busier_replica_that_generated_the_last():
    cluster = Cluster()
    last = cluster.submit(ids(10), max_tokens=300)
    cluster.drain()
    cluster.submit(*prompts(3), max_tokens=50)
    cluster.submit(ids(20), max_tokens=50)
    cluster.dispatcher.abort([each for each in cluster.requests if each.replica != last.replica])
    assert sorted(cluster.loads()) == [0, 2]
    turn = cluster.submit(last.prompt_ids + last.samples[0].tokens + ids(9))
    cluster.drain()
    assert turn.num_cached_tokens == 304


@pytest.mark.parametrize("change", ["nothing", "salt", "restart", "eviction", "routing by load"])
def test_a_replica_attracts_only_what_it_can_still_find(change):
    cluster = Cluster(by_prefix=change != "routing by load", cache_tokens=2048)
    assert cluster.submit(ids(1000)).replica == 0
    cluster.drain()
    cluster.lose(1)
    if change == "restart":
        cluster.lose(0)
        cluster.attach(0)
    if change == "eviction":
        cluster.submit(*prompts(3, 1000))
        cluster.drain()
    cluster.submit(ids(5))
    cluster.attach(1)
    again = cluster.submit(ids(1000), salt=b"other" * (change == "salt"))
    assert again.replica == (0 if change == "nothing" else 1)


@pytest.mark.parametrize("size", [2, 4])
def test_a_hot_system_prompt_spreads_and_is_computed_once_on_each_replica(size):
    cluster = Cluster(size)
    for question in prompts(16 * size, 20):
        cluster.submit(ids(4000) + question, max_tokens=200)
        cluster.step()
    assert max(cluster.loads()) - min(cluster.loads()) <= 1
    cluster.drain()
    assert max(cluster.computed()) < 2 * 4000


def test_a_hot_system_prompt_does_not_drown_out_a_chat_s_own_history():
    cluster, histories = Cluster(), [ids(4000) + each for each in prompts(24, 400)]
    cluster.submit(*histories)
    cluster.drain()
    random.Random(0).shuffle(histories)
    turns = [cluster.submit(history + ids(9)) for history in histories]
    cluster.drain()
    assert sum(turn.num_cached_tokens == 4400 for turn in turns) >= 22


@pytest.mark.parametrize(("n", "loads"), [(4, [4, 0]), (200, [100, 100])])
def test_a_few_samples_share_their_prompt_and_many_share_the_replicas(n, loads):
    cluster = Cluster()
    cluster.submit(ids(8000), n=n)
    assert cluster.loads() == loads
    cluster.drain()
    assert sum(tokens // 8000 for tokens in cluster.computed()) == sum(map(bool, loads))


def test_beams_stay_together_and_move_together():
    cluster = Cluster()
    params = SamplingParams(use_beam_search=True, n=4, temperature=0)
    outputs = OutputProcessor(cluster.dispatcher, None, 256)
    [search] = outputs.submit([Request("b", None, [record(ids(20), 30)], params)], lambda _: None)

    def run(num_steps):
        for _ in range(num_steps):
            cluster.step()
            while outputs.process_updates():
                pass

    run(10)
    assert cluster.computed() == [20 + 9 * 4, 0]
    cluster.lose(0, back_after=2)
    run(21)
    assert (cluster.computed()[0], [len(beam.token_ids) for beam in search.take_output().outputs]) == (0, [30] * 4)


@pytest.mark.parametrize(("count", "length", "max_tokens"), [(400, 40, 10), (60, 40, 40), (60, 500, 1)])
def test_a_large_call_keeps_a_fast_and_a_slow_replica_busy_to_the_end(count, length, max_tokens):
    cluster, idle_with_a_queue = Cluster(rows=8), 0
    cluster.submit(*prompts(count, length), max_tokens=max_tokens)
    while cluster.busy:
        cluster.step(*[0, 1][: 1 + (cluster.now % 4 == 0)])
        idle_with_a_queue += not cluster.loads()[0] and cluster.engines[1].scheduler.load().waiting > 1
    cluster.drain()
    assert idle_with_a_queue == 0
    assert cluster.computed()[0] > 2.5 * cluster.computed()[1]


def test_cached_prompts_do_not_wait_for_a_full_replica_while_another_is_idle():
    cluster = Cluster(rows=2)
    cluster.lose(1)
    cluster.submit(*prompts(8, 2000))
    cluster.drain()
    cluster.attach(1)
    cluster.submit(*prompts(8, 2000), max_tokens=100)
    assert cluster.loads() == [8, 0]
    cluster.step()
    assert cluster.loads() == [4, 4]
    cluster.drain()


@pytest.mark.parametrize("loss", [KILL, CRASH], ids=["kill", "crash"])
def test_a_lost_replica_s_records_go_on_at_once_and_it_takes_back_only_what_waits(loss):
    cluster = Cluster(rows=8)
    cluster.submit(*prompts(12), max_tokens=30)
    for _ in range(5):
        cluster.step()
    cluster.lose(0, loss)
    assert cluster.loads() == [12]
    cluster.step()
    cluster.attach(0)
    assert (cluster.loads(), cluster.engines[1].scheduler.load().running) == ([4, 8], 8)
    cluster.drain()


def test_records_wait_while_no_replica_serves_and_fail_only_when_all_have_given_up():
    cluster = Cluster()
    dispatcher = cluster.dispatcher
    cluster.submit(*prompts(4))
    cluster.lose(0)
    cluster.lose(1)
    dispatcher.give_up("no memory", 0)
    cluster.attach(0)
    cluster.lose(0)
    dispatcher.give_up("no weights", 1)
    cluster.submit(ids(5))
    assert (dispatcher.failure, dispatcher.status()["waiting"]) == (None, 5)
    assert [replica["failure"] for replica in dispatcher.status()["replicas"]] == [None, "no weights"]
    dispatcher.give_up("no device", 0)
    assert cluster.endings() == {"error": 5}
    with pytest.raises(EngineUnavailableError, match="no device"):
        cluster.submit(ids(5))
    cluster.attach(1)
    cluster.submit(ids(5))
    cluster.drain()
    assert cluster.endings() == {"error": 5, "length": 1}


@pytest.mark.parametrize("size", [2, 3, 8])
def test_a_request_that_crashes_engines_fails_alone_and_reaches_two_replicas(size):
    cluster = Cluster(size)
    cluster.submit(*prompts(20), max_tokens=40)
    cluster.step()
    poison = cluster.submit(ids(7), seed=POISON)
    cluster.drain()
    assert (cluster.endings(), poison.samples[0].finish_reason) == ({"length": 20, "error": 1}, "error")
    assert (cluster.crashes.total(), len(cluster.crashes), cluster.dispatcher.status()["quarantined"]) == (4, 2, 1)


def test_going_back_to_the_replica_that_it_crashed_does_not_save_a_request():
    cluster = Cluster(rows=2)
    cluster.submit(ids(7), seed=POISON)
    for prompt in prompts(3):
        cluster.submit(prompt, max_tokens=200)
    cluster.drain()
    assert (cluster.endings(), cluster.crashes.total()) == ({"length": 3, "error": 1}, 5)


def test_the_other_replicas_serve_while_a_suspect_runs_alone_and_undrafted():
    cluster = Cluster(3)
    suspect = cluster.submit(ids(7), max_tokens=20)
    for _ in range(2):
        cluster.lose(lost := suspect.replica, CRASH)
    cluster.attach(lost)
    others = cluster.submit(ids(9), max_tokens=2)
    assert [(each.prompt, each.drafted) for each in cluster.engines[lost].records] == [(ids(7), False)]
    cluster.step()
    cluster.step()
    assert others.samples[0].finish_reason
    cluster.drain()


def test_a_search_takes_a_serving_replica_when_the_lost_ones_have_given_up():
    cluster = Cluster(3)
    suspect = cluster.submit(ids(7))
    lost = []
    for _ in range(2):
        lost.append(suspect.replica)
        cluster.lose(suspect.replica, CRASH)
    cluster.submit(*prompts(3))
    for replica in lost:
        cluster.dispatcher.give_up("no device", replica)
    assert cluster.loads() == [1]
    cluster.drain()
    assert cluster.endings() == {"length": 4}


@pytest.mark.parametrize("loss", [KILL, CRASH], ids=["kill", "crash"])
def test_nobody_is_condemned_when_records_pass_through_many_replicas_that_died_together(loss):
    cluster = Cluster(16)
    request = cluster.submit(ids(7))
    while cluster.engines:
        cluster.lose(request.replica if request.replica in cluster.engines else min(cluster.engines), loss, 3)
    cluster.drain()
    assert cluster.endings() == {"length": 1}


def test_a_faulty_replica_gets_nobody_suspected():
    cluster = Cluster(rows=2)
    cluster.submit(*prompts(20))
    while cluster.busy:
        cluster.lose(0, CRASH)
        cluster.step()
        cluster.attach(0)
    assert all(sample.record.drafted for request in cluster.requests for sample in request.samples)
    assert cluster.endings() == {"length": 20}


@pytest.mark.parametrize("seed", range(20))
def test_whatever_happens_every_request_ends_rightly(seed):
    rng = random.Random(seed)
    cluster, aborted = Cluster(rng.randint(2, 4), rows=4, cache_tokens=1024), set()
    for _ in range(300):
        event = rng.random()
        if event < 0.2:
            prompt = ids(100, rng.randrange(3)) + ids(rng.randint(1, 99))
            cluster.submit(prompt, n=rng.choice([1, 1, 9]), max_tokens=rng.randint(1, 20))
        elif event < 0.21:
            cluster.submit(ids(7), seed=POISON)
        elif event < 0.25 and cluster.engines:
            cluster.lose(rng.choice(list(cluster.engines)), back_after=rng.randint(1, 9))
        elif event < 0.28 and cluster.requests:
            aborted.add(request := rng.choice(cluster.requests))
            cluster.dispatcher.abort([request])
        cluster.step(*(replica for replica in cluster.engines if rng.random() < 0.7))
    cluster.drain()
    for request in set(cluster.requests) - aborted:
        for sample in request.samples:
            assert sample.finish_reason == ("error" if sample.record.seed == POISON else "length")


def test_the_counts_are_those_of_all_replicas_and_outlive_their_engines():
    cluster = Cluster(rows=2, cache_tokens=1024)
    cluster.submit(*prompts(6), max_tokens=4)
    cluster.step()
    status = cluster.dispatcher.status()
    assert (status["running"], status["waiting"]) == (4, 2)
    groups = [{"name": "full_attention", "held_tokens": 4 * 48, "idle_tokens": 0}]
    assert status["kv"] == {"total_tokens": 2048, "held_tokens": 4 * 48, "host_tokens": 0, "groups": groups}
    assert [(each["running"], each["waiting"]) for each in status["replicas"]] == [(2, 1), (2, 1)]
    for replica, engine in cluster.engines.items():
        load = msgspec.structs.replace(engine.scheduler.load(), preemptions=3, drafts=5)
        cluster.dispatcher.apply([Report([], load)], replica)
    cluster.lose(0)
    status, steps = cluster.dispatcher.status(), observed(cluster.dispatcher.stats(), "iteration_tokens_total")
    assert (status["preemptions"], status["speculation"]["drafts"], steps["sum"]) == (6, 10, 4 * 40)
    assert (status["running"], status["waiting"], status["kv"]["total_tokens"]) == (2, 4, 2048)


@pytest.mark.parametrize(("size", "by_prefix", "hashed"), [(1, True, []), (2, False, []), (2, True, [(5000, False)])])
def test_a_prompt_is_hashed_once_outside_the_lock_and_only_if_that_can_help(monkeypatch, size, by_prefix, hashed):
    cluster, calls = Cluster(size, by_prefix), []

    def noting(parent, tokens):
        calls.append((len(tokens), cluster.dispatcher._changed._is_owned()))
        return span_keys(parent, tokens)

    monkeypatch.setattr(router, "span_keys", noting)
    cluster.submit(ids(5000), n=8)
    assert calls == hashed


@pytest.mark.parametrize("comes_back", [True, False])
def test_samples_wait_for_the_engine_that_takes_their_cache_over_and_new_ones_do_not(comes_back):
    cluster = Cluster()
    requests = [cluster.submit(ids(100, number)) for number in range(6)]
    cluster.step()
    aborted = next(each for each in requests if cluster.dispatcher._replicas[0].has(each.samples[0]))
    cluster.lose(0, records_wait=True)
    cluster.dispatcher.abort([aborted])
    cluster.submit(ids(100, "new"))
    assert cluster.loads() == [4]
    if comes_back:
        cluster.attach(0, has_cache=True)
    else:
        cluster.dispatcher.stop_waiting(0)
    assert cluster.loads() == ([2, 4] if comes_back else [6])
    cluster.drain()


@pytest.mark.parametrize("takes_over", [True, False])
def test_the_standby_gets_the_running_prompts_early_and_another_engine_gets_them_anew(takes_over):
    cluster = Cluster()
    for number in range(6):
        cluster.submit(ids(100, number))
    cluster.step()
    cluster.lose(0, records_wait=True)
    cluster.dispatcher.expect(standby := Engine(8, 4096), 0)
    early = list(standby.unpacker._prompts.items())
    assert (len(early), standby.records) == (3, [])
    cluster.attach(0, has_cache=True, engine=standby if takes_over else None)
    assert [each.prompt for each in cluster.engines[0].records] == [prompt for _, prompt in early]
    assert list(standby.unpacker._prompts.items()) == early
    cluster.drain()


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_prefix_draws_requests_to_a_new_engine_only_if_that_has_the_old_ones_cache(has_cache):
    cluster = Cluster()
    cluster.submit(ids(100, 1))
    cluster.submit(ids(500))
    assert cluster.loads() == [1, 1]
    cluster.drain()
    cluster.lose(1)
    cluster.attach(1, has_cache=has_cache)
    cluster.submit(ids(500))
    assert cluster.loads() == ([0, 1] if has_cache else [1, 0])


def test_a_replica_attracts_only_prompts_with_the_image_that_it_has():
    def submit(content):
        image = Image(hash=content, rows=30, columns=30, pixels=b"", levels=b"")
        made = msgspec.structs.replace(record([7] * 1000, 50), images=(ImageSpan(3, image),))
        cluster.dispatcher.submit([request := Request("r", None, [made], PARAMS)])
        return request.replica

    cluster = Cluster()
    for engine in cluster.engines.values():
        engine.send = lambda _: None
    assert [submit(content) for content in (b"cat", b"dog", b"dog", b"dog", b"cat")] == [0, 1, 1, 1, 0]
