"""An engine of a named shape with random weights, inside the benchmark's own process."""

import json
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from relight.bench.workloads import SHAPES
from relight.core.model import ModelSpec
from relight.core.options import MTP, EngineOptions
from relight.engine.loop import Engine
from relight.engine.startup.device import choose_platform
from relight.engine.startup.startup import start_engine
from relight.front.checkpoint.config import describe_model
from relight.front.checkpoint.mtp import with_mtp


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
