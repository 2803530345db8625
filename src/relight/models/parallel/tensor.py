"""Tensor parallelism: a rank keeps its part of each axis that a linear layer declares, and results are all-reduced."""

import torch
from torch import Tensor, nn

from relight.core.quantization import MIN_GROUP, Scheme
from relight.core.shard import Shard
from relight.models.base import CausalLM
from relight.models.layers.attention import PagedAttention
from relight.models.layers.axes import Axis, Heads, Intermediate, partition
from relight.models.layers.experts import Experts, ExpertWeights
from relight.models.layers.linear import ColumnParallelLinear, Linear, RowParallelLinear
from relight.models.layers.per_feature import PerFeatureModule
from relight.ops.collectives import ProcessGroups


def divide_layers(model: CausalLM) -> None:
    """Reduce each column-parallel and row-parallel layer, and each attention, to this rank's part."""
    _check_declarations(model)
    shard, groups = model.shard, model.groups

    def all_reduce(_: nn.Module, __: object, partial: Tensor) -> Tensor:
        return groups.tensor_parallel.all_reduce(partial)

    for path, module in model.named_modules():
        if isinstance(module, ColumnParallelLinear):
            module.keep_outputs(_kept_features(module.out_axes, shard))
        elif isinstance(module, RowParallelLinear):
            module.keep_inputs(module.in_axis.kept(shard))
            if shard.tensor_rank and module.bias is not None:  # the sum must have the bias once
                module.bias = None
                model.elsewhere += [f"{name}.bias" for name in module.stored_modules(path)]
            if not isinstance(module, ExpertWeights):  # those are never called; their `Experts` is
                module.register_forward_hook(all_reduce)
        elif isinstance(module, Experts):
            module.register_forward_hook(all_reduce)
        elif isinstance(module, PagedAttention):
            module.keep_heads(shard.heads(module.spec))
        elif isinstance(module, PerFeatureModule):
            module.keep_features(_kept_features(module.axes, shard))


def _check_declarations(model: CausalLM) -> None:
    """Refuse a family in which an `Intermediate` axis does not lead from column-parallel layers to one row-parallel.

    With dense weights such a mistake could go unnoticed, and with act-order it would give wrong results.
    """
    makers: dict[Intermediate, list[str]] = {}
    takers: dict[Intermediate, list[str]] = {}
    for path, module in model.named_modules():
        if isinstance(module, ColumnParallelLinear):
            for axis in dict.fromkeys(module.out_axes):
                if isinstance(axis, Intermediate):
                    makers.setdefault(axis, []).append(path)
        elif isinstance(module, RowParallelLinear) and isinstance(module.in_axis, Intermediate):
            takers.setdefault(module.in_axis, []).append(path)
    for axis in makers | takers:
        if axis not in makers or len(takers.get(axis, [])) != 1:
            paths = makers.get(axis, []) + takers.get(axis, [])
            raise TypeError(
                f"the Intermediate axis of {' and '.join(paths)} must be one object that column-parallel layers "
                "share with exactly one row-parallel layer"
            )


def _kept_features(axes: list[Axis], shard: Shard) -> list[range]:
    """Return the rank's range of each of `axes`, which lie end to end."""
    kept_of = {axis: axis.kept(shard) for axis in set(axes)}  # experts repeat one axis many times
    kept, start = [], 0
    for axis in axes:
        kept.append(range(start + kept_of[axis].start, start + kept_of[axis].stop))
        start += axis.size
    return kept


def fit_to_schemes(model: CausalLM, schemes: dict[Linear, Scheme]) -> None:
    """Have a row-parallel layer all-gather its inputs, if a rank's heads make no groups that the kernels take.

    An MLP needs none of this: with act-order, its intermediate features are loaded in the order of their groups.
    It only keeps that order, since adapters have to follow it.
    """
    for layer, scheme in schemes.items():
        if not isinstance(layer, RowParallelLinear) or isinstance(layer, ExpertWeights):
            continue
        splits_fp8_blocks = scheme.is_fp8 and scheme.group and layer.in_features % MIN_GROUP
        if isinstance(layer.in_axis, Heads) and (scheme.reordered or splits_fp8_blocks):
            _gather_inputs(layer, model.shard, model.groups)
        if scheme.reordered:
            indices = torch.empty(len(layer.kept_inputs), dtype=torch.int32, device="meta")
            layer.input_indices = nn.Parameter(indices, requires_grad=False)


def _gather_inputs(layer: Linear, shard: Shard, groups: ProcessGroups) -> None:
    """Give the rank whole quantization groups of `layer`, whose inputs it picks from those of all ranks."""
    kept = partition(layer.stored_in_features, shard.tensor_size)[shard.tensor_rank]
    layer.keep_inputs(kept, layer.in_features)

    def all_gather(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        x = torch.cat(groups.tensor_parallel.all_gather(*arguments).unbind(), 1)
        if layer.input_indices is None:
            return x[:, kept.start : kept.stop].contiguous()
        return x.index_select(1, layer.input_indices)

    layer.register_forward_pre_hook(all_gather)
