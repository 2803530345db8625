"""Scenarios for the planner, on a made-up device whose step times are known exactly."""

import functools
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import msgspec

from relight.bench.profile.file import DIMENSIONS, Engine, Model, Profile, Window
from relight.bench.profile.grid import probes
from relight.bench.workloads import SHAPES
from relight.core.shard import Shard
from relight.front.checkpoint.config import describe_model
from relight.planner.options import PlanOptions
from relight.planner.scenario import Scenario
from relight.planner.timing.fit import fit_profile
from relight.planner.timing.work import Work, decode_work, probe_work
from relight.planner.workload import Workload

PARAMETERS, ROUND_TRIP, LAUNCH = 8_030_261_248, 0.001, 0.024
SIZES = {"cache_tokens": 409_600, "block_size": 64, "max_num_seqs": 512, "max_num_batched_tokens": 8192}


def true_seconds(work):
    return max(0.005, work.tokens * 25e-6) + work.keys * 45e-9 + work.shared * 2e-9 + work.pairs * 1e-9


@functools.cache
def spec_of(shape):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[shape]))
        return describe_model(Path(folder))


@functools.cache
def made_up_profile(slowness=1):
    return profile_of(spec_of("llama-8b"), PARAMETERS, true_seconds, slowness)


def profile_of(spec, parameters, true_seconds, slowness=1):
    def measured(context, probe):
        plain, work = true_seconds(decode_work(probe.decodes, context, probe.shared_len)), probe_work(probe, context)
        launch = 0 if work.tokens <= 512 else LAUNCH * (1.25 if probe.shared_len else 1)
        window = Window(1, context, slowness * true_seconds(work))
        if probe.decodes:
            seconds = plain + max(plain + true_seconds(work), launch)
            window = Window(3, context, slowness * seconds, slowness * max(plain, launch))
        return msgspec.structs.replace(probe, windows=[window] * 3)

    dimensions = {name: getattr(spec, name) for name in DIMENSIONS}
    dimensions["num_recurrent_layers"] = spec.num_layers - len(spec.paged_layers)
    dimensions["state_bytes"] = Shard(spec).state_bytes(2)
    kinds = {"device": "cuda", "device_name": "Made Up", "types": "bfloat16", "options": {}, "cache_itemsize": 2}
    return Profile(
        relight="0",
        date="2000-01-01",
        model=Model(name="llama-8b", num_parameters=parameters, num_active_parameters=parameters, **dimensions),
        engine=Engine(weight_bytes=2 * parameters, **kinds, **SIZES),
        round_trips=[slowness * true_seconds(Work(1, 1, 1)) + ROUND_TRIP],
        probes=[measured(*each) for each in probes(SimpleNamespace(max_model_len=131072, **SIZES))],
    )


@functools.cache
def _fit(slowness):
    return fit_profile(made_up_profile(slowness))


def scenario(lengths=((1000, 20),), *, shape="llama-8b", prefix_len=0, chat=(), slowness=1, engine=None, **options):
    """A slow device serves few requests in a trace, which makes a search quick. `chat` is turns and think time."""
    profile = made_up_profile(slowness)
    profile = msgspec.structs.replace(profile, engine=msgspec.structs.replace(profile.engine, **engine or {}))
    chosen = PlanOptions(**{"gpus": 8, "ttft_ms": 250 * slowness, "tpot_ms": 20 * slowness} | options)
    return Scenario(spec_of(shape), profile, _fit(slowness), Workload(list(lengths), prefix_len, *chat), chosen)
