"""Finds the MTP head in a model's own checkpoint."""

import dataclasses
from pathlib import Path

from msgspec.structs import replace

from relight.core.checkpoint import MTP_TENSOR, indexed_tensors, weight_files
from relight.core.errors import StartupError, concerning_the_draft
from relight.core.model import ModelSpec
from relight.core.options import MTP, NGRAM, EngineOptions
from relight.front.checkpoint.heads import describe_head
from relight.models import FAMILIES, MTP_HEAD, MTP_TARGETS


def asks_for_mtp(options: EngineOptions) -> bool:
    """Say whether the options name the head, or tune drafting and name no other drafter."""
    if options.speculative_model is None:
        return bool(options.drafting_options)
    return options.speculative_model == MTP and options.max_drafts > 0


def with_mtp(options: EngineOptions, target: ModelSpec) -> tuple[EngineOptions, ModelSpec]:
    """Return the options and the spec with which the model's own head drafts, or refuse that.

    Until the weights are downloaded, only their index can show that they lack the head.
    """
    if absence := why_no_mtp(options, target):
        needs = f"speculative_model is {MTP!r}, but"
        if options.speculative_model is None:
            needs = f"{options.drafting_options[0]} needs a speculative_model, since"
        raise StartupError(f"{needs} {absence}; give another head, a small model or {NGRAM!r} as speculative_model")
    with concerning_the_draft(MTP):
        head = describe_head(MTP_HEAD, target, target, options)
    return dataclasses.replace(options, speculative_model=MTP), replace(target, draft=head)


def why_no_mtp(options: EngineOptions, target: ModelSpec) -> str | None:
    """Say why the model has no MTP head that Relight knows, if it has none."""
    if target.fallback:
        return f"{target.architecture} runs through transformers, which leaves out any MTP head"
    if FAMILIES[target.architecture].model_type not in MTP_TARGETS:
        return f"{target.architecture} has no MTP head, unlike Qwen3-Next and Qwen3.5 to 3.8"
    if options.load_format != "dummy" and _lacks_tensors(Path(target.folder), options.load_format):
        return "the checkpoint has no tensors of an MTP head (mtp.*), which transformers drops when it saves a model"
    return None


def holds_mtp(file: Path) -> bool:
    """Say whether a weight file has any tensor of an MTP head."""
    from relight.models.loading.stored import tensor_names  # it imports torch, which a command's help does without

    return any(map(MTP_TENSOR.match, tensor_names(file)))


def _lacks_tensors(folder: Path, load_format: str) -> bool:
    try:
        files = weight_files(folder, load_format)
    except StartupError:  # they are still to come, or pinning them will say what is wrong
        indexed = indexed_tensors(folder, load_format)
        return bool(indexed) and not any(map(MTP_TENSOR.match, indexed))
    return not any(map(holds_mtp, files))
