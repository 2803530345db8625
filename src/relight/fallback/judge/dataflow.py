"""Records what each tensor of a pass on the meta device is computed from."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

META, CPU = torch.device("meta"), torch.device("cpu")
HOST_READS = {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2", "unique_dim"}


@dataclass(eq=False, repr=False)
class Value:
    """One result of one operation, or a tensor that no operation made."""

    op: str  # ATen's name without its overload, or a name of ours
    arguments: dict[str, Any]  # by the names of the operation's schema, with a `Value` for each tensor
    tensor: Tensor  # on the meta device
    module: str  # the path of the innermost module that was running
    inputs: list["Value"] = field(default_factory=list)  # the arguments, and the last writes to their memory
    is_pointwise: bool = False
    writes_to_model: bool = False  # whether it overwrites a parameter or a buffer
    content: Tensor | None = None  # on the CPU, if it follows from no weight
    readers: list["Value"] = field(default_factory=list)
    per_token: bool = False  # whether it has a row for each token, which no other token has entered
    fault: str | None = None  # why it would be wrong in a step, as a clause


class HostReadError(Exception):
    """The model asked for the numbers in a tensor, and they are not known."""

    def __init__(self, value: Value) -> None:
        self.value = value


class Dataflow(TorchDispatchMode):
    """Runs every operation on the meta device, and shows each new `Value` to `inspect`.

    With `computes`, whatever follows from inputs and constants alone is also computed on the CPU.
    """

    def __init__(self, inspect: Callable[[Value], None], *, computes: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.values: list[Value] = []
        self.module = ""
        self.host_reads: list[str] = []  # the modules that were told numbers which differ from step to step
        self._inspect, self._computes = inspect, computes
        self._by_tensor: dict[int, Value] = {}
        self._alive: list[Tensor] = []  # so that no id is used twice
        self._last_writes: dict[int, Value] = {}  # by storage
        self._models_storage: set[int] = set()
        self._unknown_storage: set[int] = set()  # overwritten with something that follows from weights

    def value_of(self, tensor: Tensor) -> Value:
        """Return a tensor's value. One that was there before the pass is a parameter or a constant."""
        if id(tensor) not in self._by_tensor:
            value = Value("parameter", {}, tensor, self.module)
            if not tensor.is_meta:
                with torch._C._DisableTorchDispatch():
                    value = Value("constant", {}, tensor.to(META), self.module, content=tensor.clone())
            self._models_storage.add(_storage(value.tensor))
            self._add(value, tensor)
        return self._by_tensor[id(tensor)]

    def record(self, op: str, arguments: dict[str, Any], result: Tensor, content: Tensor | None = None) -> Value:
        """Record an operation whose inside is not traced. `result` is a new tensor with the shape of its output."""
        arguments = tree_map(self._as_value, arguments)
        value = Value(op, arguments, result, self.module, self._with_writes(arguments), content=content)
        self._add(value, result)
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, names = func.overloadpacket.__name__, _argument_names(func)
        args, kwargs = tree_map(self._as_value, (args, kwargs or {}))
        arguments = dict(zip(names, args, strict=False)) | kwargs
        inputs = self._with_writes(arguments)
        is_known = all(map(self._is_known, inputs))
        if op in HOST_READS:
            for each in inputs:
                if not self._is_known(each):
                    raise HostReadError(each)
                if each.per_token or each.fault:
                    self.host_reads.append(self.module)
            return _call(func, args, kwargs, CPU)
        result = _call(func, args, kwargs, META)
        # A tensor that grows with the tokens is computed only in a short pass.
        is_computed = is_known and (self._computes or all(each.numel() <= 1 for each in _tensors(result)))
        contents = list(_tensors(_call(func, args, kwargs, CPU))) if is_computed else None
        for index, tensor in enumerate(_tensors(result)):
            value = Value(op.rstrip("_"), arguments | {"output": index}, tensor, self.module, inputs)
            value.is_pointwise = torch.Tag.pointwise in func.tags and torch.Tag.nondeterministic_seeded not in func.tags
            value.content = contents[index] if contents else None
            if func._schema.is_mutable:
                value.writes_to_model = _storage(tensor) in self._models_storage
                self._last_writes[_storage(tensor)] = value
                if not contents:
                    self._unknown_storage.add(_storage(tensor))
            self._add(value, tensor)
        return result

    def _as_value(self, argument: Any) -> Any:
        return self.value_of(argument) if isinstance(argument, Tensor) else argument

    def _with_writes(self, arguments: dict[str, Any]) -> list[Value]:
        """List the values among `arguments`, and whatever has since been written through another view of them."""
        values = [each for each in tree_leaves(arguments) if isinstance(each, Value)]
        writes = (self._last_writes.get(_storage(each.tensor)) for each in values)
        return list(dict.fromkeys([*values, *filter(None, writes)]))

    def _is_known(self, value: Value) -> bool:
        return value.content is not None and _storage(value.tensor) not in self._unknown_storage

    def _add(self, value: Value, tensor: Tensor) -> None:
        self._by_tensor[id(tensor)] = value
        self._alive.append(tensor)
        self.values.append(value)
        for each in value.inputs:
            each.readers.append(value)
        self._inspect(value)


class LiteralsOnCPU(TorchFunctionMode):
    """Keeps the numbers of a tensor that the model writes out, which the meta device would lose before any dispatch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_literal = func is Tensor.new_tensor or (
            func in (torch.tensor, torch.as_tensor) and args and not isinstance(args[0], Tensor)
        )
        return func(*args, **kwargs | {"device": CPU}) if is_literal else func(*args, **kwargs)


@functools.cache
def _argument_names(func: Any) -> list[str]:
    return [argument.name for argument in func._schema.arguments]


def _call(func: Any, args: Any, kwargs: dict[str, Any], device: torch.device) -> Any:
    """Run an operation on the meta tensors of its `Value`s, or on their contents."""

    def unwrap(argument: Any) -> Any:
        if not isinstance(argument, Value):
            return argument
        return argument.tensor if device is META else argument.content

    placed = {"device": device} if "device" in _argument_names(func) else {}
    return func(*tree_map(unwrap, args), **tree_map(unwrap, kwargs) | placed)


def _tensors(result: Any) -> Iterator[Tensor]:
    return (each for each in tree_leaves(result) if isinstance(each, Tensor))


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
