"""An engine of a named shape with random weights, inside the benchmark's own process."""

import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from relight.bench.workloads import SHAPES, WORKLOADS
from relight.core.model import ModelSpec
from relight.core.options import MTP, EngineOptions
from relight.core.record import Record, Sampling
from relight.engine.loop import Engine
from relight.engine.startup.device import choose_platform
from relight.engine.startup.startup import start_engine
from relight.front.checkpoint.config import describe_model
from relight.front.checkpoint.mtp import with_mtp

record_ids = itertools.count()


def describe(config: dict[str, Any]) -> ModelSpec:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return describe_model(Path(folder))


def start(shape: str, config: dict[str, Any] | None = None, draft: str | None = None, **options: Any) -> Engine:
    """`config` is laid over the shape's, if `shape` names one. `draft` is a shape, `mtp` or `ngram`."""
    spec = describe(SHAPES.get(shape, {}) | (config or {}))
    spec = msgspec.structs.replace(spec, draft=describe(SHAPES[draft]) if draft in SHAPES else None)
    chosen = EngineOptions(shape, load_format="dummy", speculative_model=draft, **{"device": "cuda"} | options)
    if draft == MTP:
        chosen, spec = with_mtp(chosen, spec)
    return start_engine(chosen, spec, choose_platform(chosen, spec, []), [])[0]


def submit_workload(engine: Engine, name: str) -> None:
    """Submit a workload's requests, with prompts that no earlier call has had."""
    workload = WORKLOADS[name]
    prompts = workload.prompts(next(record_ids), engine.runner.model.spec.vocab_size)
    for prompt, (_, output) in zip(prompts, workload.lengths(), strict=True):
        sampling = Sampling(max_tokens=output, temperature=workload.temperature)
        for seed in range(workload.samples):
            engine.scheduler.submit(Record(id=next(record_ids), prompt=prompt, sampling=sampling, seed=seed))
