"""Whole steps on a tiny model: on the CPU with and without overlap, and in float32 on a GPU."""

import collections
import itertools
import re

import pytest
import torch

from relight import StructuredOutputsParams
from relight.engine.runner.forward import HostInput
from relight.text.grammar.source import Source, translate
from relight.text.tokenizer import Tokenizer
from tests.support.checkpoints import EOS, VOCAB, edited_copy, ids
from tests.support.engines import MODES, LocalEngine, record
from tests.support.processes import wait_until


@pytest.fixture(params=["cpu", "overlapped", pytest.param("gpu", marks=pytest.mark.gpu)])
def start(request, tiny):
    return lambda folder=tiny, **options: LocalEngine(folder, **MODES[request.param] | options)


@pytest.mark.parametrize("budget", [1, 7, 16, 17, 256])
def test_greedy_output_equals_transformers_however_prompts_are_chunked(start, tiny_oracle, budget):
    start(max_num_batched_tokens=budget).check_greedy(tiny_oracle, [ids(length) for length in (1, 15, 16, 17, 70)])


def test_a_partly_filled_block_is_copied_and_its_owner_goes_on(start, tiny_oracle):
    outcomes = start().check_greedy(tiny_oracle, [ids(40)] * 3)
    assert [outcome.progress[0].num_cached for outcome in outcomes] == [0, 39, 39]


def test_output_is_the_same_under_preemption_and_from_any_point_of_the_record(start):
    sampling = {
        "temperature": 0.9,
        "top_p": 0.95,
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.4,
        "presence_penalty": 0.3,
        "logit_bias": {5: 3.0},
    }

    def records(outputs=((),) * 4):
        return [record(ids(20, seed), 50, seed=seed, output=outputs[seed], **sampling) for seed in range(4)]

    roomy, cramped = start(), start(kv_cache_tokens=96)
    expected = [outcome.tokens for outcome in roomy.run(records())]
    assert [outcome.tokens for outcome in cramped.run(records())] == expected
    assert cramped.scheduler.load().preemptions > 0
    resumed = start().run(records([tokens[:23] for tokens in expected]))
    assert [outcome.tokens for outcome in resumed] == [tokens[23:] for tokens in expected]


def test_penalties_and_bias_follow_their_definitions(start, tiny_oracle):
    prompt, bias = ids(30), {7: 6.0, 8: 5.5, 9: -100.0}
    settings = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": -1.5, "logit_bias": bias}
    edited, plain = start().run([record(prompt, 60, **settings), record(prompt, 60)])
    tiny_oracle.check_greedy(prompt, plain.tokens, plain.logprobs)
    assert max(collections.Counter(edited.tokens).values()) > 2
    for index, logits in enumerate(tiny_oracle.logits(prompt, edited.tokens)):
        assert edited.logprobs[index] == pytest.approx(logits.log_softmax(0)[edited.tokens[index]].item(), abs=1e-3)
        for token, value in bias.items():
            logits[token] += value
        for token in {*prompt, *edited.tokens[:index]}:
            logits[token] *= 1 / 1.2 if logits[token] > 0 else 1.2
        for token, count in collections.Counter(edited.tokens[:index]).items():
            logits[token] -= 0.3 * count - 1.5
        assert logits.max() - logits[edited.tokens[index]] < 1e-3


def test_a_bad_word_is_stopped_at_its_last_token(start):
    engine, prompt = start(), ids(10)
    [free] = engine.run([record(prompt, 8)])
    words = [tuple(free.tokens[end - length : end]) for length, end in ((1, 1), (2, 4), (3, 6))]
    unspoken = (free.tokens[2] + 1, free.tokens[3])
    *stopped, untouched = engine.run([record(prompt, 8, bad_words=(word,)) for word in [*words, unspoken]])
    for outcome, end in zip(stopped, (1, 4, 6), strict=True):
        assert outcome.tokens[: end - 1] == free.tokens[: end - 1]
        assert outcome.tokens[end - 1] != free.tokens[end - 1]
    assert untouched.tokens == free.tokens


def test_min_tokens_bans_stop_ids_for_exactly_that_long(start):
    eager_to_stop = {"logit_bias": {2: 100.0}, "stop_ids": frozenset([2])}
    outcomes = start().run([record(ids(5), 9, min_tokens=count, **eager_to_stop) for count in (0, 1, 4)])
    assert [outcome.tokens.index(2) for outcome in outcomes] == [0, 1, 4]
    assert {outcome.progress[-1].finish for outcome in outcomes} == {"stop"}


def test_only_allowed_ids_are_sampled(start):
    [outcome] = start().run([record(ids(5), 40, temperature=50.0, allowed_ids=(4, 200, VOCAB - 1))])
    assert set(outcome.tokens) == {4, 200, VOCAB - 1}


@pytest.mark.parametrize("budget", [7, 512])
def test_prompt_rankings_equal_transformers_even_when_the_prompt_is_cached(start, tiny_oracle, budget):
    engine, prompt = start(max_num_batched_tokens=budget), ids(300)
    engine.run([record(prompt, 1)])
    _, outcome = engine.run([record(ids(9), 50), record(prompt, 0, prompt_logprobs=3)])
    rankings = [ranking for progress in outcome.progress for ranking in progress.prompt_logprobs or []]
    assert (outcome.tokens, outcome.progress[-1].finish) == ([], "length")
    for token, ranking, row in zip(prompt[1:], rankings, tiny_oracle.logprobs(prompt[:1], prompt[1:]), strict=True):
        assert ranking.logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert (row > row[token] + 1e-3).sum() < ranking.rank <= (row > row[token] - 1e-3).sum()
        assert ranking.top_logprobs == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
        assert ranking.top_logprobs == pytest.approx(row[ranking.top_ids].tolist(), abs=1e-3)


