"""Fills a `Linear` with the output and input features that it keeps of its stored matrices, dense or quantized."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from relight.models.layers.linear import Linear
from relight.models.loading.stored import Stored
from relight.models.quantized.formats import INTEGER_READERS, StoredMatrix, act_scales_name, read_fp4, read_fp8
from relight.models.quantized.parameters import (
    Fp4Parameters,
    Indices,
    IntParameters,
    Quantized,
    quantize_per_channel,
    slice_indices,
)


def fill_linear(layer: Linear, path: str, stored: Stored, permutation: Tensor | None = None) -> list[Tensor]:
    """Fill `layer` from the tensors at `path`, and return the act-order of each stored matrix that has one.

    A `permutation` reorders the undivided layer's output features.
    """
    indices, orders = layer.stored_indices(permutation), []
    modules, sizes = layer.stored_modules(path), layer.stored_out_features
    for matrix, (taken, places) in enumerate(_by_matrix(indices, sizes)):
        module, size = modules[matrix], sizes[matrix]
        if layer.quantized is None:
            dense = _dense(layer, module, size, stored)[taken, layer.kept_inputs.start : layer.kept_inputs.stop]
            layer.weight[places] = dense if isinstance(places, slice) else dense.to(layer.weight)  # a slice converts
        else:
            weights = layer.quantized
            source = StoredMatrix(
                stored=stored,
                module=module,
                scheme=weights.scheme,
                out_features=size,
                in_features=layer.stored_in_features,
                kept_outputs=taken,
                kept_inputs=layer.kept_inputs,
                device=next(weights.parameters()).device,
                dtype=weights.scale_zeros.dtype if isinstance(weights, IntParameters) else torch.float32,
            )
            order = _fill_quantized(layer, weights, source, places)
            if order is not None:
                layer.put_order(matrix, order)
                orders.append(order)
        if layer.bias is not None:
            layer.bias[places] = stored.take(f"{module}.bias", (size,))[taken].to(layer.bias)
    if layer.act_scales is not None:
        name = act_scales_name(path)
        layer.act_scales.copy_(stored.take(name, (sum(sizes),))[indices])
        if not (layer.act_scales.isfinite() & (layer.act_scales > 0)).all():
            stored.refuse(name, "has scales that are not positive and finite; the checkpoint is damaged")
    return orders


def _by_matrix(indices: Tensor, sizes: list[int]) -> Iterator[tuple[Indices, Indices]]:
    """Yield, for each stored matrix, the output features that are taken from it, and their places in the layer."""
    ascending, places = indices.sort()
    starts = [0, *itertools.accumulate(sizes)]
    bounds = torch.searchsorted(ascending, torch.tensor(starts)).tolist()
    for start, (first, last) in zip(starts, itertools.pairwise(bounds), strict=False):
        yield _as_slice(ascending[first:last] - start), _as_slice(places[first:last])


def _as_slice(indices: Tensor) -> Indices:
    """Turn consecutive indices into a slice, which needs no copy, and return any others as they are."""
    return slice(int(indices[0]), int(indices[-1]) + 1) if (indices.diff() == 1).all() else indices


def _dense(layer: Linear, module: str, size: int, stored: Stored) -> Tensor:
    """Take a dense stored matrix, as [out_features, in_features]."""
    if layer.transposed:
        return stored.take(f"{module}.weight", (layer.stored_in_features, size)).T
    return stored.take(f"{module}.weight", (size, layer.stored_in_features))


def _fill_quantized(layer: Linear, weights: Quantized, source: StoredMatrix, places: Indices) -> Tensor | None:
    """Copy one stored matrix to `places` in `weights`, and return its act-order if it has one.

    Every quantized format has an orientation of its own, also for a layer whose dense weight is transposed.
    """
    scheme, kept_inputs, order = weights.scheme, layer.kept_inputs, None
    groups = torch.arange(kept_inputs.start, kept_inputs.stop, weights.group, device=source.device) // source.group
    if isinstance(weights, IntParameters):
        codes, scales, zeros, order = INTEGER_READERS[scheme.format](source)
        weights.put(places, codes, scales[:, source.kept_outputs][groups], zeros[:, source.kept_outputs][groups])
    elif isinstance(weights, Fp4Parameters):
        for chunk, codes, scales, global_scale in read_fp4(source):
            weights.put(slice_indices(places, chunk), codes, scales[:, groups], global_scale)
    elif scheme.format == "fp8":
        values, scales = read_fp8(source)
        weights.put(places, values, scales[:, source.kept_outputs][groups])
    else:  # quantized at load: a scale comes from all input features, whichever are kept
        dense = _dense(layer, source.module, source.out_features, source.stored)[source.kept_outputs]
        values, scales = quantize_per_channel(dense, source.device)
        if not scales.isfinite().all():
            source.refuse("weight", "has values that are not finite; the checkpoint is damaged")
        weights.put(places, values[:, kept_inputs.start : kept_inputs.stop], scales)
    if layer.bias is None and scheme.format != "dense":
        source.skip_zeros("bias", "the config gives this layer no bias", (source.out_features,))
    return order
