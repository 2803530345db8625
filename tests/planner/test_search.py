import dataclasses
import math
import shlex
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from relight.cli import build_parser
from relight.core.images import VisionSpec
from relight.core.options import EngineOptions
from relight.dropin.flags import given_engine_options
from relight.planner import report
from relight.planner.caveats import caveats
from relight.planner.layout import Instance, Layout, Pool
from relight.planner.search import candidates, run, trial
from relight.planner.search.bounds import bound, sending_limit
from relight.planner.search.bracket import Bracket
from relight.planner.search.candidates import instances, layouts
from relight.planner.search.trial import Outcome, Trial, affordable_sizes, run_trial
from tests.support.planning import scenario

ONE = Layout((Pool(Instance("engine"), 1),))


@pytest.fixture
def search(monkeypatch):
    """With short traces and one step budget, in this process."""
    monkeypatch.setattr(candidates, "BUDGETS", [512])
    monkeypatch.setattr(trial, "MIN_REQUESTS", 80)
    monkeypatch.setattr(run, "SCREENING_EFFORT", 1)
    monkeypatch.setattr(run, "FINAL_EFFORT", 1)
    return lambda given: run.Search(given, SimpleNamespace(map=map), lambda *_: None).run()


def test_no_pipeline_is_tried_for_a_model_that_allows_none():
    given = scenario(shape="gemma4-31b")
    assert max(each.pipeline_size for each in instances(given)) > 1
    *own, last = given.spec.layers
    shared = replace(given.spec, layers=(*own, replace(last, kv_source=53)))
    assert {each.pipeline_size for each in instances(dataclasses.replace(given, spec=shared))} == {1}


def settled(attainment, overloaded=lambda _: False):
    bracket = Bracket(Trial(ONE, 80, (1,), 0), ceiling=100, target=0.9, tolerance=1.05)
    while each := bracket.next_trial():
        bracket.outcomes.append(Outcome(each.rate, attainment(each.rate), overloaded(each.rate), 0, 0, 0, 0, 0))
        assert len(bracket.outcomes) < 15
    return bracket.at_most


@pytest.mark.parametrize("knee", [3, 40, 79, 97])
def test_a_bracket_finds_where_attainment_crosses_the_target(knee):
    assert settled(lambda rate: 1 - 0.1 * rate / knee) == pytest.approx(knee)


def test_a_bracket_ends_at_the_ceiling_at_nothing_and_below_an_overload():
    assert (settled(lambda _: 1), settled(lambda _: 0.5)) == (100, 0)
    assert 60 / 1.05 < settled(lambda _: 1, lambda rate: rate > 60) <= 60


def test_an_overload_does_not_hide_behind_loose_limits():
    given = scenario([(250, 2)], slowness=4, ttft_ms=1e6, tpot_ms=1e6)
    capacity = bound(given, Instance("engine")).rate
    below, above = (run_trial(given, Trial(ONE, share * capacity, (1,), math.inf)) for share in (0.9, 1.08))
    assert (below.attainment, below.overloaded, above.attainment, above.overloaded) == (1, False, 1, True)


def test_a_part_of_a_layout_gets_its_share_of_the_rate():
    given = scenario([(250, 8)], slowness=8, gpus=32)
    layout = Layout((Pool(Instance("prefill"), 5), Pool(Instance("decode"), 3)), servers=4)
    assert affordable_sizes(given, layout, 300, math.inf) == (5, 3)
    assert affordable_sizes(given, layout, 300, 1) == (2, 1)
    part = run_trial(given, Trial(layout, 300, (2, 1), 1))
    assert part.requests == pytest.approx(300 / 4 / 3 * part.seconds * 2 / 3, rel=0.2)


def test_few_prefill_nodes_cannot_send_more_than_their_links_carry():
    given, decode = scenario(gpus=32, network_bandwidth=10), Pool(Instance("decode", remote=True), 20)
    limits = [sending_limit(given, Layout((Pool(Instance("prefill"), size), decode))) for size in (8, 12)]
    assert limits == pytest.approx([10e9 / (1000 * 2**17), 20e9 / (1000 * 2**17)])


