"""An engine finds the prefixes that its decodes share, whatever else happens, and that changes no output."""

import functools
import json

import numpy as np
import pytest
import torch

from relight.bench.workloads import SHAPES
from relight.engine.runner import prefix_finder
from relight.engine.runner.attention_planner import MAX_TUNED_STEP
from tests.support.checkpoints import ids, save_llama
from tests.support.engines import LocalEngine, record
from tests.support.families import save_variant
from tests.support.heads import save_pair
from tests.support.paging import attention_kernels, multiply_in_order
from tests.support.samplings import FEW, blurred_copy, check_same
from tests.support.sharing import checking_ops
from tests.support.split_engine import split_engine
from tests.support.tensors import DEVICE, on_hopper
from tests.support.windows import save_windowed


def nested_records(system, document, count, max_tokens, vocab=256, temperature=0.9, **settings):
    """Requests behind one system prompt, some with a document too, and samples of one. They end at different times."""
    prompts = [
        ids(system, 0, vocab) + ids(document, 1, vocab) * (number % 2) + ids(3 + number, 2 + number, vocab)
        for number in range(count)
    ]
    prompts += [prompts[1]] * (count // 2) + [ids(20, 99, vocab)]
    return [
        record(prompt, max_tokens - number % 3, seed=number, temperature=temperature, **settings)
        for number, prompt in enumerate(prompts)
    ]


def bits(outcomes):
    return [(outcome.tokens, outcome.logprobs) for outcome in outcomes]


@pytest.mark.parametrize("kind", ["preempted", "gemma3", "qwen3.5"])
def test_every_prefix_is_true_of_the_layers_that_get_it(kind, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(prefix_finder, "MIN_SAVED_BY_PREFIX", 16)
    folder, options = tiny, {"max_num_seqs": 6, "max_num_batched_tokens": 50, "max_model_len": 160}
    if kind == "preempted":
        options |= {"kv_cache_tokens": 208, "swap_space": 0.01}
    else:
        folder = (save_windowed if kind == "gemma3" else save_variant)(tmp_path, kind)
    checked = []
    engine = LocalEngine(folder, platform={"ops": checking_ops(checked), "steps_in_flight": 2}, **options)
    outcomes = engine.run(nested_records(50, 40, 6, 24))
    assert {len(outcome.tokens) for outcome in outcomes} == {22, 23, 24}
    assert {1, 2} <= {depth for _, depth in checked}
    assert bool(engine.scheduler.load().preemptions) == (kind == "preempted")


@pytest.mark.parametrize("drafter", ["ngram", "model", "mtp", "assistant", "dflash"])
def test_overlapped_rounds_share_prefixes_and_a_head_does_not(drafter, tiny, tmp_path, passes, monkeypatch):
    """The lookup's model has a window, so its steps have one more plan when they share."""
    monkeypatch.setattr(prefix_finder, "MIN_SAVED_BY_PREFIX", 16)
    if drafter == "ngram":
        folder, name = save_windowed(tmp_path, "gemma2"), drafter
    else:
        folder, name = (tiny, str(blurred_copy(tiny, tmp_path))) if drafter == "model" else save_pair(tmp_path, drafter)
    options = {"max_num_seqs": 6, "max_num_batched_tokens": 50, "max_model_len": 160, "kv_cache_tokens": 8192}
    options |= {"speculative_model": name, "num_speculative_tokens": 3, "adaptive_drafting": False}
    own = {"allowed_ids": FEW[:2]} if drafter == "ngram" else {}
    records = functools.partial(nested_records, 50, 40, 4, 14, temperature=6.0, **own)  # so that some drafts stand
    plain = LocalEngine(folder, platform={"steps_in_flight": 2}, **options)
    expected = plain.run(records())

    launched = set()
    engine = LocalEngine(folder, platform={"ops": checking_ops([], launched), "steps_in_flight": 2}, **options)
    warmed_up, load, drafted = launched.copy(), plain.scheduler.load(), []
    if draft := engine.engine.runner.draft:
        run = draft.forward.run
        draft.forward.run = lambda host_input: drafted.append(host_input) or run(host_input)
        assert draft.forward.inputs.planner.can_share == (drafter == "model")
    passes.clear()
    check_same(engine.run(records()), expected)
    assert 0 < engine.scheduler.load().accepted_tokens == load.accepted_tokens < load.draft_tokens
    assert any(each.sharing and each.alternatives for each in passes)
    assert launched == warmed_up
    assert any(each.sharing and each.alternatives for each in drafted) == (drafter == "model")


@pytest.mark.parametrize(("tensor", "stages"), [(2, 1), (1, 2)])
def test_every_rank_gets_the_prefixes(tiny, tensor, stages, monkeypatch):
    monkeypatch.setattr(prefix_finder, "MIN_SAVED_BY_PREFIX", 16)
    checked = []
    with split_engine(tiny, tensor, stages, platform={"ops": checking_ops(checked)}) as engine:
        engine.run(nested_records(50, 40, 6, 8))
    assert len({thread for thread, _ in checked}) == 2


@pytest.mark.skipif(DEVICE != "cpu", reason="needs Triton's interpreter")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.slow
def test_the_interpreted_kernels_give_the_bits_of_an_engine_that_does_not_share(tmp_path, passes, monkeypatch):
    pytest.importorskip("triton")
    multiply_in_order(monkeypatch)
    monkeypatch.setattr(prefix_finder, "MIN_SAVED_BY_PREFIX", 16)
    folder = save_llama(tmp_path, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, hidden_size=32)
    outputs = []
    for min_saved in np.inf, 16:
        platform = {"ops": attention_kernels(min_saved)}
        engine = LocalEngine(folder, platform=platform, block_size=64, max_num_batched_tokens=40)
        passes.clear()
        outputs.append(bits(engine.run(nested_records(330, 70, 4, 5))))
    assert outputs[0] == outputs[1]
    assert {each.wanted is None for each in passes if each.sharing} == {False, True}


@pytest.mark.gpu
@on_hopper
@pytest.mark.usefixtures("_leave_the_card_empty")
def test_agents_and_samples_get_the_tokens_and_logprobs_of_each_request_alone(tmp_path, passes):
    """The model is Llama 3.1 8B, cut to two layers."""
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["llama-8b"] | {"num_hidden_layers": 2}))
    sizes = {"kv_cache_tokens": 100_000, "max_model_len": 20_000, "max_num_seqs": 256, "swap_space": 0}
    engine = LocalEngine(tmp_path, device="cuda", load_format="dummy", skip_tokenizer_init=True, **sizes)

    def make_records(salt):
        agents = nested_records(16384, 1500, 44, 12, 10_000, salt=salt)
        prompts = [ids(2048, 200 + number // 64, 10_000) for number in range(256)]
        samples = [record(prompt, 6, seed=seed, temperature=0.6, salt=salt) for seed, prompt in enumerate(prompts)]
        # These join while the others decode: the first in a graph, and the second in a step that is too large for one.
        late = [record(ids(length, 300, 10_000), 3, salt=salt) for length in (100, 1500)]
        return agents, samples, late

    passes.clear()
    alone = [[bits(engine.run([each]))[0] for each in records] for records in make_records(b"alone")]
    assert not any(each.sharing for each in passes)

    agents, samples, late = make_records(b"together")
    for records, expected in (agents, alone[0]), (samples, alone[1]):
        passes.clear()
        assert bits(engine.run(records)) == expected
        assert sum(each.sharing for each in passes) >= 5

    (agents, _, late), outputs = make_records(b"together"), {}
    due = {3: late[0], 6: late[1]}  # after so many passes
    passes.clear()
    for each in agents:
        engine.scheduler.submit(each)
    with torch.inference_mode():
        while engine.engine.busy:
            for progress in engine.engine.advance():
                outputs.setdefault(progress.id, []).append((progress.token, progress.logprob))
            if joining := due.pop(len(passes), None):
                engine.scheduler.submit(joining)
    assert [outputs[each.id] for each in agents + late] == [
        list(zip(*each, strict=True)) for each in alone[0] + alone[2]
    ]
    assert {each.graph and each.graph.is_mixed for each in passes if each.sharing} == {None, False, True}


@pytest.mark.gpu
@on_hopper
@pytest.mark.usefixtures("_leave_the_card_empty")
def test_overlapped_rounds_behind_a_prefix_get_the_tokens_and_logprobs_of_each_request_alone(tmp_path, passes):
    """The steps of the few requests are tuned for drafts, and those of the many are too large for that."""
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["llama-8b"] | {"num_hidden_layers": 2}))
    options = {"kv_cache_tokens": 100_000, "max_model_len": 20_000, "max_num_seqs": 64, "swap_space": 0}
    options |= {"speculative_model": "ngram", "num_speculative_tokens": 4, "adaptive_drafting": False}
    engine = LocalEngine(tmp_path, device="cuda", load_format="dummy", skip_tokenizer_init=True, **options)
    for count, is_tuned in (4, True), (32, False):
        records = functools.partial(nested_records, 16384, 1500, count, 24, 10_000, 6.0, allowed_ids=FEW[:2])
        alone = [bits(engine.run([each]))[0] for each in records()]
        before = engine.scheduler.load()
        passes.clear()
        assert bits(engine.run(records())) == alone
        after = engine.scheduler.load()
        assert 0 < after.accepted_tokens - before.accepted_tokens < after.draft_tokens - before.draft_tokens
        moved = [each for each in passes if each.sharing and each.graph and each.alternatives]
        assert is_tuned in {each.num_tokens <= MAX_TUNED_STEP for each in moved}
