"""Fills each of a model's parameters exactly once. Anything missing, unknown, repeated or misshapen is refused.

Stored tensors are mapped, so a rank reads only the parts that it copies.
"""

import torch
from torch import Tensor, nn

from relight.models.base import CausalLM
from relight.models.layers.attention import PagedAttention
from relight.models.layers.axes import Axis, Intermediate
from relight.models.layers.embedding import Embedding, IndexTable
from relight.models.layers.experts import Experts
from relight.models.layers.linear import ColumnParallelLinear, Linear, RowParallelLinear
from relight.models.layers.per_feature import PerFeatureModule
from relight.models.loading.label_tokens import HEAD, derive_classifier
from relight.models.loading.linears import fill_linear
from relight.models.loading.stored import Stored
from relight.models.quantized.formats import INDICES, MARKS, SCALARS
from relight.models.quantized.parameters import IntParameters, Quantized

# The tensors that stack all of a layer's experts: the end of the name, one expert's name for it, and its dimensions.
# gpt-oss has its MXFP4 in `_blocks` and `_scales`.
STACKED = [
    ("", "weight", 3),
    ("_scale_inv", "weight_scale_inv", 3),
    ("_bias", "bias", 2),
    ("_blocks", "weight", 4),
    ("_scales", "weight_scale", 3),
]
MODELOPT_SCALES = "weight_scale", "weight_scale_2", "input_scale"  # of a stack: laid out as it is, or one for all of it
# The names that writers give the scales of a layer's keys and of its values, below its attention module.
CACHE_SCALES = [
    ("k_scale", "v_scale"),
    ("kv_scale", "kv_scale"),
    ("attn.k_scale", "attn.v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("k_proj.output_scale", "v_proj.output_scale"),
]


def fill_from_checkpoint(model: CausalLM, stored: Stored) -> None:
    """Copy this rank's part of each stored tensor into the model, which must have its memory."""
    paths = {module: path for path, module in model.named_modules()}
    filled: set[nn.Module] = set()
    table = f"{paths[model.embedding]}.weight"
    derive_classifier(model, table, stored)
    if not any(f"lm_head.{mark}" in stored for mark in MARKS):
        if model.spec.tied_head:
            _fill_tied(model, table, stored)
            filled |= {model.embedding, model.lm_head}
        elif model.spec.optional_head and HEAD not in stored and table in stored:
            stored.copy(table, HEAD)
    for module, path in paths.items():
        if isinstance(module, Experts):
            _unstack_experts(module, path, stored)
    stored.leave(model.elsewhere)
    for module, path in paths.items():
        if isinstance(module, Linear) and module.IS_COPY:
            fill_linear(module, path, stored.lend(module.stored_modules(path)))
            filled.add(module)
    act_orders = _ActOrders(paths, stored)
    filled |= set(act_orders.row_parallel.values())
    for module, path in paths.items():
        if module in filled:
            continue
        if isinstance(module, Linear):
            fill_linear(module, path, stored, act_orders.permutation(module))
        elif isinstance(module, PagedAttention):
            _fill_cache_scales(module, path, stored)
        elif isinstance(module, Embedding):
            _fill_embedding(module, path, stored)
        elif isinstance(module, PerFeatureModule):
            _fill_per_feature(module, path, stored)
        elif isinstance(module, IndexTable):
            _fill_indices(module, path, stored)
        elif not isinstance(module, Quantized):
            _fill_plain(module, path, stored)
    for module, path in paths.items():
        if isinstance(module, Experts):
            _check_orders(module, path, stored)
    stored.check_all_taken()


def has_cache_scales(model: CausalLM, stored: Stored) -> bool:
    paths = (path for path, module in model.named_modules() if isinstance(module, PagedAttention))
    return any(_cache_scale_names(path, stored)[0] in stored for path in paths)


def _fill_plain(module: nn.Module, path: str, stored: Stored) -> None:
    for kind, parameter in module.named_parameters(prefix=path, recurse=False):
        parameter.copy_(stored.take(kind, parameter.shape))


def _fill_per_feature(module: PerFeatureModule, path: str, stored: Stored) -> None:
    for kind, parameter in module.named_parameters(prefix=path, recurse=False):
        parameter.copy_(module.kept_rows(stored.take(kind, (module.num_features, *parameter.shape[1:]))))


def _fill_embedding(embedding: Embedding, path: str, stored: Stored) -> None:
    rows = embedding.rows
    if rows:
        table = stored.take(f"{path}.weight", (embedding.num_embeddings, embedding.weight.shape[1]))
        embedding.weight.copy_(table[rows.start : rows.stop])


def _fill_indices(table: IndexTable, path: str, stored: Stored) -> None:
    name, size = f"{path}.indices", len(table.indices)
    indices = stored.take(name, (size,), types=INDICES)
    if indices.min() < 0 or indices.max() >= size:
        stored.refuse(name, f"has indices outside 0 to {size - 1}; the checkpoint is damaged")
    table.indices.copy_(indices)


def _fill_tied(model: CausalLM, name: str, stored: Stored) -> None:
    """Fill a tied embedding and head from the tensor of either. A pipeline's first and last stage each have a copy."""
    if model.shard.is_first:
        weight, rows = model.embedding.weight, model.embedding.rows
    elif model.shard.is_last:
        weight, [rows] = model.lm_head.weight, model.lm_head.kept_outputs
    else:
        return
    shape, own = (model.spec.vocab_size, weight.shape[1]), slice(rows.start, rows.stop)
    if HEAD in stored and name not in stored:
        name = HEAD
    weight.copy_(stored.take(name, shape)[own])
    if HEAD in stored and not torch.equal(stored.take(HEAD, shape)[own].to(weight), weight):
        stored.refuse(
            HEAD, "differs from the embedding, but the config ties them; set tie_word_embeddings to false to use it"
        )


class _ActOrders:
    """Reorders the intermediate features of divided MLPs whose row-parallel layer has act-order.

    Those features may come in any order. In that of the row-parallel layer's groups, a rank's make whole groups.
    Filling that layer tells the order, so it is filled here, when the order is first needed.
    """

    def __init__(self, paths: dict[nn.Module, str], stored: Stored) -> None:
        self._paths, self._stored = paths, stored
        self._orders: dict[Axis, Tensor] = {}
        self.row_parallel: dict[Axis, RowParallelLinear] = {}
        for layer in paths:
            if isinstance(layer, RowParallelLinear) and isinstance(layer.in_axis, Intermediate):
                is_reordered = layer.quantized is not None and layer.quantized.scheme.reordered
                if is_reordered and not layer.has_all_inputs:
                    self.row_parallel[layer.in_axis] = layer

    def permutation(self, layer: Linear) -> Tensor | None:
        """Return the order in which the undivided `layer` is to have its outputs, or None if they stay in place."""
        if not isinstance(layer, ColumnParallelLinear) or self.row_parallel.keys().isdisjoint(layer.out_axes):
            return None
        parts, start = [], 0
        for number, axis in enumerate(layer.out_axes):
            orders = self._orders_of(axis)
            expert = number * len(orders) // len(layer.out_axes)
            parts.append(start + orders[expert])
            start += axis.size
        return torch.cat(parts)

    def _orders_of(self, axis: Axis) -> Tensor:
        """Return the order of the features of `axis`: [experts, size], with one row for a dense MLP."""
        if axis not in self.row_parallel:
            return torch.arange(axis.size)[None]
        if axis not in self._orders:
            layer = self.row_parallel[axis]
            self._orders[axis] = torch.stack(fill_linear(layer, self._paths[layer], self._stored)).cpu()
        return self._orders[axis]


def _unstack_experts(experts: Experts, path: str, stored: Stored) -> None:
    """Split the tensors in which transformers can save all of a layer's experts into each expert's own."""
    is_transposed = _is_transposed(experts, path, stored)
    transposed_suffixes = ("", "_scale_inv") if experts.names.transposed is None else ("",)
    for name, weights in ("gate_up_proj", experts.gate_up), ("down_proj", experts.down):
        for suffix, kind, dims in STACKED:
            if (whole := f"{path}.{name}{suffix}") in stored:
                parts = [f"{path}.{part}.{kind}" for part in weights.stored_names]
                transposed = is_transposed and suffix in transposed_suffixes
                stored.unstack(whole, parts, dims=dims, transposed=transposed, interleaved=experts.names.interleaved)
        for kind in MODELOPT_SCALES:
            if (whole := f"{path}.{name}_{kind}") in stored:
                parts = [f"{path}.{part}.{kind}" for part in weights.stored_names]
                if stored.shape(whole) in SCALARS:
                    stored.repeat(whole, parts)
                else:
                    stored.unstack(whole, parts, transposed=is_transposed, interleaved=experts.names.interleaved)


def _is_transposed(experts: Experts, path: str, stored: Stored) -> bool:
    """Say whether a layer's stacks have their output features last. One of the two may be square, but never both."""
    if experts.names.transposed is not None:
        return experts.names.transposed
    hidden, size = experts.hidden_size, experts.expert_size
    usual = {f"{path}.gate_up_proj": (2 * size, hidden), f"{path}.down_proj": (hidden, size)}
    return any(name in stored and stored.shape(name)[1:] != usual[name] for name in usual)


def _check_orders(experts: Experts, path: str, stored: Stored) -> None:
    """Refuse an expert whose gate and up matrices differ in act-order. They see the same inputs, so none should."""
    weights = experts.gate_up.quantized
    if isinstance(weights, IntParameters) and weights.orders is not None:
        kind = "weight_g_idx" if weights.scheme.format == "pack-quantized" else "g_idx"
        differs = (weights.orders[::2] != weights.orders[1::2]).any(1)
        for expert in differs.nonzero().flatten().tolist():
            gate, up = experts.gate_up.stored_names[2 * expert : 2 * expert + 2]
            stored.refuse(f"{path}.{up}.{kind}", f"differs from that of {gate}, which is not supported in an expert")


def _cache_scale_names(path: str, stored: Stored) -> list[str]:
    """Return the checkpoint's names for the scales of the keys and of the values of the attention at `path`."""
    pairs = [[f"{path.rpartition('.')[0]}.{kind}" for kind in pair] for pair in CACHE_SCALES]
    return next((pair for pair in pairs if pair[0] in stored), pairs[0])


def _fill_cache_scales(attention: PagedAttention, path: str, stored: Stored) -> None:
    """Check a layer's stored KV scales, and keep them if the cache is in FP8."""
    names = _cache_scale_names(path, stored)
    if attention.cache_scales is None and names[0] not in stored:
        return
    scales = {name: float(stored.take(name, *SCALARS)) for name in dict.fromkeys(names)}
    for name, scale in scales.items():
        if not 0 < scale < torch.inf:
            stored.refuse(name, f"is {scale}, but a scale must be positive and finite")
    if attention.cache_scales is not None:
        attention.cache_scales.copy_(torch.tensor([scales[name] for name in names]))
