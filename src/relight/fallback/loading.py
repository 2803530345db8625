"""Fills a `TransformersLM` from a checkpoint. Anything missing, unknown, repeated or misshapen is refused."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import dot_natural_key

from relight.core.errors import brief
from relight.fallback.experts import RoutedExperts
from relight.fallback.layers import HostedLinear
from relight.fallback.model import TransformersLM
from relight.fallback.names import TensorNames
from relight.models.loading.linears import fill_linear
from relight.models.loading.stored import FLOATS, Stored

INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool


def fill(model: TransformersLM, names: TensorNames, stored: Stored) -> None:
    """Copy every tensor into the model, which must have its memory. `names` has renamed those of `stored`."""
    targets, filled = dict(_targets(model)), set()
    for first, sources in names.sources.items():
        for name, tensor in _convert(names, first, sources, stored).items():
            if name in names.left_out:
                continue
            if name not in targets or name in filled or tensor.shape != targets[name].shape:
                stored.refuse(
                    min(sources), f"becomes {name} of shape {list(tensor.shape)}, which the config does not imply"
                )
            targets[name].copy_(tensor)
            filled.add(name)
    aliases = defaultdict(list)
    for name in targets:
        aliases[names.blanks[name]].append(name)
    for paths in aliases.values():
        source = next((name for name in paths if name in filled), paths[0])
        if source not in filled:
            _fill_tied(targets[source], paths, stored)
        for name in paths:
            if not targets[name].is_set_to(targets[source]):
                targets[name].copy_(targets[source])
    for path, module in model.named_modules():
        if isinstance(module, HostedLinear) and module.quantized:
            fill_linear(module, path, stored)
    stored.check_all_taken()


def _targets(model: TransformersLM) -> Iterator[tuple[str, Tensor]]:
    """Yield, by transformers' names and in its shapes, views of the dense parameters' memory."""
    for path, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, HostedLinear):
            if not any(part == "quantized" for part in path.split(".")):
                for name, parameter in module.named_parameters(path, recurse=False, remove_duplicate=False):
                    yield name, module.as_stored(parameter) if isinstance(module, RoutedExperts) else parameter
        elif not module.quantized:
            for kind, parameter in module.named_parameters():
                parts = parameter.split_with_sizes(module.stored_out_features)
                for name, part in zip(module.stored_modules(path), parts, strict=True):
                    yield f"{name}.{kind}", part.t() if module.transposed else part


def _convert(names: TensorNames, first: str, sources: dict[str, str], stored: Stored) -> dict[str, Tensor]:
    pattern = next(iter(sources.values()))
    converter: Any = copy.deepcopy(next(each for each in names.converters if pattern in each.source_patterns))
    for name in sorted(sources, key=dot_natural_key):
        tensor = stored.take(name, stored.shape(name), types=_types(names.blanks[first]))
        converter.add_tensor(first, name, sources[name], tensor)
    try:
        converted = converter.convert(first, model=names.skeleton, config=names.skeleton.config)
    except Exception as error:  # transformers' conversions fail in many ways
        stored.refuse(min(sources), f"and the tensors like it do not make {first} ({brief(error)})")
    return {name: each[0] if isinstance(each, list) else each for name, each in converted.items()}


def _types(target: Tensor) -> tuple[torch.dtype, ...]:
    return FLOATS if target.is_floating_point() else INTEGERS


def _fill_tied(target: Tensor, names: list[str], stored: Stored) -> None:
    """Fill a parameter from any of its names. Where several are stored, they must be equal."""
    first, *others = [name for name in names if name in stored] or names
    target.copy_(stored.take(first, target.shape, types=_types(target)))
    for name in others:
        if not stored.take(name, target.shape, types=_types(target)).to(target).equal(target):
            stored.refuse(
                name, f"differs from {first}, but the config ties them; set tie_word_embeddings to false to use it"
            )
