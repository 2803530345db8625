"""Fills a `Linear` with the lines and columns that it keeps of its stored matrices, dense or quantized."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from relight.models.layers.linear import Linear
from relight.models.quantized.formats import INTEGER_READERS, StoredMatrix, divisors_name, read_fp8
from relight.models.quantized.parameters import IntParameters, Places, Quantized, quantize_lines
from relight.models.stored import Stored


def fill_linear(layer: Linear, path: str, stored: Stored, units: Tensor | None = None) -> list[Tensor]:
    """With act-order, it returns the order of each stored matrix's columns.

    Given those of the layer that it feeds as `units`, [experts or 1, width], its outputs come in that order.
    """
    lines, orders = _wanted_lines(layer, units), []
    parts = zip(layer.stored_modules(path), layer.heights, _by_part(lines, layer.heights), strict=True)
    for part, (module, height, (taken, places)) in enumerate(parts):
        if layer.quantized is None:
            dense = _dense(layer, module, height, stored)[taken, layer.columns.start : layer.columns.stop]
            layer.weight[places] = dense if isinstance(places, slice) else dense.to(layer.weight)  # a slice converts
        else:
            scheme, scales = layer.quantized.scheme, layer.quantized.matrix[1]
            shape = height, layer.depth, taken, layer.columns
            source = StoredMatrix(stored, module, scheme, *shape, scales.device, scales.dtype)
            if (order := _fill_quantized(layer, layer.quantized, source, places)) is not None:
                layer.put_order(part, order)
                orders.append(order)
        if layer.bias is not None:
            layer.bias[places] = stored.take(f"{module}.bias", (height,))[taken].to(layer.bias)
    if layer.divisors is not None:
        layer.divisors.copy_(stored.take(divisors_name(path), (sum(layer.heights),))[lines])
        if not (layer.divisors.isfinite() & (layer.divisors > 0)).all():
            stored.refuse(divisors_name(path), "has scales that are not positive and finite; the checkpoint is damaged")
    return orders


def _wanted_lines(layer: Linear, units: Tensor | None) -> Tensor:
    lines = layer.stored_lines()
    if units is None:
        return lines
    experts, places = lines // (sum(layer.heights) // len(units)), lines % units.shape[1]
    return lines - places + units[experts, places]


def _by_part(lines: Tensor, heights: list[int]) -> Iterator[tuple[Places, Places]]:
    """For each stored matrix, the lines that are taken of it, and their places in the layer."""
    ascending, places = lines.sort()
    starts = [0, *itertools.accumulate(heights)]
    bounds = torch.searchsorted(ascending, torch.tensor(starts)).tolist()
    for start, (first, last) in zip(starts, itertools.pairwise(bounds), strict=False):
        yield _as_slice(ascending[first:last] - start), _as_slice(places[first:last])


def _as_slice(indices: Tensor) -> Places:
    """Where they make one, since a slice needs no copy."""
    return slice(int(indices[0]), int(indices[-1]) + 1) if (indices.diff() == 1).all() else indices


def _dense(layer: Linear, module: str, height: int, stored: Stored) -> Tensor:
    if layer.transposed:
        return stored.take(f"{module}.weight", (layer.depth, height)).T
    return stored.take(f"{module}.weight", (height, layer.depth))


def _fill_quantized(layer: Linear, weights: Quantized, source: StoredMatrix, places: Places) -> Tensor | None:
    """Every quantized format has an orientation of its own, also for a layer whose dense weight is transposed."""
    scheme, columns, order = weights.scheme, layer.columns, None
    groups = torch.arange(columns.start, columns.stop, weights.group, device=source.device) // source.group
    if isinstance(weights, IntParameters):
        codes, scales, zeros, order = INTEGER_READERS[scheme.format](source)
        weights.put(places, codes, scales[:, source.taken][groups], zeros[:, source.taken][groups])
    elif scheme.format == "fp8":
        values, scales = read_fp8(source)
        weights.put(places, values, scales[:, source.taken][groups])
    else:  # a scale comes from a whole line, whichever columns are kept
        dense = _dense(layer, source.module, source.lines, source.stored)[source.taken]
        values, scales = quantize_lines(dense, source.device)
        if not scales.isfinite().all():
            source.refuse("weight", "has values that are not finite; the checkpoint is damaged")
        weights.put(places, values[:, columns.start : columns.stop], scales)
    if layer.bias is None and scheme.format != "dense":
        source.skip_zeros("bias", "the config gives this layer no bias", (source.lines,))
    return order
