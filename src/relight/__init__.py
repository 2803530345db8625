"""Relight: an LLM inference and serving engine.

Names are imported on first use, so that `import relight` stays cheap for the command line and the engine process.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relight.core.errors import EngineError, InvalidRequestError, RelightError, StartupError
    from relight.core.outputs import CompletionOutput, Logprob, RequestOutput
    from relight.core.params import RequestOutputKind, SamplingParams
    from relight.front.async_llm import AsyncLLM
    from relight.front.llm import LLM
    from relight.front.prompts import TextPrompt, TokensPrompt

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "EngineError",
    "InvalidRequestError",
    "Logprob",
    "RelightError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StartupError",
    "TextPrompt",
    "TokensPrompt",
]

_HOMES = {
    "core.errors": ("EngineError", "InvalidRequestError", "RelightError", "StartupError"),
    "core.outputs": ("CompletionOutput", "Logprob", "RequestOutput"),
    "core.params": ("RequestOutputKind", "SamplingParams"),
    "front.async_llm": ("AsyncLLM",),
    "front.llm": ("LLM",),
    "front.prompts": ("TextPrompt", "TokensPrompt"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"relight.{module}"), name)
    raise AttributeError(f"module 'relight' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
