"""Recognizes draft heads, and checks that they suit their target. It reads configs, and no weights."""

import dataclasses
from pathlib import Path

from msgspec.structs import replace

from relight.core.errors import StartupError
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.core.shard import check_split
from relight.front.checkpoint.config import describe_with, head_architecture
from relight.front.checkpoint.hub import CONFIG_FILE, read_optional_json
from relight.models import HEADS


def read_head(folder: Path, target: ModelSpec, options: EngineOptions) -> ModelSpec | None:
    """Describe the checkpoint in `folder` as a head of `target`, or return None if it is no head that Relight runs."""
    config = read_optional_json(folder / CONFIG_FILE)
    architecture = head_architecture(config)
    if architecture is None:
        return None
    if "speculators_config" in config or "speculators_model_type" in config:
        raise StartupError(
            "it is in the layout of the speculators library, which is not supported; "
            "use a DFlash head whose config.json has a dflash_config, as z-lab's do"
        )
    spec = describe_with(HEADS[architecture], folder, architecture, config, {})
    return describe_head(architecture, spec, target, options)


def describe_head(architecture: str, spec: ModelSpec, target: ModelSpec, options: EngineOptions) -> ModelSpec:
    """Make the `spec` that a head's config gives into a head of `target`, which is served with `options`."""
    from relight.models.heads.base import DraftHead  # it imports torch, which a command's help does without

    if target.fallback:
        raise StartupError(f"a head cannot draft for {target.architecture}, which runs through transformers")
    kind = HEADS[architecture].load()
    assert issubclass(kind, DraftHead)
    try:
        head = kind.fit(spec, target, options.num_speculative_tokens)
        kind.require_equal("vocab_size", head.vocab_size, target.vocab_size)
    except ValueError as error:
        raise StartupError(str(error)) from None
    for role, own in options.replicas:
        prefix = f"{role}_" if options.is_split else ""
        if own.pipeline_parallel_size > 1:
            raise StartupError(
                f"a head does not work with {prefix}pipeline_parallel_size {own.pipeline_parallel_size}; "
                f"use {prefix}tensor_parallel_size instead"
            )
        check_split(head, own.tensor_parallel_size, 1, prefix)
    return replace(head, max_positions=target.max_positions)  # it keeps up with its target, and has no table to overrun


def with_draft(options: EngineOptions, target: ModelSpec, draft: ModelSpec) -> tuple[EngineOptions, ModelSpec]:
    """Return the options and the spec with which `draft` drafts for `target`. DFlash has a length of its own."""
    if draft.as_head and draft.as_head.block_size:
        options = dataclasses.replace(options, num_speculative_tokens=draft.as_head.block_size - 1)
    return options, replace(target, draft=draft)
