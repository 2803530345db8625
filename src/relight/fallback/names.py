"""What a checkpoint's tensors are called in transformers' model.

transformers' own tables say so: most tensors are renamed, and some are converted, as when experts are stacked.
"""

import re
from collections import defaultdict

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from relight.core.errors import StartupError
from relight.core.model import ModelSpec
from relight.fallback.skeleton import build_skeleton
from relight.models.loading.checkpoint import CACHE_SCALES

# Early releases of transformers saved these constants.
OLD_CONSTANTS = r"(rotary_emb\.(inv_freq|cos_cached|sin_cached)|\.masked_bias|decoder\.version)$"


class TensorNames:
    """A checkpoint's scales for an FP8 cache are left out. With an `fp8_cache` they are refused, as none is applied."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, *, fp8_cache: bool) -> None:
        plan = spec.fallback
        assert plan is not None
        # Conversions look at the shapes of the model as transformers makes it.
        self.skeleton = skeleton = build_skeleton(spec.folder, plan.stored_config, plan.runs_remote_code, dtype)
        self.blanks = dict(skeleton.named_parameters(remove_duplicate=False))
        transforms = get_model_conversion_mapping(skeleton)
        self.converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self.left_out = {*plan.unused, *(name for name, _ in skeleton.named_buffers(remove_duplicate=False))}
        # For a conversion's first result, the tensors that `rename` has found it to take, with their patterns.
        self.sources: dict[str, dict[str, str]] = defaultdict(dict)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        ignored = [OLD_CONSTANTS, *(skeleton._keys_to_ignore_on_load_unexpected or ())]
        if not fp8_cache:
            ignored += [rf"\.{re.escape(name)}$" for pair in CACHE_SCALES for name in pair]
        self._ignored = re.compile("|".join(ignored))

    def rename(self, stored: str) -> str | None:
        """Return the model's name for a tensor, a name of its own for one to convert, or None for one not used."""
        prefix = self.skeleton.base_model_prefix
        name, pattern = rename_source_key(stored, self._renamings, self.converters, prefix, self.blanks)
        if name not in self.blanks and stored in self.blanks:
            name, pattern = stored, None
        if name in self.left_out:
            return None
        if name not in self.blanks:
            is_part_of_unused = f"{name.rpartition('.')[0]}.weight" in self.left_out  # a quantized layer's scales
            if is_part_of_unused or self._ignored.search(name):
                return None
            return name if pattern is None else stored
        if pattern is None:
            return name
        self.sources[name][stored] = pattern
        return stored


def check_index(spec: ModelSpec, indexed: list[str]) -> None:
    """Refuse a dense checkpoint whose index names tensors that loading would not take."""
    names = TensorNames(spec, torch.bfloat16, fp8_cache=False)
    renamed = {stored: names.rename(stored) for stored in indexed}
    known = {None, *names.blanks, *(stored for sources in names.sources.values() for stored in sources)}
    if unknown := sorted(stored for stored, name in renamed.items() if name not in known):
        more = f" and {len(unknown) - 3} more" if len(unknown) > 3 else ""
        raise StartupError(
            f"the checkpoint in {spec.folder} does not match its config: its index names tensors that transformers' "
            f"{spec.architecture} lacks: {', '.join(unknown[:3])}{more}"
        )
