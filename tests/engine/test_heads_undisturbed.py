"""Whatever happens to a sequence, a draft head changes no output, and its own drafts stay what they would have been.

The second shows that the head's keys and values, and the hidden state that MTP resumes from, survive with the model's.
"""

import functools
import itertools
import json
import random

import pytest
import torch
from msgspec.structs import replace

from tests.support.checkpoints import ids
from tests.support.engines import MODES, LocalEngine, record
from tests.support.handover import Pair
from tests.support.heads import HEADS, save_pair
from tests.support.keeper import OPTIONS, Keeper
from tests.support.processes import wait_until
from tests.support.samplings import check_same, records, vocabulary_of
from tests.support.split_engine import split_engine

OUTPUT = 36
STEM = ids(80, 9)
PROMPTS = [ids(1), ids(16), STEM, STEM[:65] + ids(9, 1), STEM, *(ids(30, seed) for seed in range(1, 5))]
ROOMY = {"kv_cache_tokens": 16384}


def streams(prompts=PROMPTS):
    """At a high temperature the shared noise decides, so that a head with random weights is often right."""
    return [record(prompt, OUTPUT, temperature=6.0, seed=seed) for seed, prompt in enumerate(prompts)]


def watch(engine, seen=None):
    """Collect the logits of each first draft, by the sequence's seed and the position of its newest token."""
    runner, seen = engine.engine.runner, {} if seen is None else seen
    sampler, tables = runner._sampler, runner.shard.tables
    sample_drafts = sampler.sample_drafts

    def note(logits, chunks, depths):
        for chunk, own in zip(chunks if depths[0] == 1 else (), logits, strict=False):
            newest = chunk.end - (int(tables.rejected[chunk.row]) if chunk.drafts else 0)
            seen[int(sampler._seeds[chunk.row]), newest] = own.clamp(min=-100).cpu()
        return sample_drafts(logits, chunks, depths)

    sampler.sample_drafts = note
    return seen


class Subject:
    def __init__(self, folder, head):
        self.folder, drafter = save_pair(folder, head)
        if head == "dflash2":  # With few candidates, it would hardly ever be right.
            config = json.loads((file := folder / "head/config.json").read_text())
            config["dflash_config"]["selector_top_k"] = config["vocab_size"]
            file.write_text(json.dumps(config))
        self.drafting = {"speculative_model": drafter, "adaptive_drafting": False}

    @functools.cached_property
    def expected(self):
        """The outcomes without a head, and the head's logits where nothing is cached, chunked or in flight."""
        engine = LocalEngine(self.folder, **ROOMY | self.drafting)
        engine.scheduler.speculation._add_drafts = lambda *_: None  # so that it drafts at every position
        seen = watch(engine)
        engine.run([replace(each, salt=bytes([each.seed])) for each in streams()])
        return LocalEngine(self.folder, **ROOMY, num_speculative_tokens=0).run(streams()), seen

    def check_drafts(self, seen):
        _, expected = self.expected
        common = sorted(seen.keys() & expected.keys())  # A round that ends a sequence may draft past its end.
        assert len(common) > max(0.8 * len(seen), 20)
        found, wanted = (torch.stack([each[key] for key in common]) for each in (seen, expected))
        torch.testing.assert_close(found, wanted, atol=2e-3, rtol=0)

    def check(self, engine):
        seen = watch(engine)
        outcomes = engine.run(streams())
        check_same(outcomes, self.expected[0])
        self.check_drafts(seen)
        load = engine.scheduler.load()
        assert 50 < load.accepted_tokens < load.draft_tokens
        return [outcome.progress[0].num_cached for outcome in outcomes]


@pytest.fixture(
    scope="module", params=[head if head == "mtp" else pytest.param(head, marks=pytest.mark.slow) for head in HEADS]
)
def subject(request, tmp_path_factory):
    return Subject(tmp_path_factory.mktemp("pair"), request.param)


@pytest.fixture(params=["overlapped", pytest.param("gpu", marks=pytest.mark.gpu)])
def mode(request):
    return MODES[request.param]


def test_in_odd_chunks_and_from_hits_that_are_as_long_as_without_a_head(subject, mode):
    options = mode | ROOMY | {"max_num_batched_tokens": 47}
    engine, plain = (LocalEngine(subject.folder, **options | own) for own in (subject.drafting, {}))
    subject.check(engine)
    plain.run(streams())
    assert subject.check(engine) == [outcome.progress[0].num_cached for outcome in plain.run(streams())] != [0] * 9


def test_under_preemption_and_through_the_host_tier(subject, mode):
    engine = LocalEngine(subject.folder, **mode | subject.drafting, kv_cache_tokens=192, swap_space=0.02)
    (host := engine.engine.runner.shard.host).grow(10**6)
    wait_until(lambda: host.num_pages > 300)
    for _ in range(2):
        subject.check(engine)
    load = engine.scheduler.load()
    assert min(load.preemptions, load.restored_tokens) > 0


def test_every_kind_of_sampling_through_steps_that_run_out_of_memory(subject, mode, tiny):
    options = mode | ROOMY | {"vocabulary": vocabulary_of(tiny)}
    engine, launches = LocalEngine(subject.folder, **options | subject.drafting), itertools.count()
    launch = engine.engine.runner.launch

    def launch_and_fail(step):
        pending = launch(step)
        if next(launches) in (3, 20):
            torch.empty(2**50, device=engine.store.buffer.device)
        return pending

    def hot():
        return [replace(each, sampling=replace(each.sampling, temperature=6.0 * each.seed)) for each in records()]

    engine.engine.runner.launch = launch_and_fail
    check_same(engine.run(hot()), LocalEngine(subject.folder, **options).run(hot()))
    load = engine.scheduler.load()
    assert (load.retried_steps, load.accepted_tokens > 20) == (2, True)


def test_on_two_ranks(subject):
    with split_engine(subject.folder, 2, **MODES["overlapped"] | ROOMY | subject.drafting) as engine:
        subject.check(engine)


def test_after_a_hand_over(subject, mode):
    pair = Pair(subject.folder, "mapped", **mode | ROOMY | subject.drafting)
    seen, handed = watch(pair.decode), [pair.offer(each) for each in streams()[1:5]]
    outcomes = pair.decode.run(handed)
    assert [each.output + outcome.tokens for each, outcome in zip(handed, outcomes, strict=True)] == [
        outcome.tokens for outcome in subject.expected[0][1:5]
    ]
    assert outcomes[1].progress[0].arrival.error is None
    subject.check_drafts(seen)


@torch.inference_mode()
def test_across_kills_that_damage_the_cache(subject):
    keeper = Keeper(subject.folder, **OPTIONS | MODES["overlapped"] | subject.drafting | {"kv_cache_tokens": 4096})
    running, seen, rng = {each.id: each for each in streams()}, {}, random.Random(0)
    outputs, recomputed = {number: [] for number in running}, []
    while running:
        local = keeper.take_over()
        watch(local, seen)
        for each in running.values():
            local.scheduler.submit(replace(each, output=list(outputs[each.id])))
        for progress in itertools.chain.from_iterable(local.engine.advance() for _ in range(9)):
            outputs[progress.id].append(progress.token)
            if progress.finish:
                del running[progress.id]
        recomputed.append(local.scheduler.load().recomputed_tokens)
        if len(recomputed) > 1:
            keeper.damage(rng)
    assert list(outputs.values()) == [outcome.tokens for outcome in subject.expected[0]]
    assert 0 < recomputed[1] < 32 * len(PROMPTS)
    subject.check_drafts(seen)
