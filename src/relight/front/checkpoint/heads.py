"""Recognizes draft heads, and checks that they suit their target. It reads configs, and no weights."""

from relight.core.errors import StartupError
from relight.core.model import ModelSpec
from relight.core.options import NGRAM, EngineOptions
from relight.core.shard import check_split
from relight.models import FAMILIES, HEADS, MTP_HEAD, MTP_TARGETS


def may_have_mtp(spec: ModelSpec) -> bool:
    """Say whether the model is of a family whose checkpoints can hold an MTP head."""
    return not spec.fallback and FAMILIES[spec.architecture].model_type in MTP_TARGETS


def describe_mtp(target: ModelSpec, options: EngineOptions) -> ModelSpec:
    """Describe the MTP head that `target` has if its checkpoint holds the tensors."""
    if not target.fallback and not may_have_mtp(target):
        raise StartupError(
            f"{target.architecture} has none that Relight runs, as Qwen3-Next and Qwen3.5 to 3.8 do; "
            f"give another drafter as the speculative model, such as Gemma 4's assistant or {NGRAM!r}"
        )
    return _fit(MTP_HEAD, target, target, options)


def _fit(architecture: str, spec: ModelSpec, target: ModelSpec, options: EngineOptions) -> ModelSpec:
    from relight.models.heads.base import DraftHead  # it imports torch, which a command's help does without

    if target.fallback:
        raise StartupError(
            f"a head needs Relight's own code for its model, and {target.architecture} runs through transformers"
        )
    kind = HEADS[architecture].load()
    assert issubclass(kind, DraftHead)
    try:
        head = kind.fit(spec, target, options.num_speculative_tokens)
    except ValueError as error:
        raise StartupError(str(error)) from None
    for role, own in options.replicas:
        prefix = f"{role}_" if options.is_split else ""
        if own.pipeline_parallel_size > 1:
            raise StartupError(
                f"a head cannot be used with {prefix}pipeline_parallel_size {own.pipeline_parallel_size}; "
                f"use {prefix}tensor_parallel_size instead"
            )
        check_split(head, own.tensor_parallel_size, 1, prefix)
    return head
