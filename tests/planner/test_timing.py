import copy
import dataclasses
import re

import msgspec
import pytest
from transformers import AutoConfig

from relight.bench.profile.file import Window
from relight.core.errors import RelightError
from relight.core.model import MLPSpec, Paged
from relight.core.record import Record, Sampling
from relight.core.shard import Shard
from relight.engine.step import Result
from relight.front.checkpoint.config import describe_model
from relight.models import weights
from relight.ops import reference
from relight.planner.layout import Instance
from relight.planner.timing.costs import Costs
from relight.planner.timing.fit import fit_profile
from relight.planner.timing.memory import cache_size, handed_over_bytes, room
from relight.planner.timing.shape import Shape, is_profiled
from relight.planner.timing.work import Work, decode_work, step_work
from tests.support.families import VARIANTS
from tests.support.planning import LAUNCH, ROUND_TRIP, made_up_profile, profile_of, scenario, spec_of, true_seconds
from tests.support.simulation import plain_scheduler

ONE = Instance("engine", budget=8192)
UNSEEN = [decode_work(77, 700), decode_work(300, 1200), Work(900, 51, 60_000, 2e6, 2000), Work(6000, 3, 0, 6e6)]
UNSEEN += [decode_work(77, 9000, prefix_len=8192)]


@pytest.mark.parametrize("work", UNSEEN)
def test_the_fit_predicts_steps_that_were_not_measured(work):
    assert Costs(scenario(), ONE).step(work) == [pytest.approx(true_seconds(work), rel=0.02)]
    assert scenario().fit.round_trip == pytest.approx(ROUND_TRIP, rel=0.05)


@pytest.mark.parametrize("recorded", [True, False])
def test_the_hosts_time_for_a_step_without_a_graph_is_not_taken_for_the_devices(recorded):
    profile = copy.deepcopy(made_up_profile())
    for probe in () if recorded else profile.probes:
        probe.windows[:] = [msgspec.structs.replace(window, before_last=0) for window in probe.windows]
    given, largest = dataclasses.replace(scenario(), fit=fit_profile(profile)), profile.engine.graph_tokens
    launches = [Costs(given, Instance("engine", 4)).launch(Work(largest + more, 1, 0, 1)) for more in (0, 1)]
    assert launches == [0, pytest.approx(LAUNCH, rel=0.01)]
    assert Costs(given, ONE).step(Work(640, 1, 0, 1)) == [pytest.approx(640 * 25e-6, rel=0.03)]


def test_the_host_takes_its_own_time_behind_a_shared_prefix():
    assert Costs(scenario(), ONE).launch(Work(600, 9, 9000, 1, shared=8000)) == pytest.approx(1.25 * LAUNCH, rel=0.01)


def test_a_profile_without_a_shared_prefix_charges_each_decode_for_it():
    profile = made_up_profile()
    profile = msgspec.structs.replace(profile, probes=[probe for probe in profile.probes if not probe.shared_len])
    costs = Costs(dataclasses.replace(scenario(), fit=fit_profile(profile)), ONE)
    assert costs.step(decode_work(16, 9000, 8192)) == pytest.approx(costs.step(decode_work(16, 9000)))


def test_the_head_of_a_model_with_experts_does_not_slow_down_as_more_of_them_are_used():
    def seconds(work):
        return 0.003 + 0.011 * (1 - (31 / 32) ** work.tokens) + 1e-5 * work.tokens + 8e-5 * work.sequences

    spec = spec_of("qwen3.6-35b-a3b")
    profile = profile_of(spec, 34_660_000_000, seconds)
    model = msgspec.structs.replace(profile.model, num_active_parameters=3_450_000_000)
    profile = msgspec.structs.replace(profile, model=model)
    costs = Costs(dataclasses.replace(scenario(), spec=spec, profile=profile, fit=fit_profile(profile)), ONE)
    for work in decode_work(56, 300), Work(300, 2, 300, 45_000), Work(300, 81, 24_000, 24_000):
        assert costs.step(work) == [pytest.approx(seconds(work), rel=0.02)]


