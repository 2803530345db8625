"""One pass of transformers' model on the meta device, with its modules' calls and its calls out."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from relight.core.errors import brief
from relight.fallback.interfaces import call_model, handled_by, source_files
from relight.fallback.judge import mixing
from relight.fallback.judge.dataflow import Dataflow, HostReadError, LiteralsOnCPU, Value
from relight.fallback.layers import linear_shape
from relight.fallback.skeleton import UnfitError, is_unset


class ModuleCall(NamedTuple):
    arguments: list[Value | None]  # None for anything but a tensor
    result: Value | None
    values: list[Value]  # those computed inside, without parameters and constants


class Rotation(NamedTuple):
    """A call of the model's RoPE function."""

    function: Callable[..., Any]
    args: tuple[Any, ...]  # with a `Value` for each tensor
    kwargs: dict[str, Any]
    results: list[Value]
    end: int  # how many values there were when it returned


class Attention(NamedTuple):
    """A call of the attention interface."""

    module: nn.Module
    value: Value  # its arguments are q, k and v, and the other settings
    settings: dict[str, Any]
    mask: dict[str, Any] | None  # what transformers made the mask from; None if the call has no mask or another one
    rotations: list[Rotation]  # since the call before
    start: int  # how many values there were when it was called


class Trace:
    """Runs the model on `num_tokens` tokens, or raises an `UnfitError`.

    If `judged`, a value with a fault must not reach a layer or the logits. If `placed`, the model is told each token's
    position. `computes` is the `Dataflow`'s.
    """

    def __init__(
        self, model: PreTrainedModel, num_tokens: int, *, judged: bool, computes: bool, placed: bool = True
    ) -> None:
        self.model, self.num_tokens, self._judged = model, num_tokens, judged
        self.flow = Dataflow(self._inspect, computes=computes)
        self.calls: dict[str, list[ModuleCall]] = defaultdict(list)
        self.attention: list[Attention] = []
        self._masks: dict[Value, dict[str, Any]] = {}
        self._rotations: list[Rotation] = []
        self._stack: list[tuple[str, int]] = []  # for each running module, its caller's path and its first value
        self.logits = self._run(computes, placed)
        self._require_sound(self.logits)
        if self.flow.host_reads:  # The pass went on after them, since a fault further on says more.
            raise UnfitError(self._host_read(self.flow.host_reads[0]))

    def place(self, path: str) -> str:
        """Name a module for the user."""
        return f"{path} ({type(self.model.get_submodule(path)).__name__})" if path else type(self.model).__name__

    def _run(self, computes: bool, placed: bool) -> Value:
        # The tokens descend, so that positions which follow from special tokens cannot come out right by chance.
        positions = self._input("positions", torch.arange(self.num_tokens)[None] if computes else None)
        tokens = self._input("tokens", torch.arange(self.num_tokens).flip(0)[None] if computes else None)
        with contextlib.ExitStack() as undo:
            for path, module in self.model.named_modules():
                if shape := linear_shape(module):
                    vars(module)["forward"] = functools.partial(self._linear, shape[0])
                    undo.callback(vars(module).pop, "forward")
                undo.enter_context(module.register_forward_pre_hook(functools.partial(self._enter, path)))
                undo.enter_context(module.register_forward_hook(self._leave, with_kwargs=True))
            try:
                with handled_by(self, source_files(self.model.modules())), LiteralsOnCPU(), self.flow:
                    logits = call_model(self.model, tokens, positions if placed else None).logits
                    return self.flow.value_of(logits.clone())  # which has what was written to them through a view
            except UnfitError:
                raise
            except HostReadError as error:
                raise UnfitError(error.value.fault or self._host_read(self.flow.module)) from None
            except Exception as error:  # it is the model's own code
                cause = f"{type(error).__name__}: {brief(error)}"
                raise UnfitError(
                    f"a pass over text without weights fails in {self.place(self.flow.module)} ({cause})"
                ) from error

    def _host_read(self, path: str) -> str:
        return f"it reads a step's numbers on the host to choose what to run, in {self.place(path)}"

    def _input(self, name: str, content: Tensor | None) -> Tensor:
        tensor = torch.empty(1, self.num_tokens, dtype=torch.int64, device="meta")
        self.flow.record("input", {"name": name}, tensor, content)
        return tensor

    def _inspect(self, value: Value) -> None:
        if not self._judged:
            return
        mixing.mark(value, self.num_tokens, self.place)
        if value.op == "constant" and value.content is not None:
            with torch._C._DisableTorchDispatch():
                if is_unset(value.content):
                    value.fault = f"it leaves a buffer of {self.place(value.module)} uninitialized"
        elif value.op == "parameter" and not isinstance(value.tensor, nn.Parameter):
            value.fault = f"it holds a tensor that is neither a parameter nor a buffer, in {self.place(value.module)}"
        elif value.op in ("linear", "attention", "experts"):
            self._require_sound(value)

    @staticmethod
    def _require_sound(value: Value) -> None:
        if value.fault:
            raise UnfitError(value.fault)

    def _enter(self, path: str, *_: object) -> None:
        self._stack.append((self.flow.module, len(self.flow.values)))
        self.flow.module = path

    def _leave(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        caller, start = self._stack.pop()
        values = [each for each in self.flow.values[start:] if each.op not in ("parameter", "constant")]
        *arguments, output = (
            self.flow.value_of(each) if isinstance(each, Tensor) else None for each in (*args, *kwargs.values(), result)
        )
        self.calls[self.flow.module].append(ModuleCall(arguments, output, values))
        self.flow.module = caller

    def _opaque(self, op: str, arguments: dict[str, Any], shape: tuple[int, ...], dtype: torch.dtype) -> Value:
        with torch._C._DisableTorchDispatch():
            result = torch.empty(shape, dtype=dtype, device="meta")
        return self.flow.record(op, arguments, result)

    def _linear(self, out_features: int, x: Tensor) -> Tensor:
        arguments = {"input": x, "path": self.flow.module}
        return self._opaque("linear", arguments, (*x.shape[:-1], out_features), x.dtype).tensor

    def make_mask(self, settings: dict[str, Any]) -> Tensor:
        shape = 1, 1, self.num_tokens, self.num_tokens
        mask = self._opaque("mask", {}, shape, settings.get("dtype", torch.bool))
        if self._judged:
            mask.fault = "it does not leave the attention mask to the attention interface"
        padding = settings.get("attention_mask")
        if padding is None or _is_all_ones(self.flow.value_of(padding)):
            self._masks[mask] = settings
        return mask.tensor

    def rotate(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        values = tuple(self.flow.value_of(each) if isinstance(each, Tensor) else each for each in args)
        results = [self.flow.value_of(each) for each in result] if isinstance(result, tuple) else []
        self._rotations.append(Rotation(function, values, kwargs, results, len(self.flow.values)))
        return result

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, settings: dict[str, Any]) -> Tensor:
        start = len(self.flow.values)
        numbers = {name: each for name, each in settings.items() if isinstance(each, int | float)}
        shape = q.shape[0], q.shape[2], q.shape[1], v.shape[3]
        is_untouched = isinstance(mask, Tensor) and not self.flow.value_of(mask).readers
        made_from = self._masks.get(self.flow.value_of(mask)) if is_untouched else None
        numbers["window"] = (made_from or {}).get("local_size") or 0
        value = self._opaque("attention", {"q": q, "k": k, "v": v, "numbers": numbers}, shape, q.dtype)
        self.attention.append(Attention(module, value, settings, made_from, self._rotations, start))
        self._rotations = []
        return value.tensor

    def run_experts(self, module: nn.Module, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        arguments = {"input": x, "expert_ids": expert_ids, "weights": weights, "path": self.flow.module}
        return self._opaque("experts", arguments, x.shape, x.dtype).tensor


def _is_all_ones(value: Value) -> bool:
    """Say whether a mask of padding hides no token, whatever the tokens are."""
    while value.op in {*mixing.LAYOUTS, "_to_copy"} and len(value.inputs) == 1:
        value = value.inputs[0]
    return value.op in ("ones", "new_ones", "ones_like")
