"""LoRA from outside a family: slots for adapters beside each linear layer, which a forward pass may switch on."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from relight.core.lora import NO_SLOT, Adapter, LoRALimits
from relight.models.base import CausalLM
from relight.models.layers.axes import Axis, Intermediate
from relight.models.layers.linear import AppliedLoRA, ColumnParallelLinear, Linear, RowParallelLinear
from relight.models.loading.adapter import StoredAdapter, Update, adaptable_layers
from relight.models.warm_up import gemm_kind, row_counts
from relight.ops.weights import RANK_STEP, LoRAWeights


class LoRASlots:
    """One rank's share of the adapters. Like all else on the device it is a cache, which `load` fills on demand."""

    def __init__(self, model: CausalLM, limits: LoRALimits) -> None:
        self.num_slots, self._model = limits.num_slots, model
        self._hashes: list[bytes | None] = [None] * limits.num_slots  # of the adapter in each slot
        self._plans: dict[int, Tensor] = {}
        layers = adaptable_layers(model)
        row_parallel: dict[Axis, RowParallelLinear] = {
            layer.in_axis: layer
            for layer in layers.values()
            if isinstance(layer, RowParallelLinear) and isinstance(layer.in_axis, Intermediate)
        }
        self._layers = {path: _LayerSlots(layer, model, limits, row_parallel) for path, layer in layers.items()}
        self._applied = [(vars(each.layer), AppliedLoRA(each.weights, self._plans)) for each in self._layers.values()]

    def load(self, slot: int, adapter: Adapter) -> None:
        """Queue the copying of an adapter into a slot, unless it is there already."""
        if self._hashes[slot] == adapter.hash:
            return
        self._hashes[slot] = None
        stored = StoredAdapter(adapter, self._model)
        for path, each in self._layers.items():
            each.load(slot, stored.take(path, each.layer))
        self._hashes[slot] = adapter.hash

    @contextlib.contextmanager
    def applied(self, plans: Mapping[int, Tensor]) -> Iterator[None]:
        """Have the layers apply the adapters. `plans` has one of `plan_lora` for each number of rows in the pass."""
        self._plans.update(plans)
        for attributes, lora in self._applied:  # `setattr` on a module would cost each pass 0.3 ms
            attributes["lora"] = lora
        try:
            yield
        finally:
            for attributes, _ in self._applied:
                del attributes["lora"]
            self._plans.clear()

    def warm_up(self, max_tokens: int) -> None:
        """Compile the kernels of every kind of layer. With adapters, a gated layer takes another GEMM too."""
        model = self._model
        kinds = {(gemm_kind(each.layer), each.weights.a.shape): each.layer for each in self._layers.values()}
        for rows in row_counts(max_tokens):
            plan = torch.from_numpy(model.ops.plan_lora(np.full(rows, NO_SLOT), self.num_slots))
            with self.applied({rows: plan.to(model.device)}):
                for layer in kinds.values():  # `forward` leaves out the hooks, whose collectives need the other ranks
                    layer.forward(model.embedding.weight.new_zeros(rows, len(layer.kept_inputs)))


class _LayerSlots:
    """The slots of one layer, for the features that this rank keeps, in the order in which it keeps them."""

    def __init__(
        self, layer: Linear, model: CausalLM, limits: LoRALimits, row_parallel: Mapping[Axis, RowParallelLinear]
    ) -> None:
        self.layer = layer
        self._inputs = _kept_inputs(layer)
        outputs = layer.stored_indices(_permutation(layer, row_parallel))
        starts = torch.tensor([0, *itertools.accumulate(layer.stored_out_features)])
        owners = torch.bucketize(outputs, starts[1:], right=True)
        # For each stored matrix: its places among the layer's outputs, and which of its own features those are.
        places = [(owners == matrix).nonzero().flatten() for matrix in range(len(starts) - 1)]
        self._outputs = [(own, outputs[own] - start) for own, start in zip(places, starts, strict=False)]
        new_empty, max_rank = model.embedding.weight.new_empty, _padded(limits.max_rank)
        self.weights = LoRAWeights(
            a=new_empty(limits.num_slots, max_rank, len(places), len(layer.kept_inputs)),
            b=new_empty(limits.num_slots, max_rank, len(outputs)),
            ranks=torch.zeros(limits.num_slots, len(places), dtype=torch.int32, device=model.device),
            owners=owners.to(model.device, torch.int32),
        )

    def load(self, slot: int, updates: list[Update | None]) -> None:
        ranks = [_padded(len(update.a)) if update else 0 for update in updates]
        targets = self.weights.a[slot, : max(ranks)], self.weights.b[slot, : max(ranks)], self.weights.ranks[slot]
        # From pinned memory, the copies wait behind the step in flight without holding up the host.
        a, b, counts = staged = [torch.zeros(it.shape, dtype=it.dtype, pin_memory=it.is_cuda) for it in targets]
        counts.copy_(torch.tensor(ranks))
        for matrix, (update, (places, features)) in enumerate(zip(updates, self._outputs, strict=True)):
            if update:
                a[: len(update.a), matrix] = update.a[:, self._inputs]
                b[: len(update.a), places] = (update.b[features].float() * update.scale).T.to(b.dtype)
        for target, source in zip(targets, staged, strict=True):
            target.copy_(source, non_blocking=True)


def _padded(rank: int) -> int:
    return -(-rank // RANK_STEP) * RANK_STEP


def _kept_inputs(layer: Linear) -> Tensor | slice:
    if layer.input_indices is None:
        return slice(layer.kept_inputs.start, layer.kept_inputs.stop)
    return layer.input_indices.long().cpu()


def _permutation(layer: Linear, row_parallel: Mapping[Axis, RowParallelLinear]) -> Tensor:
    """Return the order of the undivided layer's outputs, as far as this rank keeps them.

    With act-order, a divided MLP has its intermediate features in the order of its row-parallel layer's groups.
    """
    order, start = torch.arange(sum(layer.stored_out_features)), 0
    for axis in layer.out_axes if isinstance(layer, ColumnParallelLinear) else ():
        taker = row_parallel.get(axis)
        if taker and taker.input_indices is not None:
            order[start:][taker.kept_inputs.start : taker.kept_inputs.stop] = start + taker.input_indices.cpu()
        start += axis.size
    return order
