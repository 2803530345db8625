"""Work on one sequence's grammar delays no other sequence."""

import random
import threading
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from llguidance import LLMatcher

from relight.core.options import NGRAM
from relight.engine.sampling.grammar import job_threads, manager, masks, matchers
from relight.engine.scheduler.scheduler import Scheduler
from relight.engine.step import MASK_DEFERRED
from relight.text.tokenizer import Tokenizer
from tests.support.checkpoints import ids
from tests.support.engines import MODES, LocalEngine, record
from tests.support.processes import wait_until
from tests.support.samplings import check_same, records, vocabulary_of

DIGITS, LETTERS = (LLMatcher.grammar_from_regex(pattern) for pattern in ("[0-9]{99}", "[a-z]{99}"))
# Each further letter takes longer to parse, and after 300 a mask takes tens of milliseconds.
AMBIGUOUS = 'start: s "." /x{99}/\ns: s s | "a" | "b"'


class Driver:
    """An engine that the test advances one turn at a time."""

    def __init__(self, folder, **options):
        self.engine = LocalEngine(folder, vocabulary=vocabulary_of(folder), **options).engine
        self.progress = defaultdict(list)

    def submit(self, each):
        self.engine.scheduler.submit(each)
        return self.progress[each.id]

    @torch.inference_mode()
    def advance(self):
        for item in self.engine.advance():
            self.progress[item.id].append(item)

    def finish(self, progress):
        wait_until(lambda: self.advance() or (progress and progress[-1].finish))


@pytest.fixture
def compiler(monkeypatch):
    """Compiling DIGITS takes until the test opens the gate."""
    state, compile_grammar = SimpleNamespace(gate=threading.Event(), compiled=[]), matchers.compile_grammar

    def gated(tokenizer, text):
        if text in (DIGITS, LETTERS):
            state.compiled.append(text)
        if text == DIGITS:
            state.gate.wait(120)
        return compile_grammar(tokenizer, text)

    monkeypatch.setattr(matchers, "compile_grammar", gated)
    yield state
    state.gate.set()


def test_a_grammar_is_compiled_once_while_its_samples_wait_and_others_go_past(tiny, compiler):
    driver = Driver(tiny, max_num_seqs=2)
    samples = [driver.submit(record(ids(9), 3, seed=seed, grammar=DIGITS)) for seed in range(4)]
    plain, other = driver.submit(record(ids(9), 5)), driver.submit(record(ids(9), 5, grammar=LETTERS))
    for _ in range(5):
        driver.advance()
    assert len(plain) == 5
    driver.finish(other)
    assert not any(samples)
    compiler.gate.set()
    for sample in samples:
        driver.finish(sample)
        assert Tokenizer(tiny).decode([item.token for item in sample]).isdigit()
    assert sorted(compiler.compiled) == [DIGITS, LETTERS]


def test_an_engine_reports_that_it_is_stalled_only_while_it_waits_for_a_grammar(tiny, compiler):
    engine, reports = Driver(tiny).engine, []
    engine.scheduler.submit(record(ids(9), 2))
    engine.scheduler.submit(record(ids(9), 1, grammar=DIGITS))

    def send(report):
        reports.append((len(report.progress), report.load.stalled))
        if len(reports) == 4:
            compiler.gate.set()
        if not engine.busy:
            raise EOFError

    with pytest.raises(EOFError), torch.inference_mode():
        engine.serve(SimpleNamespace(receive=lambda timeout: None, send=send), 1)
    assert reports == [(1, False)] * 2 + [(0, True)] * max(len(reports) - 3, 2) + [(1, False)]


