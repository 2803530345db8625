"""A model drafts with its own MTP head unless its user says otherwise. That never keeps it from starting."""

import dataclasses

from relight.core.errors import StartupError
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.front.checkpoint.mtp import why_no_mtp, with_mtp


def leaves_drafter_open(options: EngineOptions) -> bool:
    return options.speculative_model is None and options.num_speculative_tokens != 0 and not options.drafting_options


def with_default_head(options: EngineOptions, spec: ModelSpec) -> tuple[EngineOptions, ModelSpec, list[str]]:
    """Return the options and the spec with the model's head, if it has one that can draft, and any notice."""
    is_undeclared = options.load_format == "dummy" and not spec.config.get("mtp_num_hidden_layers")
    if not leaves_drafter_open(options) or is_undeclared or why_no_mtp(options, spec):
        return options, spec, []
    try:
        return *with_mtp(options, spec), []
    except StartupError as error:
        return options, spec, [f"nothing is drafted: {error}"]


def without_default_head(options: EngineOptions, error: StartupError) -> tuple[EngineOptions, str]:
    """Return the options for a second start, and a notice, after one with the head failed for want of memory, say."""
    notice = (
        f"nothing is drafted, because the start with the model's MTP head failed: {error}. "
        "--num-speculative-tokens 0 skips that start"
    )
    return dataclasses.replace(options, num_speculative_tokens=0), notice