def test_a_stall_in_some_windows_does_not_move_the_fit():
    profile = copy.deepcopy(made_up_profile())
    for probe in profile.probes[::3]:
        probe.windows[0] = Window(probe.windows[0].steps, probe.windows[0].context, 3 * probe.windows[0].seconds)
    costs = Costs(dataclasses.replace(scenario(), fit=fit_profile(profile)), ONE)
    assert [costs.step(work)[0] for work in UNSEEN] == pytest.approx(list(map(true_seconds, UNSEEN)), rel=0.02)


def test_a_profile_without_prompts_cannot_be_fitted():
    decodes = [probe for probe in made_up_profile().probes if not probe.prompts]
    with pytest.raises(RelightError, match="too few measurements"):
        fit_profile(msgspec.structs.replace(made_up_profile(), probes=decodes))


def test_a_real_steps_work_is_counted():
    scheduler = plain_scheduler(num_blocks=64, block_size=16, max_num_seqs=4, budget=100)
    for number, length in enumerate([30, 200]):
        scheduler.submit(Record(id=number, prompt=[number] * length, sampling=Sampling(max_tokens=9)))
    scheduler.commit(scheduler.schedule(), [Result(token=0), Result()])
    assert step_work(scheduler.schedule()) == Work(100, 2, 31, 99 * (70 + 169) // 2, 70, 169)


BESIDE_LAYERS = re.compile(r"model\.(embed_tokens_per_layer|per_layer_model_projection)\.")


@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        "mixtral",
        "qwen3-moe-mixed",
        "gemma3",
        "falcon-40b",
        "opt",
        "starcoder",
        "qwen3.5-uneven",
        "qwen3-next",
        "gemma4-26b-a4b",
        "gemma4-e2b",
    ],
)
def test_the_count_of_a_layers_parameters_is_the_real_models(name, tmp_path):
    model_type, settings = VARIANTS[name]
    AutoConfig.for_model(model_type, **copy.deepcopy(settings)).save_pretrained(tmp_path)
    model = weights.build(spec := describe_model(tmp_path), reference)
    matrices = sum(each.numel() for each in model.layers.parameters() if each.dim() > 1)
    matrices += sum(each.numel() for path, each in model.named_parameters() if BESIDE_LAYERS.match(path))
    assert Shape.of(spec).total * spec.num_layers == pytest.approx(matrices)
    unused = weights.count(model) - weights.count_active(model, lambda parameter: parameter.numel())
    shape = Shape.of(spec)
    active = shape.common + shape.expert * shape.experts_per_token
    assert (shape.total - active) * spec.num_layers == pytest.approx(unused)


def test_a_model_with_another_mlp_is_not_the_profiled_one():
    spec = spec_of("llama-8b")
    assert is_profiled(spec, made_up_profile().model)
    narrow = msgspec.structs.replace(spec, mlps=(MLPSpec(activation="silu", intermediate_size=11008),) * 32)
    assert not is_profiled(narrow, made_up_profile().model)


def test_experts_cost_what_a_token_uses_and_what_a_batch_reads():
    spec, dense = spec_of("llama-8b"), Costs(scenario(), ONE)
    mlps = (MLPSpec(activation="silu", num_experts=8, experts_per_token=2, expert_size=14336),) * 32
    mixtral = Costs(dataclasses.replace(scenario(), spec=msgspec.structs.replace(spec, mlps=mlps)), ONE)
    lone, batch = (mixtral.step(Work(size, size))[0] / dense.step(Work(size, size))[0] for size in (1, 64))
    assert (lone, batch) == pytest.approx((12.7 / 7.5, 46.6 / 7.5), rel=0.05)  # billions of parameters


def test_a_hybrid_model_reads_keys_in_its_layers_with_attention_and_one_state_for_each_sequence():
    costs, seconds_per_byte = Costs(scenario(shape="qwen3.8-27b"), ONE), 45e-9 / (32 * 4096)
    base = costs.step(Work(64, 32, 1000))[0]
    assert costs.step(Work(64, 32, 101_000))[0] - base == pytest.approx(1e5 * 16 * 4096 * seconds_per_byte, rel=0.02)
    assert costs.step(Work(64, 64, 1000))[0] - base == pytest.approx(32 * 147 * 2**20 * seconds_per_byte, rel=0.05)