def test_layouts_fit_the_heads_the_memory_and_the_nodes():
    assert {each.tensor_size for each in instances(scenario(shape="qwen2-7b"))} == {1, 2, 4}  # 28 heads, and 4 for KV
    assert {each.tensor_size for each in instances(scenario(shape="falcon-7b"))} == {1}
    given = scenario(shape="qwen2-72b", gpus=12, nodes=2)
    assert min(each.gpus for each in instances(given)) == 3
    found = layouts(given.options, instances(given))
    assert max(each.gpus for each in found) == 12
    for layout in found:
        assert sum(size * each.pipeline_size for each, size in layout.pools if each.tensor_size == 4) <= 2
        assert layout.pools[-1].instance.remote == (layout.is_split and layout.servers == 1)


def test_every_command_gives_the_real_server_the_layout_that_was_simulated():
    given, parser = scenario(gpus=8, nodes=2, engine={"options": {"dtype": "half", "standby": False}}), build_parser()
    for layout in layouts(given.options, instances(given))[::7]:
        arguments = parser.parse_args(shlex.split(report.command(layout, given, "my models/8b"))[1:])
        options = EngineOptions(arguments.model, **given_engine_options(arguments))
        found = [
            Instance(role, own.tensor_parallel_size, own.pipeline_parallel_size, own.max_num_batched_tokens)
            for role, own in options.replicas
        ]
        assert found == [each._replace(remote=False) for each, size in layout.pools for _ in range(size)]
        assert (options.model, options.dtype, options.standby) == ("my models/8b", "half", False)
        assert options.distributed_executor_backend == ("ray" if layout.servers == 1 else "mp")


@pytest.mark.parametrize(("shape", "count"), [("llama-8b", None), ("qwen3.6-35b-a3b", 0)])
def test_the_command_turns_off_a_head_that_would_draft_by_default(shape, count):
    words = shlex.split(report.command(ONE, scenario(shape=shape), "m"))[1:]
    assert build_parser().parse_args(words).num_speculative_tokens == count


def test_splitting_wins_under_a_tight_tpot_and_loses_over_a_slow_link(search):
    tight = {"lengths": [(1500, 12)], "slowness": 8, "gpus": 2, "nodes": 2, "ttft_ms": 4000, "tpot_ms": 64}
    plan = search(given := scenario(**tight, socket_bandwidth=25))
    assert [each.layout.is_split for each in plan.ranked[:2]] == [True, False]
    assert plan.ranked[0].at_most > 1.2 * plan.ranked[1].at_most
    assert any(note.startswith("* Extrapolated in row 1: the hand-over") for note in caveats(plan, given))
    plan = search(given := scenario(**tight, socket_bandwidth=0.2))
    assert not any(each.layout.is_split for each in plan.ranked)
    assert "No split layout meets the limits." in caveats(plan, given)
    vision = VisionSpec(image_token=0, placeholder=0, max_image_tokens=1, config={}, processor={})
    seeing = dataclasses.replace(given, spec=msgspec.structs.replace(given.spec, vision=vision))
    [added] = set(caveats(plan, seeing)) - set(caveats(plan, given))
    assert added.startswith("Images are not simulated")
    layout = plan.ranked[0].layout
    assert report.command(layout, seeing, "m") == report.command(layout, given, "m") + " --language-model-only"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"ttft_ms": 2}, "for its first token, so raise --ttft-ms"),
        ({"tpot_ms": 0.5}, "for each token, so raise --tpot-ms"),
        ({"shape": "qwen2-72b", "gpus": 2}, "the weights take 135.4 GiB, and a GPU has 65.0 GiB"),
    ],
)
def test_a_plan_without_a_layout_says_why(search, options, reason):
    plan = search(given := scenario(**options))
    assert not plan.ranked
    assert reason in report.why_none(plan, given)
