"""In an engine, every draft of every head has the logits that the head's own implementation gives it."""

import functools
import itertools
import operator
import random
from collections import defaultdict

import pytest
import torch

from relight.engine.copies import download
from tests.support.checkpoints import ids
from tests.support.engines import MODES, LocalEngine, record
from tests.support.head_oracles import oracle_for
from tests.support.head_training import synthetic_text, train_with_mtp
from tests.support.heads import HEADS, save_pair
from tests.support.oracle import Oracle
from tests.support.split_engine import split_engine

MAX_TOKENS = 24


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda head: save_pair(tmp_path_factory.mktemp(head), head))


def count_equal(drafts, truth):
    """Count the drafts before the first wrong one."""
    return sum(itertools.takewhile(bool, map(operator.eq, drafts, truth)))


class Recorder:
    """Records the logits of an engine's drafts. Random heads are never right, so it then corrects some of the drafts.

    `texts` has each record's prompt and its true output. `logits` is by the record's id and its newest position.
    """

    def __init__(self, engine):
        self.texts, self.logits, self.verdicts = {}, defaultdict(dict), set()
        self._runner, self._rng = engine.engine.runner, random.Random(0)
        self._sample, self._launch = self._runner._sampler.sample_drafts, self._runner.draft.launch
        self._runner._sampler.sample_drafts, self._runner.draft.launch = self._record, self._launch_and_correct

    def _newest(self, chunk):
        """Return the position of the token that the chunk's pass leaves as the newest."""
        position = chunk.end - len(chunk.drafts)
        accepted = count_equal(chunk.drafts, self.texts[chunk.sequence_id][position:])
        if chunk.drafts:
            self.verdicts.add("all" if accepted == len(chunk.drafts) else "some" if accepted else "none")
        return position + accepted

    def _record(self, logits, chunks, depths):
        for row, (depth, chunk) in zip(logits, itertools.product(depths, chunks), strict=True):
            self.logits[chunk.sequence_id, self._newest(chunk)][depth] = row.float().cpu().clone()
        return self._sample(logits, chunks, depths)

    def _launch_and_correct(self, proposal, hidden):
        self._launch(proposal, hidden)
        tables = self._runner.shard.tables
        sampled = tables.sampled.view(-1, tables.num_rows)
        for chunk in proposal.chunks:
            right = self.texts[chunk.sequence_id][self._newest(chunk) + 1 :]
            for depth, token in enumerate(right[: self._rng.choice([0, 1, 2, chunk.num_proposed])], 1):
                sampled[depth, chunk.row] = token
        return download(tables.sampled).view(-1, tables.num_rows)


def check_draft_logits(engine, pair, num_drafts):
    """Run two fresh prompts, and then one that goes on from the first one's output."""
    oracle, recorder, plain = oracle_for(*pair), Recorder(engine), LocalEngine(pair[0])

    def run(prompts):
        expected = plain.run([record(prompt, MAX_TOKENS) for prompt in prompts])
        records = [record(prompt, MAX_TOKENS) for prompt in prompts]
        for each, outcome in zip(records, expected, strict=True):
            recorder.texts[each.id] = each.prompt + outcome.tokens
        outcomes = engine.run(records)
        assert [each.tokens for each in outcomes] == [each.tokens for each in expected]
        assert all((each.id, len(each.prompt)) in recorder.logits for each in records)
        return recorder.texts[records[0].id], outcomes[0].progress[0].num_cached

    text, cached = run([ids(45), ids(2)])
    assert not cached
    _, cached = run([text + ids(3)])
    assert cached >= 48
    assert recorder.verdicts == {"none", "some", "all"}
    worst = 0.0
    for (sequence, newest), by_depth in recorder.logits.items():
        expected = oracle.draft(recorder.texts[sequence][: newest + 1], num_drafts)[: len(by_depth)]
        found = torch.stack([by_depth[depth] for depth in range(1, 1 + len(by_depth))])
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
        worst = max(worst, float((found - expected).nan_to_num().abs().max()))
    print(f"{len(recorder.logits)} rounds, a hit of {cached} tokens, logits within {worst:.1e} of the oracle's")


def drafting(pair):
    return {"speculative_model": pair[1], "num_speculative_tokens": 4, "adaptive_drafting": False}


@pytest.mark.parametrize(
    "mode", [pytest.param("cpu", marks=pytest.mark.slow), "overlapped", pytest.param("gpu", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("head", HEADS)
def test_from_a_fresh_prompt_after_a_hit_and_after_any_verdict(saved, head, mode):
    pair = saved(head)
    options = drafting(pair) | MODES[mode] | {"max_num_batched_tokens": 32}  # so that a prompt takes several steps
    check_draft_logits(LocalEngine(pair[0], **options), pair, 4)


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS)
def test_so_it_is_with_two_ranks(saved, head):
    pair = saved(head)
    with split_engine(pair[0], 2, **drafting(pair), **MODES["overlapped"]) as engine:
        check_draft_logits(engine, pair, 4)


def count_accepted(oracle, text, newest, max_drafts):
    """Return how many tokens the oracle drafts for `text` from position `newest` on, and how many of them are right."""
    drafted = accepted = 0
    while (count := min(max_drafts, len(text) - newest - 2)) > 0:
        drafts = oracle.draft(text[: newest + 1], count).argmax(1).tolist()
        right = count_equal(drafts, text[newest + 1 :])
        drafted, accepted, newest = drafted + count, accepted + right, newest + right + 1
    return drafted, accepted


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_trained_mtp_head_is_accepted_as_often_as_its_oracle(tmp_path):
    folder, rng = train_with_mtp(tmp_path), random.Random(1)
    prompts = [synthetic_text(rng, length) for length in range(12, 36, 2)]
    # Overlapped rounds would draft a little less near a sequence's end, where they allow for every draft in flight.
    engine = LocalEngine(folder, speculative_model="mtp", adaptive_drafting=False)
    outcomes, oracle = engine.check_greedy(Oracle(folder), prompts, 40), oracle_for(folder, "mtp")
    counts = [
        count_accepted(oracle, each + outcome.tokens, len(each), 3)
        for each, outcome in zip(prompts, outcomes, strict=True)
    ]
    drafted, accepted = map(sum, zip(*counts, strict=True))
    load = engine.scheduler.load()
    print(
        f"accepted: {load.accepted_tokens} of {load.draft_tokens} in the engine, {accepted} of {drafted} by the oracle"
    )
    assert (load.draft_tokens, load.accepted_tokens) == (drafted, accepted)
    assert 0.5 < accepted / drafted < 0.99