def test_a_hybrid_models_own_profile_gives_its_steps_and_its_cache():
    spec = spec_of("qwen3.8-27b")
    profile = profile_of(spec, 26_896_000_000, lambda work: true_seconds(work) + 106e-6 * work.sequences)
    given = dataclasses.replace(scenario(), spec=spec, profile=profile, fit=fit_profile(profile))
    for work in UNSEEN[:2]:
        assert Costs(given, ONE).step(work) == [pytest.approx(true_seconds(work) + 106e-6 * work.sequences, rel=0.03)]
    assert given.fit.attention.key == pytest.approx(45e-9 / (16 * 1024), rel=0.02)
    size = cache_size(given, ONE)
    assert size.config.as_tokens(size.num_pages) == pytest.approx(profile.engine.cache_tokens, rel=0.001)


def test_tensor_ranks_divide_a_step_and_pay_for_two_sums_in_each_layer():
    def seconds(ranks, **links):
        return Costs(scenario(**links), Instance("engine", ranks)).step(Work(2048, 1))[0]

    free = seconds(4, gpu_bandwidth=1e9, link_latency=0)
    assert free == pytest.approx(seconds(1) / 4, rel=0.01)
    ring = 2 * 3 / 4 * 2048 * 4096 * 2 / 50e9
    assert seconds(4, gpu_bandwidth=50, link_latency=20) - free == pytest.approx(64 * (ring + 20e-6), rel=0.01)


def test_stages_on_different_nodes_pass_their_results_over_the_network():
    near, far = (
        Costs(scenario(gpus=2, nodes=nodes, gpu_bandwidth=1e9, network_bandwidth=2), Instance("engine", 1, 2))
        for nodes in (1, 2)
    )
    assert far.step(Work(2048, 1))[0] - near.step(Work(2048, 1))[0] == pytest.approx(2048 * 4096 * 2 / 2e9, rel=0.01)


def test_the_cache_is_what_the_weights_leave():
    assert 64 * cache_size(scenario(), ONE).num_pages == made_up_profile().engine.cache_tokens
    room = 16.06e9 + 409_600 * 2**17
    assert 64 * cache_size(scenario(shape="llama-13b"), ONE).num_pages == pytest.approx(
        (room - 26.03e9) / 819_200, rel=0.01
    )
    large = scenario(shape="qwen2-72b")
    assert [cache_size(large, Instance("engine", ranks)).num_pages > 0 for ranks in (1, 2, 4)] == [False, False, True]


def test_layers_with_a_window_need_little_of_the_cache_and_of_a_hand_over():
    whole = scenario(engine={"cache_tokens": 32_000})
    layers = [msgspec.structs.replace(layer, cache=Paged(8, 128, window=1024)) for layer in whole.spec.layers[:24]]
    spec = msgspec.structs.replace(whole.spec, layers=(*layers, *whole.spec.layers[24:]))
    mixed = dataclasses.replace(whole, spec=spec)
    assert [cache_size(whole, ONE).holds(length) for length in (32_000, 32_001)] == [True, False]
    longest = 4 * 32_000 - 3 * (2 * 1024 + 64)
    assert [cache_size(mixed, ONE).holds(length) for length in (longest, longest + 1)] == [True, False]
    assert handed_over_bytes(mixed, Shard(spec), 8192) == (8 * 8192 + 24 * 1024) * 2 * 8 * 128 * 2


def test_the_room_of_a_profile_counts_each_layers_own_heads():
    given = scenario(shape="gemma4-31b")
    model = msgspec.structs.replace(given.profile.model, kv_per_token=Shard(given.spec).kv_bytes_per_token(1))
    given = dataclasses.replace(given, profile=msgspec.structs.replace(given.profile, model=model))
    assert room(given) == given.profile.engine.weight_bytes + given.profile.engine.cache_tokens * 880 * 1024