def test_a_grammar_that_is_never_ready_fails_its_sequences_alone(tiny, compiler, monkeypatch):
    monkeypatch.setattr(job_threads, "NUM_THREADS", 1)
    driver = Driver(tiny)
    stuck, behind = (driver.submit(record(ids(9), 3, grammar=grammar)) for grammar in (DIGITS, LETTERS))
    wait_until(lambda: driver.advance() or compiler.compiled)
    with monkeypatch.context() as patch:
        patch.setattr(manager, "JOB_TIMEOUT", 0)
        driver.advance()
    driver.finish(stuck)
    driver.finish(behind)
    assert stuck[-1].error == "the grammar cannot be followed further: following it takes more than 0 s"
    assert [item.finish for item in behind] == [None, None, "length"]


def test_sequences_that_are_aborted_while_they_wait_leave_nothing_behind(tiny, compiler):
    driver = Driver(tiny)
    waiting = [record(ids(9), grammar=DIGITS), *(record(ids(9), grammar=f'start: "{n}"') for n in range(50))]
    for each in waiting:
        driver.submit(each)
    driver.advance()
    for each in waiting:
        driver.engine.scheduler.abort(each.id)
    compiler.gate.set()
    kept = driver.engine.runner.grammars
    wait_until(lambda: driver.advance() or not kept.busy)
    assert not driver.engine.busy
    assert not kept.cursors
    assert not any(driver.progress.values())
    assert len(kept._by_text) == manager.GRAMMARS_KEPT


@pytest.mark.parametrize("mode", ["cpu", "overlapped"])
def test_steps_go_on_while_a_costly_mask_is_made(tiny, mode, monkeypatch):
    monkeypatch.setattr(job_threads, "NUM_THREADS", 2)
    monkeypatch.setattr(manager, "MAX_EXCESS", 0.02)
    monkeypatch.setattr(masks, "MAX_EXCESS", 0.02)
    driver, gate, make_mask = Driver(tiny, **MODES[mode]), threading.Event(), matchers.Job._mask

    def gated(job, *arguments):
        if job.grammar.costly and job.grammar.text == AMBIGUOUS:
            gate.wait(120)
        return make_mask(job, *arguments)

    monkeypatch.setattr(matchers.Job, "_mask", gated)
    [a] = Tokenizer(tiny).encode("a", add_special_tokens=False)
    costly = driver.submit(record(ids(9), 312, output=[a] * 300, grammar=AMBIGUOUS, logit_bias={a: 50.0}))
    wait_until(lambda: driver.advance() or costly)
    others = [driver.submit(record(ids(9), 20, grammar=grammar)) for grammar in ("", LETTERS)]
    for other in others:
        driver.finish(other)
    assert len(costly) < 10
    gate.set()
    driver.finish(costly)
    assert [item.token for item in costly] == [a] * 12


def refuse_threads(patch):
    def refuse(error):
        def start(*_):
            raise error

        return start

    patch.setattr(threading.Thread, "start", refuse(RuntimeError("can't start new thread")))
    for module in masks, matchers:
        patch.setattr(module, "LLExecutor", refuse(ValueError("Resource temporarily unavailable")))


def test_an_engine_that_has_started_needs_no_further_thread(tiny, monkeypatch):
    driver = Driver(tiny)
    refuse_threads(monkeypatch)
    for sample in [driver.submit(record(ids(9), 20, grammar=grammar)) for grammar in (DIGITS, LETTERS)]:
        driver.finish(sample)
        assert sample[-1].finish == "length"


def test_jobs_make_no_executors(tiny, monkeypatch):
    monkeypatch.setattr(matchers, "GIL_SECONDS", -1)  # so that a replay takes an executor
    driver, made, make = Driver(tiny), [], matchers.LLExecutor
    monkeypatch.setattr(matchers, "LLExecutor", lambda threads: made.append(threads) or make(threads))
    [a] = Tokenizer(tiny).encode("a", add_special_tokens=False)
    for _ in range(3):
        sample = driver.submit(record(ids(9), 4, output=[a] * 3, grammar=LETTERS))
        driver.finish(sample)
        assert sample[-1].finish == "length"
    assert not made


