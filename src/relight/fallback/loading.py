"""Fills a `TransformersLM` from a checkpoint. Anything missing, unknown, repeated or misshapen is refused.

transformers' own tables say how a checkpoint's tensors become the model's: most are renamed, and some are converted,
as when experts are stacked.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from relight.core.errors import brief
from relight.fallback.experts import RoutedExperts
from relight.fallback.layers import HostedLinear
from relight.fallback.model import TransformersLM
from relight.fallback.skeleton import build_skeleton
from relight.models.loading.checkpoint import CACHE_SCALES
from relight.models.loading.linears import fill_linear
from relight.models.loading.stored import FLOATS, Stored

INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool
OLD_CONSTANTS = r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$"  # early releases of transformers saved them


class Loader:
    """Give `rename` to the `Stored` that `fill` then gets.

    A checkpoint's scales for an FP8 cache are left out. With an `fp8_cache` they are refused, since none is applied.
    """

    def __init__(self, model: TransformersLM, *, fp8_cache: bool) -> None:
        plan = model.plan
        self._model = model
        # Conversions look at the shapes of the model as transformers makes it.
        self._skeleton = skeleton = build_skeleton(
            model.spec.folder, plan.stored_config, plan.runs_remote_code, model.dtype
        )
        self._blanks = dict(skeleton.named_parameters(remove_duplicate=False))
        transforms = get_model_conversion_mapping(skeleton)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._left_out = {*plan.unused, *(name for name, _ in skeleton.named_buffers(remove_duplicate=False))}
        ignored = [OLD_CONSTANTS, *(skeleton._keys_to_ignore_on_load_unexpected or ())]
        if not fp8_cache:
            ignored += [rf"\.{re.escape(name)}$" for pair in CACHE_SCALES for name in pair]
        self._ignored = re.compile("|".join(ignored))
        self._sources: dict[str, dict[str, str]] = defaultdict(dict)  # by a conversion's first result: their patterns

    def rename(self, stored: str) -> str | None:
        """Return the model's name for a tensor, a name of its own for one to convert, or None for one not used."""
        prefix = self._skeleton.base_model_prefix
        name, pattern = rename_source_key(stored, self._renamings, self._converters, prefix, self._blanks)
        if name not in self._blanks and stored in self._blanks:
            name, pattern = stored, None
        if name in self._left_out or (name not in self._blanks and self._ignored.search(name)):
            return None
        if pattern is None or name not in self._blanks:
            return name if pattern is None else stored
        self._sources[name][stored] = pattern
        return stored

    def fill(self, stored: Stored) -> None:
        """Copy every tensor into the model, which must have its memory."""
        targets, filled = dict(self._targets()), set()
        for first, sources in self._sources.items():
            for name, tensor in self._convert(first, sources, stored).items():
                if name in self._left_out:
                    continue
                if name not in targets or name in filled or tensor.shape != targets[name].shape:
                    stored.refuse(
                        min(sources), f"becomes {name} of shape {list(tensor.shape)}, which the config does not imply"
                    )
                targets[name].copy_(tensor)
                filled.add(name)
        aliases = defaultdict(list)
        for name in targets:
            aliases[self._blanks[name]].append(name)
        for names in aliases.values():
            source = next((name for name in names if name in filled), names[0])
            if source not in filled:
                _fill_tied(targets[source], names, stored)
            for name in names:
                if not targets[name].is_set_to(targets[source]):
                    targets[name].copy_(targets[source])
        for path, module in self._model.named_modules():
            if isinstance(module, HostedLinear) and module.quantized:
                fill_linear(module, path, stored)
        stored.check_all_taken()

    def _targets(self) -> Iterator[tuple[str, Tensor]]:
        """Yield, by transformers' names and in its shapes, views of the dense parameters' memory."""
        for path, module in self._model.named_modules(remove_duplicate=False):
            if not isinstance(module, HostedLinear):
                if not any(part == "quantized" for part in path.split(".")):
                    for name, parameter in module.named_parameters(path, recurse=False, remove_duplicate=False):
                        yield name, module.as_stored(parameter) if isinstance(module, RoutedExperts) else parameter
            elif not module.quantized:
                for kind, parameter in module.named_parameters():
                    parts = parameter.split_with_sizes(module.stored_out_features)
                    for name, part in zip(module.stored_modules(path), parts, strict=True):
                        yield f"{name}.{kind}", part.t() if module.transposed else part

    def _convert(self, first: str, sources: dict[str, str], stored: Stored) -> dict[str, Tensor]:
        pattern = next(iter(sources.values()))
        converter: Any = copy.deepcopy(next(each for each in self._converters if pattern in each.source_patterns))
        for name in sorted(sources, key=dot_natural_key):
            shape = getattr(stored.peek(name), "shape", ())
            converter.add_tensor(
                first, name, sources[name], stored.take(name, shape, types=_types(self._blanks[first]))
            )
        try:
            converted = converter.convert(first, model=self._skeleton, config=self._skeleton.config)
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
