"""Real engines on one keeper's memory. Each is killed at some point of a block's life, and damages the cache first."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from relight.engine.kv.checksums import PageChecksums
from tests.support.checkpoints import ids
from tests.support.engines import MODES, LocalEngine
from tests.support.families import save_variant, wandering
from tests.support.keeper import OPTIONS, Keeper
from tests.support.oracle import NEAR_TIE
from tests.support.windows import save_windowed

STEM = ids(140, 9)
PROMPTS = [STEM, ids(70, 1), ids(150, 2), STEM[:100] + ids(20, 3), ids(5, 4), ids(200, 5), STEM + ids(9), ids(150, 2)]
POINTS = "taken", "half written", "written", "committed", "evicted", "restored", "reused"


class Killed(BaseException):
    pass


def arm(local, point, rng):
    """Have an engine raise `Killed` at one of the next times that a block passes `point`."""
    engine, shard, pool = local.engine, local.engine.runner.shard, local.scheduler.cache.pool
    countdown, evicted = [rng.randint(1, 4)], set()

    def after(owner, name, condition=lambda *_: True):
        real = getattr(owner, name)

        def call(*arguments, **keywords):
            result = real(*arguments, **keywords)
            countdown[0] -= bool(condition(*arguments))
            if not countdown[0]:
                raise Killed
            return result

        setattr(owner, name, call)

    match point:
        case "taken":
            after(pool, "allocate")
        case "half written":
            after(shard.model.model.layers[0], "forward")
        case "written":
            after(shard, "run_model", lambda command: command.kv.completed)
        case "committed":
            after(engine.scheduler, "commit", lambda step, _: step.kv.completed)
        case "evicted":
            after(pool, "evict")
        case "restored":
            countdown[0] = 1
            after(shard.host, "copy", lambda copies: any(copy.kind == "restore" for copy in copies))
        case "reused":
            after(pool, "evict", lambda block: evicted.update(block.pages))
            after(shard, "run_model", lambda run: any(evicted & set(each.pages) for each in run.kv.completed))


@torch.inference_mode()
def run_through_kills(keeper, records, rng):
    """Return each record's tokens with their logprobs, and the kills by point. An engine lives for 14 steps at most."""
    outputs, finished, kills = {each.id: [] for each in records}, set(), Counter()
    while len(finished) < len(records):
        local = keeper.take_over()
        arm(local, point := min(rng.sample(POINTS, 2), key=kills.__getitem__), rng)
        for each in records:
            if each.id not in finished:
                local.scheduler.submit(replace(each, output=[token for token, _ in outputs[each.id]]))
        try:
            for _ in range(14):
                for progress in local.engine.advance():
                    outputs[progress.id].append((progress.token, progress.logprob))
                    finished |= {progress.id} if progress.finish else set()
        except Killed:
            kills[point] += 1
        keeper.damage(rng)
    return [outputs[each.id] for each in records], kills


def largest_difference(outputs, outcomes):
    differences = []
    for output, expected in zip(outputs, outcomes, strict=True):
        tokens, logprobs = zip(*output, strict=True)
        differences.append(np.abs(np.subtract(logprobs, expected.logprobs)).max())
        differences.append(0 if list(tokens) == expected.tokens else np.inf)
    return max(differences)


@pytest.fixture(
    scope="module",
    params=["plain", "windows", "recurrent", "drafted", pytest.param("shared kv", marks=pytest.mark.slow)],
)
def model(request, tiny, tmp_path_factory):
    """A folder, and options."""
    folder = tmp_path_factory.mktemp("model")
    return {
        "plain": lambda: (tiny, {}),
        "windows": lambda: (save_windowed(folder, "gemma2"), MODES["overlapped"] | {"kv_cache_tokens": 320}),
        "shared kv": lambda: (save_windowed(folder, "gemma4-e2b"), {"kv_cache_tokens": 320}),
        "recurrent": lambda: (save_variant(folder, "qwen3.5"), MODES["overlapped"] | {"kv_cache_tokens": 640}),
        "drafted": lambda: (tiny, {"speculative_model": str(tiny), "num_speculative_tokens": 2}),
    }[request.param]()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))])
def test_nothing_damaged_is_trusted(model, seed):
    folder, options = model
    records, rng, kills = [wandering(prompt, 40) for prompt in PROMPTS], random.Random(seed), Counter()
    undisturbed = LocalEngine(folder).run(records)
    keeper = Keeper(folder, **OPTIONS | options)
    for _ in range(6):
        outputs, more = run_through_kills(keeper, records, rng)
        assert largest_difference(outputs, undisturbed) < NEAR_TIE
        if set(kills := kills + more) == set(POINTS):
            break
    assert set(kills) == set(POINTS)


def test_that_damage_would_change_the_outputs_if_the_checksums_saw_nothing(tiny, monkeypatch):
    monkeypatch.setattr(PageChecksums, "_words", lambda self, pages, _: torch.zeros(len(pages), 1, 1, 2, 1).int())
    records = [wandering(prompt, 40) for prompt in PROMPTS]
    outputs, _ = run_through_kills(Keeper(tiny, **OPTIONS), records, random.Random(0))
    assert largest_difference(outputs, LocalEngine(tiny).run(records)) > NEAR_TIE


def test_a_prefix_hits_in_either_tier_after_a_take_over_unless_the_cache_is_emptied_or_forgotten(model):
    folder, options = model
    keeper = Keeper(folder, **OPTIONS | options)
    prompts = [ids(200, seed) for seed in range(8)]

    def hits(local, prompts):
        return [local.run([wandering(prompt, 3)])[0].progress[0].num_cached for prompt in prompts]

    first = keeper.take_over()
    assert (first.activated.kept_tokens, hits(first, prompts)) == (0, [0] * 8)
    second = keeper.take_over()
    assert second.activated.kept_tokens >= 192
    assert (hits(second, prompts[-1:]), second.scheduler.cache.num_restored_pages) == ([192], 0)
    assert hits(second, prompts[:1])[0] >= 160
    assert second.scheduler.cache.num_restored_pages
    assert keeper.take_over(empties_cache=True).activated.kept_tokens == 0
    last = keeper.take_over()
    assert hits(last, prompts) == [0] * 8

    before = last.scheduler.load()
    assert before.host_tokens
    assert 192 <= sum(group.idle_tokens for group in before.groups) <= last.scheduler.cache.pool.num_pages * 32
    last.scheduler.cache.forget()
    after = last.scheduler.load()
    assert (after.host_tokens, {(group.held_tokens, group.idle_tokens) for group in after.groups}) == (0, {(0, 0)})
    heir = keeper.take_over()
    assert (heir.activated.kept_tokens, heir.scheduler.load().host_tokens) == (0, 0)
    assert hits(heir, [prompts[0], prompts[-1]]) == [0, 0]


@pytest.mark.parametrize(("dtype", "is_shared"), [("bfloat16", True), ("float32", False)])
def test_engines_on_the_cpu_map_the_keepers_weights_unless_they_would_pack_most_of_them(tiny, dtype, is_shared):
    keeper, records = Keeper(tiny, dtype=dtype), [wandering(ids(20), 5)]
    local = keeper.take_over()
    assert local.run(records)[0].logprobs == LocalEngine(tiny, dtype=dtype).run(records)[0].logprobs
    with torch.inference_mode():
        local.engine.runner.model.embedding.weight[3] += 1
    assert keeper.take_over().activated.weights_intact == (not is_shared)