def test_a_stuck_thread_is_replaced_once_the_system_has_threads_again(tiny, compiler, monkeypatch):
    monkeypatch.setattr(job_threads, "NUM_THREADS", 1)
    driver = Driver(tiny)
    stuck, behind = (driver.submit(record(ids(9), 3, grammar=grammar)) for grammar in (DIGITS, LETTERS))
    wait_until(lambda: driver.advance() or compiler.compiled)
    with monkeypatch.context() as patch:
        refuse_threads(patch)
        patch.setattr(manager, "JOB_TIMEOUT", 0)
        driver.finish(stuck)
    assert not behind
    driver.finish(behind)
    assert behind[-1].finish == "length"


class SlowMatcher:
    """A matcher whose masks take the time that a test says, on a clock that nothing else advances."""

    def __init__(self, real, costs, text):
        self.real, self._costs, self._text = real, costs, text

    def __getattr__(self, name):
        return getattr(self.real, name)

    def deep_copy(self):
        return SlowMatcher(self.real.deep_copy(), self._costs, self._text)

    def spend(self):
        if threading.current_thread() is threading.main_thread():
            self._costs.now += self._costs.by_text.get(self._text, 0)

    def unsafe_compute_mask_ptr(self, *arguments):
        self.spend()
        self.real.unsafe_compute_mask_ptr(*arguments)


@pytest.fixture
def costs(monkeypatch):
    """`by_text` has the seconds of each grammar's masks, and `now` their sum within steps."""
    costs = SimpleNamespace(by_text={}, now=0.0, parallel_masks=0)
    compile_grammar, fill, make = matchers.compile_grammar, masks.fill_next_token_bitmask_par, matchers.LLExecutor

    def fill_in_parallel(executor, rows, words):
        for matcher, _ in rows:
            matcher.spend()
        costs.parallel_masks += len(rows)
        fill(executor, [(matcher.real, row) for matcher, row in rows], words)

    def executor(threads):
        consume = make(threads).consume_token_par
        return SimpleNamespace(consume_token_par=lambda pairs: consume([(each.real, token) for each, token in pairs]))

    def compile_slow(tokenizer, text):
        return SlowMatcher(compile_grammar(tokenizer, text), costs, text)

    monkeypatch.setattr(matchers, "compile_grammar", compile_slow)
    monkeypatch.setattr(matchers, "LLExecutor", executor)
    monkeypatch.setattr(masks, "fill_next_token_bitmask_par", fill_in_parallel)
    monkeypatch.setattr(masks, "time", SimpleNamespace(thread_time=lambda: costs.now, perf_counter=lambda: costs.now))
    return costs


def start_together(tiny, texts, max_tokens):
    """Return a driver whose next step has a sample of each grammar."""
    driver = Driver(tiny, max_num_seqs=256, kv_cache_tokens=2**15)
    for first in [driver.submit(record(ids(3), 1, grammar=text)) for text in set(texts)]:
        driver.finish(first)
    return driver, [driver.submit(record(ids(3), max_tokens, grammar=text)) for text in texts]


def stalls_until_finished(driver, costs, samples, before_step=lambda: None):
    """Return the seconds that masks took in each step."""
    stalls = []

    def step():
        before_step()
        began = costs.now
        driver.advance()
        stalls.append(costs.now - began)
        return not driver.engine.busy

    wait_until(step)
    assert {sample[-1].finish for sample in samples} == {"length"}
    return stalls


@pytest.mark.parametrize(
    ("texts", "seconds", "max_stall"),
    [
        ([LETTERS] * 64, 0.01, 0.075 + 0.01),
        ([LETTERS] * 64 + [DIGITS], 0.01, 0.075 + 9 * 0.01),
        ([LETTERS] * 256, 0.00049, 0.075 + 0.00049),
    ],
    ids=["alone", "beside another", "many masks that are each quick"],
)
def test_a_slow_grammar_delays_one_step_by_a_bounded_time(tiny, costs, texts, seconds, max_stall):
    driver, samples = start_together(tiny, texts, 14)

    def slow_twice():
        costs.by_text[LETTERS] = seconds if len(samples[0]) in (2, 12) else 0

    [stall] = filter(None, stalls_until_finished(driver, costs, samples, slow_twice))
    assert stall <= max_stall
    assert {len(sample) for sample in samples} == {14}
    assert all(Tokenizer(tiny).decode([item.token for item in sample]).isalpha() for sample in samples[60:64])


