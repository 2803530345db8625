"""Has a model draft with its own MTP head unless its user says otherwise. The head never keeps it from starting."""

import dataclasses

from relight.core.errors import StartupError
from relight.core.messages import Ready
from relight.core.model import ModelSpec, length_limit
from relight.core.options import EngineOptions
from relight.front.checkpoint.mtp import why_no_mtp, with_mtp


def leaves_drafter_open(options: EngineOptions) -> bool:
    return options.speculative_model is None and options.num_speculative_tokens != 0 and not options.drafting_options


def with_default_head(options: EngineOptions, spec: ModelSpec) -> tuple[EngineOptions, ModelSpec, list[str]]:
    """Return the options and the spec with the model's head, if it has one that can draft, and any notice."""
    is_undeclared = options.load_format == "dummy" and not spec.config.get("mtp_num_hidden_layers")
    if spec.pooler or not leaves_drafter_open(options) or is_undeclared or why_no_mtp(options, spec):
        return options, spec, []
    try:
        return *with_mtp(options, spec), []
    except StartupError as error:
        return options, spec, [f"nothing is drafted: {error}"]


def without_default_head(options: EngineOptions, error: StartupError) -> tuple[EngineOptions, str]:
    """Return the options for a second start, and a warning, after one with the head failed for want of memory, say."""
    warning = (
        f"the start with the model's MTP head failed: {error}. Starting again without drafts, in case the head is the "
        "cause; --num-speculative-tokens 0 skips the first start"
    )
    return dataclasses.replace(options, num_speculative_tokens=0), warning


def cost_of_default_head(given: EngineOptions, spec: ModelSpec, ready: Ready) -> list[str]:
    """Return a notice if memory has lowered the length limit, and a head that nobody asked for has some of it."""
    lacks_memory = not given.kv_cache_tokens and ready.max_model_len < length_limit(spec, given.max_model_len)
    if lacks_memory and spec.draft and leaves_drafter_open(given):
        return ["the model's MTP head takes memory too; --num-speculative-tokens 0 leaves that to longer sequences"]
    return []
