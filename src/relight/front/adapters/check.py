"""Checks every tensor of an adapter against the model, so that no engine can fail to load it."""

from torch import Tensor

from relight.core.errors import StartupError
from relight.core.lora import Adapter
from relight.core.model import ModelSpec
from relight.front.adapters.config import MERGE, AdapterConfig
from relight.models import weights
from relight.models.loading.adapter import FACTOR, StoredAdapter, Update, adaptable_layers
from relight.models.loading.stored import Stored
from relight.ops import reference


class AdapterChecker:
    def __init__(self, spec: ModelSpec) -> None:
        if spec.fallback:
            raise StartupError(f"LoRA cannot be used with {spec.architecture} while it runs through transformers")
        self._model = weights.build(spec, reference)

    def check(self, adapter: Adapter, config: AdapterConfig) -> int:
        """Return the adapter's highest rank, or raise a `StartupError` that names what is wrong with it."""
        file, layers = StoredAdapter(adapter, self._model), adaptable_layers(self._model)
        ranks = [
            _check_update(update, config)
            for path, layer in layers.items()
            for update in file.take(path, layer)
            if update
        ]
        for name in file.stored:
            _check_left_over(file.stored, name)
        if not ranks:
            raise StartupError("it has no matrix for any projection of this model")
        return max(ranks)


def _check_update(update: Update, config: AdapterConfig) -> int:
    rank, name = len(update.a), update.peft_name
    if rank != config.rank_of(name):
        raise StartupError(f"{name} has rank {rank}, but the adapter's config says {config.rank_of(name)}")
    if not (update.a.isfinite().all() and (update.b.float() * update.scale).isfinite().all()):
        raise StartupError(f"{name} has values that are not finite; its training has diverged, or the file is damaged")
    return rank


def _check_left_over(stored: Stored, name: str) -> None:
    """Refuse a tensor that no layer has taken, unless it belongs to an update that is zero.

    Training on text alone leaves such updates in a vision tower, whose projections have the usual names.
    """
    factor = FACTOR.fullmatch(name)
    b = stored.peek(b_name) if factor and (b_name := f"{factor[1]}.lora_B.weight") in stored else None
    if isinstance(b, Tensor) and not b.any():
        return
    spelled = stored.spelling(name)
    if name.startswith("tower."):
        raise StartupError(f"it adapts the vision tower ({spelled}); serve with --language-model-only, or {MERGE}")
    if name.endswith(".bias"):
        raise StartupError(f"it has trained biases ({spelled}), which Relight does not apply; {MERGE}")
    if ".experts." in name:
        raise StartupError(f"it adapts experts ({spelled}), which Relight does not apply; {MERGE}")
    if "embed" in name or name.startswith(("lm_head.", "pooler.")):
        raise StartupError(f"it adapts the embeddings or the head ({spelled}), which Relight does not apply; {MERGE}")
    raise StartupError(f"it has {spelled}, which is no matrix of LoRA's for this model; is it made for another one?")