def test_many_slow_grammars_share_one_limit(tiny, costs):
    texts = [LLMatcher.grammar_from_regex(f"[a-z]{{{99 + n}}}") for n in range(16)]
    driver, samples = start_together(tiny, texts, 8)
    costs.by_text = dict.fromkeys(texts, 0.02)
    stalls = stalls_until_finished(driver, costs, samples)
    assert sum(stall > 0.2 for stall in stalls) == 2  # the step that shows them to be slow, and the one that times them


def test_a_grammar_that_is_seldom_slow_is_found_among_others(tiny, costs):
    driver, samples = start_together(tiny, [LETTERS, DIGITS], 45)

    def slow_now_and_then():
        costs.by_text[LETTERS] = 0.06 if len(samples[0]) % 20 == 1 else 0

    assert sum(map(bool, stalls_until_finished(driver, costs, samples, slow_now_and_then))) == 2


@pytest.mark.parametrize(("texts", "parallel_masks"), [([LETTERS] * 256, 0), ([LETTERS, DIGITS] * 128, 256)])
def test_ordinary_grammars_stay_within_the_steps(tiny, costs, texts, parallel_masks):
    driver, samples = start_together(tiny, texts, 8)
    costs.by_text = dict.fromkeys(texts, 0.00008)
    wait_until(lambda: driver.advance() or all(samples))
    for _ in range(5):
        before, costs.parallel_masks = sum(map(len, samples)), 0
        driver.advance()
        assert sum(map(len, samples)) - before == 256
        assert costs.parallel_masks == parallel_masks


def test_a_costly_grammar_returns_to_the_steps_once_the_sequences_of_that_time_have_ended(tiny, costs):
    driver, [first] = start_together(tiny, [LETTERS], 4)
    costs.by_text[LETTERS] = 1
    driver.advance()
    costs.by_text[LETTERS] = 0.0001
    later = driver.submit(record(ids(3), 30, grammar=LETTERS))
    driver.finish(first)
    assert costs.now == 1
    driver.finish(later)
    assert costs.now > 1 + 15 * 0.0001


@pytest.fixture(scope="module")
def expected(tiny):
    return LocalEngine(tiny, vocabulary=vocabulary_of(tiny)).run(records()[-8:])


@pytest.mark.parametrize("mode", ["cpu", "overlapped", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("drafts", [{}, {"speculative_model": NGRAM, "adaptive_drafting": False}], ids=bool)
def test_outputs_are_the_same_wherever_masks_are_made(tiny, expected, mode, drafts, monkeypatch):
    rng, clock = random.Random(0), SimpleNamespace(now=0.0)

    def read_clock():
        clock.now += rng.random() < 0.1  # so that some masks seem to take a second
        return clock.now

    monkeypatch.setattr(masks, "time", SimpleNamespace(thread_time=read_clock, perf_counter=read_clock))
    monkeypatch.setattr(matchers, "JOB_SECONDS", 0)
    deferred, commit = [], Scheduler.commit

    def count_deferred(scheduler, step, results):
        deferred.extend(result for result in results if result.error == MASK_DEFERRED)
        return commit(scheduler, step, results)

    monkeypatch.setattr(Scheduler, "commit", count_deferred)
    for _ in range(10):  # which samples meet in a step depends on when the threads finish their masks
        engine = LocalEngine(tiny, vocabulary=vocabulary_of(tiny), kv_cache_tokens=240, **MODES[mode], **drafts)
        for salt in b"a", b"b", b"c":
            check_same(engine.run(records(salt)[-8:]), expected)
        assert engine.scheduler.load().preemptions
        if deferred:
            break
    assert deferred
