"""Relight: an LLM inference and serving engine.

Names are imported on first use, so that `import relight` stays cheap for the command line and the engine process.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from relight.core.version import VERSION as __version__  # noqa: F401
from relight.dropin import modules as _vllm_modules
from relight.dropin import names as _vllm_names

if TYPE_CHECKING:
    from relight.core.errors import EngineError, InvalidRequestError, JournalError, RelightError, StartupError
    from relight.core.lora import LoRARequest
    from relight.core.outputs import CompletionOutput, Logprob, RequestOutput
    from relight.core.params import RequestOutputKind, SamplingParams
    from relight.core.pooling import (
        ClassificationOutput,
        ClassificationRequestOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingOutput,
        PoolingParams,
        PoolingRequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from relight.core.structured import StructuredOutputsParams
    from relight.dropin.argument_parser import FlexibleArgumentParser
    from relight.dropin.async_llm import AsyncLLM, random_uuid
    from relight.dropin.beam_search import BeamSearchParams
    from relight.dropin.engine_args import EngineArgs
    from relight.dropin.llm import LLM
    from relight.dropin.llm_engine import LLMEngine
    from relight.front.inputs.prompts import TextPrompt, TokensPrompt

    AsyncEngineArgs, AsyncLLMEngine, GuidedDecodingParams = EngineArgs, AsyncLLM, StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BeamSearchParams",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineError",
    "FlexibleArgumentParser",
    "GuidedDecodingParams",
    "InvalidRequestError",
    "JournalError",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RelightError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StartupError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "random_uuid",
]

_HOMES = {
    "core.errors": ("EngineError", "InvalidRequestError", "JournalError", "RelightError", "StartupError"),
    "core.lora": ("LoRARequest",),
    "core.outputs": ("CompletionOutput", "Logprob", "RequestOutput"),
    "core.params": ("RequestOutputKind", "SamplingParams"),
    "core.pooling": (
        "ClassificationOutput",
        "ClassificationRequestOutput",
        "EmbeddingOutput",
        "EmbeddingRequestOutput",
        "PoolingOutput",
        "PoolingParams",
        "PoolingRequestOutput",
        "ScoringOutput",
        "ScoringRequestOutput",
    ),
    "core.structured": ("StructuredOutputsParams",),
    "dropin.argument_parser": ("FlexibleArgumentParser",),
    "dropin.async_llm": ("AsyncLLM", "random_uuid"),
    "dropin.beam_search": ("BeamSearchParams",),
    "dropin.engine_args": ("EngineArgs",),
    "dropin.llm": ("LLM",),
    "dropin.llm_engine": ("LLMEngine",),
    "front.inputs.prompts": ("TextPrompt", "TokensPrompt"),
}

_vllm_modules.install_aliases(sys.modules[__name__])


def __getattr__(name: str) -> Any:
    if name in _vllm_names.MODULE_ALIASES:
        return import_module(f"{__name__}.{name}")
    own_name = _vllm_names.CLASS_ALIASES.get(name, name)
    for module, names in _HOMES.items():
        if own_name in names:
            return getattr(import_module(f"relight.{module}"), own_name)
    raise AttributeError(f"module 'relight' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
