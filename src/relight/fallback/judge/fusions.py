"""Finds the modules that Relight's layers can replace: linear layers and gated MLPs."""

from collections import Counter, defaultdict

import torch
from torch import nn

from relight.core.fallback import FusedMLP
from relight.fallback.judge.dataflow import Value
from relight.fallback.judge.trace import ModuleCall, Trace
from relight.fallback.layers import linear_shape

ALIGNMENT = 16  # of each part of a fused GEMM's output, in features


def find_linears(trace: Trace, dtype: torch.dtype) -> list[str]:
    """List the linear layers in `dtype` whose weights the model uses through their calls alone."""
    read = {id(value.tensor) for value in trace.flow.values if value.op == "parameter" and value.readers}
    owners = Counter(id(each) for _, each in trace.model.named_parameters(remove_duplicate=False))
    return [
        path
        for path, module in trace.model.named_modules()
        if linear_shape(module) and trace.calls.get(path)
        if all(each.dtype == dtype and id(each) not in read and owners[id(each)] == 1 for each in module.parameters())
    ]


def find_mlps(trace: Trace, linears: list[str]) -> dict[str, FusedMLP]:
    """Find the modules whose every call is a gated MLP of three of `linears`, and nothing else."""
    found = {}
    for path in dict.fromkeys(linear.rpartition(".")[0] for linear in linears):
        calls = trace.calls.get(path, [])
        forms = {_as_mlp(call, path) for call in calls}
        mlp = forms.pop() if len(forms) == 1 else None
        if mlp:
            gate, up, down = (f"{path}.{name}" for name in (mlp.gate, mlp.up, mlp.down))
            is_private = all(each in linears and len(trace.calls[each]) == len(calls) for each in (gate, up, down))
            if is_private and _can_share_gemm(trace.model, [gate, up]):
                found[path] = mlp
    return found


def _as_mlp(call: ModuleCall, path: str) -> FusedMLP | None:
    down = call.result
    if len(call.values) != 5 or len(call.arguments) != 1 or not down or down.op != "linear":
        return None
    product = down.inputs[0]
    if product.op != "mul" or len(product.inputs) != 2:
        return None
    activated, up = sorted(product.inputs, key=lambda factor: factor.op == "linear")
    if activated.op not in ("silu", "gelu", "relu") or len(activated.inputs) != 1:
        return None
    gate = activated.inputs[0]
    if any(each.op != "linear" or each.inputs != call.arguments for each in (gate, up)):
        return None
    parents, _, names = zip(*(each.module.rpartition(".") for each in (gate, up, down)), strict=True)
    if set(parents) != {path} or len(set(names)) != 3 or gate.tensor.shape != up.tensor.shape:
        return None
    activation = "gelu_tanh" if activated.arguments.get("approximate") == "tanh" else activated.op
    return FusedMLP(names[0], names[1], names[2], activation)


def group_linears(trace: Trace, linears: list[str]) -> list[tuple[str, ...]]:
    """Group the siblings that are each called once, on one tensor that nothing changes, in the order of their calls."""
    groups: dict[object, list[str]] = defaultdict(list)
    order = {value: index for index, value in enumerate(trace.flow.values)}
    for path in sorted(linears, key=lambda path: order[trace.calls[path][0].values[0]]):
        first, *others = trace.calls[path]
        inputs: list[Value] = first.values[0].inputs
        groups[path if others else (path.rpartition(".")[0], *inputs)].append(path)
    found: list[tuple[str, ...]] = []
    for paths in groups.values():
        found += [tuple(paths)] if _can_share_gemm(trace.model, paths) else [(path,) for path in paths]
    return found


def _can_share_gemm(model: nn.Module, paths: list[str]) -> bool:
    modules = [model.get_submodule(path) for path in paths]
    is_alike = len({(type(module), module.bias is None) for module in modules}) == 1
    return is_alike and all(shape and shape[0] % ALIGNMENT == 0 for shape in map(linear_shape, modules))
