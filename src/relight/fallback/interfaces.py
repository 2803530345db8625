"""The places where transformers' model calls out: for attention, its mask, RoPE and experts.

The functions registered with transformers pass each call on to the `Handler` of the forward pass that is under way.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

IMPLEMENTATION = "relight"
ROPE_FUNCTION = "apply_rotary_pos_emb"  # it has no registry, and is a global of each model's file


class Handler(Protocol):
    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, settings: dict[str, Any]) -> Tensor:
        """Take [1, heads, tokens, head size] three times, and return [1, tokens, heads, the values' head size]."""

    def make_mask(self, settings: dict[str, Any]) -> Tensor | None: ...

    def rotate(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def run_experts(self, module: nn.Module, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor: ...


_handler: ContextVar[Handler] = ContextVar("handler")


def source_files(modules: Iterable[nn.Module]) -> list[ModuleType]:
    """List the Python modules that define the classes of `modules` and have a RoPE function."""
    files = dict.fromkeys(sys.modules[type(module).__module__] for module in modules)
    return [file for file in files if hasattr(file, ROPE_FUNCTION)]


@contextlib.contextmanager
def handled_by(handler: Handler, files: list[ModuleType]) -> Iterator[None]:
    """Send this thread's calls to `handler`, those of the RoPE functions in `files` included."""
    with contextlib.ExitStack() as undo:
        undo.callback(_handler.reset, _handler.set(handler))
        for file in files:
            function = getattr(file, ROPE_FUNCTION)
            undo.callback(setattr, file, ROPE_FUNCTION, function)
            setattr(file, ROPE_FUNCTION, functools.partial(_rotate, function))
        yield


def _rotate(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    handler = _handler.get(None)  # another thread may be running a model of the same file by itself
    return handler.rotate(function, args, kwargs) if handler else function(*args, **kwargs)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **settings: Any
) -> tuple[Tensor, None]:
    return _handler.get().attend(module, query, key, value, attention_mask, settings), None


def _make_mask(**settings: Any) -> Tensor | None:
    return _handler.get().make_mask(settings)


def _run_experts(module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return _handler.get().run_experts(module, hidden_states, top_k_index, top_k_weights)


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _make_mask)
ExpertsInterface.register(IMPLEMENTATION, _run_experts)


def call_model(model: nn.Module, tokens: Tensor, positions: Tensor | None) -> Any:
    """Run the model on `tokens`, [1, tokens], without a cache of its own.

    The mask of ones keeps transformers from reading the positions on the host, to look for packed sequences.
    """
    placed = {} if positions is None else {"position_ids": positions}
    return model(
        input_ids=tokens, attention_mask=tokens.new_ones(tokens.shape), use_cache=False, return_dict=True, **placed
    )
