"""Tensor parallelism: a rank keeps some of each branch's heads or units, and the ranks add up their results."""

import itertools

import torch
from torch import Tensor, nn

from relight.core.errors import StartupError
from relight.core.quantization import MIN_GROUP, Scheme
from relight.core.shard import Shard
from relight.models.base import CausalLM
from relight.models.layers.linear import Linear
from relight.models.parallel.branches import Branch, branches
from relight.ops.collectives import ProcessGroups
from relight.ops.weights import PANEL

MAX_EXCESS = 1 / 16  # by which the widest run may exceed the mean, for the sake of whole groups


def divide_branches(model: CausalLM) -> None:
    shard, groups, paths = model.shard, model.groups, {module: path for path, module in model.named_modules()}
    for branch in branches(model):
        (_keep_heads if branch.attention else _keep_intermediate)(branch, shard)
        branch.result.register_forward_hook(lambda _, __, partial: groups.tensor_parallel.all_reduce(partial))
        if shard.tensor_rank and branch.row_parallel.bias is not None:
            branch.row_parallel.bias = None
            model.elsewhere.append(f"{paths[branch.row_parallel]}.bias")


def _keep_heads(branch: Branch, shard: Shard) -> None:
    attention = branch.attention
    assert attention
    spec, heads, kv_heads = attention.spec, shard.heads(attention.spec), shard.kv_heads(attention.spec)
    starts = 0, spec.num_heads, spec.num_heads + spec.cache.kv_heads
    queries, keys, values = (
        range((start + own.start) * spec.head_dim, (start + own.stop) * spec.head_dim)
        for start, own in zip(starts, (heads, kv_heads, kv_heads), strict=True)
    )
    branch.column_parallel.keep_outputs([queries, keys, values])
    branch.row_parallel.keep_inputs(queries)
    if attention.slopes is not None:
        attention.slopes = attention.slopes[heads.start : heads.stop].clone()


def _keep_intermediate(branch: Branch, shard: Shard) -> None:
    """The same ones of the gate and the up matrix, and of every expert."""
    width = branch.row_parallel.stored_in_features
    own = cut(width, shard.tensor_size)[shard.tensor_rank]
    starts = range(0, sum(branch.column_parallel.stored_out_features), width)
    branch.column_parallel.keep_outputs([range(start + own.start, start + own.stop) for start in starts])
    branch.row_parallel.keep_inputs(own)


def cut(width: int, count: int) -> list[range]:
    """Nearly equal runs that start at multiples of a high power of two, as quantization groups and fast tiles do.

    Each starts at a multiple of `MIN_GROUP`, or lies between two.
    """
    for step in (PANEL >> shift for shift in range(PANEL.bit_length())):
        each, rest = divmod(-(-width // step), count)
        if each and (step <= MIN_GROUP or (each + bool(rest)) * step <= width / count * (1 + MAX_EXCESS)):
            ends = (min((place * each + min(place, rest)) * step, width) for place in range(count + 1))
            return list(itertools.starmap(range, itertools.pairwise(ends)))
    raise StartupError(f"tensor_parallel_size {count} exceeds the width of this model's MLP, {width}; lower it")


def fit_to_schemes(model: CausalLM, schemes: dict[Linear, Scheme]) -> None:
    """Where a rank's heads do not make groups that the kernels take, it takes whole groups of all ranks' heads.

    An MLP needs none of this: with act-order, its units are loaded in the order of the closing matrix's groups.
    """
    for _, row_parallel, attention, _ in branches(model):
        if not attention or not (scheme := schemes.get(row_parallel)):
            continue
        if scheme.reordered or (scheme.floats and scheme.group and row_parallel.in_features % MIN_GROUP):
            _gather_inputs(row_parallel, model.shard, model.groups, scheme.reordered)


def _gather_inputs(layer: Linear, shard: Shard, groups: ProcessGroups, reordered: bool) -> None:
    given, own = layer.in_features, cut(layer.stored_in_features, shard.tensor_size)[shard.tensor_rank]
    layer.keep_inputs(own)
    layer.in_features = given
    if reordered:
        layer.gather_indices = nn.Parameter(
            torch.empty(len(own), dtype=torch.int32, device="meta"), requires_grad=False
        )

    def gather(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        x = torch.cat(groups.tensor_parallel.all_gather(*arguments).unbind(), 1)
        return (
            x[:, own.start : own.stop].contiguous()
            if layer.gather_indices is None
            else x.index_select(1, layer.gather_indices)
        )

    layer.register_forward_pre_hook(gather)
