"""Drafts change no output: on the CPU with and without overlap, and in float32 on a GPU."""

import itertools

import pytest
import torch
from llguidance import LLMatcher

from relight.engine.spec_decode.proposer import Proposer
from relight.ops import reference
from tests.support.checkpoints import EOS, VOCAB, edited_copy, ids, save_llama
from tests.support.engines import MODES, LocalEngine, record
from tests.support.processes import wait_until
from tests.support.samplings import blurred_copy, check_same, records, vocabulary_of


def acceptance(engine):
    load = engine.scheduler.load()
    return load.accepted_tokens / load.draft_tokens


@pytest.fixture(scope="module")
def vocabulary(tiny):
    return vocabulary_of(tiny)


@pytest.fixture(scope="module")
def expected(tiny, vocabulary):
    return LocalEngine(tiny, vocabulary=vocabulary).run(records())


@pytest.fixture(scope="module")
def similar(tiny, tmp_path_factory):
    return blurred_copy(tiny, tmp_path_factory.mktemp("similar"))


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.slow), "overlapped", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def start(request, tiny, vocabulary):
    def start(drafter, folder=tiny, **options):
        drafting = {"speculative_model": str(drafter), "adaptive_drafting": False, "vocabulary": vocabulary}
        return LocalEngine(folder, **MODES[request.param] | drafting | options)

    return start


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"adaptive_drafting": True},
        {"max_num_batched_tokens": 23, "num_speculative_tokens": 2},
        {"kv_cache_tokens": 192, "num_speculative_tokens": 15},
    ],
    ids=["roomy", "adaptive", "chunked", "cramped"],
)
@pytest.mark.parametrize("drafter", ["model", "ngram"])
def test_every_kind_of_sampling_gives_the_same_output(start, similar, expected, drafter, options):
    engine = start(similar if drafter == "model" else drafter, **options)
    check_same(engine.run(records()), expected)
    assert 0 < acceptance(engine) < 1
    assert bool(engine.scheduler.load().preemptions) == ("kv_cache_tokens" in options)