def test_more_sequences_than_one_part_of_the_logits(start, tiny_oracle):
    engine = start(max_num_seqs=300, max_num_batched_tokens=1024, kv_cache_tokens=4800)
    engine.check_greedy(tiny_oracle, [ids(3, seed) for seed in range(300)], max_tokens=3)


def test_a_sequence_whose_logits_are_nan_fails_alone(start, tiny, tiny_oracle, tmp_path):
    folder = edited_copy(tiny, tmp_path, tensors=lambda t: t["model.embed_tokens.weight"][0].fill_(torch.nan))
    sampled = {"temperature": 1.0, "top_k": 5, "logprobs": 2, "repetition_penalty": 1.1}
    *broken, sound = start(folder).run([record([5, 0, 6]), record([0], **sampled), record(ids(20))])
    assert [(outcome.tokens, outcome.progress[-1].finish) for outcome in broken] == [([], "error")] * 2
    tiny_oracle.check_greedy(ids(20), sound.tokens, sound.logprobs)


@pytest.mark.parametrize("padded_to", [4, 8])
def test_padding_writes_to_the_scratch_block_alone(tiny, padded_to):
    local = LocalEngine(tiny, kv_cache_tokens=48)
    runner = local.engine.runner
    for seed in range(3):
        local.scheduler.submit(record(ids(5, seed)))
    with torch.inference_mode():
        local.engine.advance()
        step, before = local.scheduler.schedule(), local.store.buffer.clone()
        runner.forward.run(HostInput(runner.forward.inputs.make_packets(step.chunks, padded_to), num_decodes=3))
    changed = ~torch.isclose(local.store.buffer, before, rtol=0, atol=0, equal_nan=True)
    by_slot = changed.unflatten(3, (-1, local.ready.block_size, local.store.layout.head_dims[0])).any((0, 1, 3, 5))
    assert by_slot.nonzero().tolist() == [[0, 0], [1, 5], [2, 5], [3, 5]]


def test_blocks_from_the_host_tier_give_the_same_output_and_save_the_work(start, tiny_oracle):
    engine = start(kv_cache_tokens=256, swap_space=0.01)
    engine.engine.runner.shard.host.grow(10**6)
    wait_until(lambda: engine.engine.runner.shard.host.num_pages > 100)
    prompts = [ids(100, seed) for seed in range(8)]
    engine.check_greedy(tiny_oracle, prompts, max_tokens=40)
    again = engine.check_greedy(tiny_oracle, prompts, max_tokens=40)
    assert [outcome.progress[0].num_cached for outcome in again] == [99] * 8
    assert engine.scheduler.load().restored_tokens >= 8 * 96


@pytest.mark.parametrize("limit", [1, 5, 60])
def test_a_step_that_runs_out_of_memory_is_undone_and_retried_smaller(start, limit):
    def records():
        sampling = {"temperature": 1.0, "frequency_penalty": 1.0, "prompt_logprobs": 0}
        return [record(ids(30, seed), 20, seed=seed, **sampling) for seed in range(6)]

    def received(outcomes):
        scored = [sum(len(item.prompt_logprobs or ()) for item in outcome.progress) for outcome in outcomes]
        return scored, [outcome.tokens for outcome in outcomes]

    expected, engine = received(start().run(records())), start(swap_space=0.01, kv_cache_tokens=192)
    runner, launches = engine.engine.runner, itertools.count()
    launch = runner.launch

    def launch_and_fail(step):
        pending = launch(step)  # so that it has changed all that a step changes
        if step.num_tokens > limit or next(launches) == 12:
            torch.empty(2**50, device=runner.model.device)
        return pending

    runner.launch = launch_and_fail
    assert received(engine.run(records())) == expected
    assert engine.scheduler.num_retried_steps >= 2


def test_an_engine_gives_up_when_not_even_one_token_fits(tiny, monkeypatch):
    monkeypatch.setattr("relight.engine.loop.LAST_TRY_PAUSE", 0)
    engine = LocalEngine(tiny)
    engine.engine.runner.launch = lambda step: torch.empty(2**50)
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        engine.run([record(ids(30))])


def test_a_grammar_is_followed_under_preemption_and_from_any_point_of_the_record(start, tiny):
    pattern, tokenizer = r"([a-z]{2}=[0-9]{2};){9}", Tokenizer(tiny)
    grammar = translate(Source(StructuredOutputsParams(regex=pattern)), frozenset())
    vocabulary = tokenizer.vocabulary(VOCAB, frozenset([EOS]))

    def run(engine, outputs=((),) * 5):
        shaped = {"grammar": grammar, "stop_ids": frozenset([EOS]), "temperature": 1.0}
        records = [record(ids(20, n), 60, seed=n, output=outputs[n], **shaped if n else {}) for n in range(5)]
        return [[*before, *outcome.tokens] for before, outcome in zip(outputs, engine.run(records), strict=True)]

    roomy, cramped = start(vocabulary=vocabulary), start(vocabulary=vocabulary, kv_cache_tokens=112)
    expected = run(roomy)
    assert [bool(re.fullmatch(pattern + "</s>", tokenizer.decode(each))) for each in expected] == [False] + [True] * 4
    assert run(cramped) == expected
    assert cramped.scheduler.load().preemptions
    assert run(roomy, [tokens[: 9 * n] for n, tokens in enumerate(expected)]) == expected
