"""Checks the files of sentence-transformers beside an adapter. All adapters share the served model's pooling."""

import dataclasses
import functools
from pathlib import Path

from relight.core.errors import StartupError
from relight.core.options import EngineOptions
from relight.core.pooler import PoolerSpec
from relight.front.adapters.config import MERGE
from relight.front.checkpoint import hub
from relight.front.checkpoint.sentence_transformers import read_pipeline


def check_pooling(name: str, folder: Path, pooler: PoolerSpec | None, options: EngineOptions) -> None:
    """Refuse an adapter that was trained for other pooling than it would get."""
    fetch = functools.partial(hub.fetch_files, dataclasses.replace(options, model=name), folder)
    if (own := read_pipeline(folder, fetch)) is None:
        return
    if pooler is None:
        raise StartupError("it is made for a pooling model, and this one generates; add --runner pooling")
    if own.layers:
        raise StartupError(f"it has Dense modules of its own, which Relight does not apply to one adapter; {MERGE}")
    if own.modes and (own.modes != pooler.modes or pooler.layers):
        served = " and ".join(pooler.modes) + (" with dense layers" if pooler.layers else "")
        raise StartupError(
            f"it pools by {' and '.join(own.modes)}, and the model is served with {served}; set pooling_type in "
            f"--pooler-config, or {MERGE}"
        )
    if own.text.prompt != pooler.text.prompt:
        raise StartupError(f"its default prompt is {own.text.prompt!r}, and the model's is another; {MERGE}")