def test_a_model_that_drafts_for_itself_is_always_right_wherever_its_blocks_have_been(start, tiny, tiny_oracle):
    """So the noise is shared, and the draft's KV is right after any copy, and after it has fallen behind."""
    engine = start(tiny, kv_cache_tokens=256, swap_space=0.01, speculative_disable_by_batch_size=2)
    engine.engine.runner.shard.host.grow(10**6)
    wait_until(lambda: engine.engine.runner.shard.host.num_pages > 100)
    sampled = {"temperature": 0.9, "top_k": 30}
    for _ in range(2):
        engine.run([record(ids(50 + 20 * (seed // 3)), 15 + 4 * seed, seed=seed, **sampled) for seed in range(9)])
        engine.check_greedy(tiny_oracle, [ids(100)], max_tokens=40)
    load = engine.scheduler.load()
    assert min(load.restored_tokens, load.preemptions) > 0
    assert load.accepted_tokens == load.draft_tokens > 100


def test_more_drafts_than_one_part_of_the_logits(start, tiny, tiny_oracle):
    engine = start(tiny, max_num_seqs=60, max_num_batched_tokens=512)
    engine.check_greedy(tiny_oracle, [ids(3, seed) for seed in range(60)], max_tokens=7)
    assert engine.scheduler.load().accepted_tokens == 60 * 4


@pytest.mark.parametrize(
    "shape",
    [{"vocab_size": VOCAB - 17}, {"vocab_size": VOCAB + 64, "hidden_size": 48, "max_position_embeddings": 50}],
    ids=["fewer ids", "more ids and fewer positions"],
)
def test_a_draft_of_another_shape(start, expected, tmp_path, shape):
    engine = start(save_llama(tmp_path, num_hidden_layers=1, **shape), speculative_model_quantization="fp8")
    check_same(engine.run(records()), expected)
    assert engine.scheduler.load().drafts > 100


def test_a_round_that_runs_out_of_memory_is_undone(start, tiny, expected):
    engine = start(tiny, swap_space=0.01, kv_cache_tokens=320)
    runner, rounds = engine.engine.runner, itertools.count(1)
    launch = runner.launch

    def launch_and_fail(step):
        number = next(rounds) if step.is_round else 0
        if number == 1:
            torch.empty(2**50, device=runner.model.device)
        pending = launch(step)  # so that it has changed all that a step changes
        if number in (9, 30):
            torch.empty(2**50, device=runner.model.device)
        return pending

    runner.launch = launch_and_fail
    check_same(engine.run(records()), expected)
    assert engine.scheduler.num_retried_steps == 3


def test_a_wrong_draft_that_is_not_finite_fails_nobody(start, tiny, tiny_oracle, tmp_path):
    folder = edited_copy(tiny, tmp_path, tensors=lambda t: t["model.embed_tokens.weight"][0].fill_(torch.nan))
    always_0 = edited_copy(tiny, tmp_path / "draft", tensors=lambda t: t["lm_head.weight"].zero_())
    engine = start(always_0, folder)
    engine.check_greedy(tiny_oracle, [ids(20)])
    [broken] = engine.run([record(ids(20), logit_bias={0: 100.0})])
    assert (broken.tokens, broken.progress[-1].finish) == ([0], "error")


class Prophet(Proposer):
    """Drafts what each sequence will say, by its seed."""

    def __init__(self, futures):
        self._futures = futures

    def drafts(self, sequence, chunk, count):
        future = self._futures[sequence.seed]
        return future[chunk.end - chunk.slack : chunk.end], future[chunk.end : chunk.end + count]


@pytest.mark.parametrize("fault", ["EOS again", "a letter after EOS", "not finite"])
@pytest.mark.parametrize("regex", ["[a-z]{7}", "[a-z]{16,19}"])
def test_a_grammar_takes_no_token_past_a_stop_or_from_a_round_that_is_void(
    start, tiny, vocabulary, tmp_path, regex, fault
):
    def constrained():
        grammar = {"grammar": LLMatcher.grammar_from_regex(regex), "stop_ids": frozenset([EOS])}
        return [record(ids(9), 30, seed=seed, temperature=0.7, **grammar) for seed in range(3)]

    folder = edited_copy(tiny, tmp_path, tensors=lambda t: t["model.embed_tokens.weight"][0].fill_(torch.nan))
    expected = LocalEngine(folder, vocabulary=vocabulary).run(constrained())
    futures = [ids(9) + each.tokens + [EOS if fault == "EOS again" else 70] * 40 for each in expected]
    for future in futures if fault == "not finite" else ():
        future[12] = 0
    engine = start("ngram", folder)
    engine.scheduler.speculation._proposer = Prophet(futures)
    engine.engine.runner.grammars.discard = pytest.fail
    check_same(engine.run(constrained()), expected)
    assert {outcome.progress[-1].finish for outcome in expected} == {"stop"}
    if fault != "not finite":
        assert engine.scheduler.load().accepted_tokens > 10
    # In a step this small, the kernels give each token a task of its own, which a later draft cannot spoil.
    elif engine.engine.runner.model.ops is reference:
        assert engine.scheduler.load().accepted_tokens <= 10


def test_a_draft_model_that_is_not_finite_fails_nobody(start, tiny, tiny_oracle, tmp_path):
    engine = start(edited_copy(tiny, tmp_path, tensors=lambda t: t["model.embed_tokens.weight"].fill_(torch.nan)))
    engine.check_greedy(tiny_oracle, [ids(20)])
    assert acceptance(engine) == 0


@pytest.mark.parametrize("limit", [2, 3, 17])
def test_drafts_keep_within_the_length_limit(start, tiny, tiny_oracle, limit):
    start(tiny, max_model_len=limit, kv_cache_tokens=limit).check_greedy(tiny_oracle, [ids(1)], max_tokens=limit - 1)
