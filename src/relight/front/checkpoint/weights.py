"""Settles which weights are served, once for all the engines that a front will ever start."""

import contextlib
from pathlib import Path

from msgspec.structs import replace

from relight.core.checkpoint import model_files
from relight.core.errors import concerning_the_draft
from relight.core.model import ModelSpec
from relight.core.options import MTP, EngineOptions
from relight.core.pinned import pin
from relight.front.checkpoint.mtp import holds_mtp
from relight.front.checkpoint.vision import check_tower_weights


def pin_weights(spec: ModelSpec, options: EngineOptions, open_files: contextlib.ExitStack) -> ModelSpec:
    """Return `spec` with the model's and its drafter's weight files, which stay open until `open_files` closes."""
    files = [pin(file, open_files) for file in model_files(spec, options.load_format)]
    draft = spec.draft
    if draft and options.speculative_model == MTP:
        draft = replace(draft, weight_files=[file for file in files if holds_mtp(Path(file.path))])
    elif draft:
        with concerning_the_draft(options.speculative_model):
            draft = pin_weights(draft, options, open_files)
    return replace(check_tower_weights(spec, [Path(file.path) for file in files]), weight_files=files, draft=draft)
