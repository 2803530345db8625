"""Reads the matrices of an adapter that PEFT saved, under the model's names for the modules."""

import re
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from relight.core.lora import Adapter
from relight.core.pinned import verify
from relight.models import weights
from relight.models.base import CausalLM
from relight.models.layers.experts import ExpertWeights
from relight.models.layers.linear import Linear, ParallelLMHead
from relight.models.loading.stored import Stored

PREFIX = "base_model.model."  # what PEFT's wrappers put before each name
FACTOR = re.compile(r"(.+)\.lora_[AB]\.weight")


class Update(NamedTuple):
    """What an adapter adds to one stored matrix: `scale * b @ a`."""

    a: Tensor  # [rank, in_features]
    b: Tensor  # [out_features, rank]
    scale: float
    peft_name: str  # of the module


def adaptable_layers(model: CausalLM) -> dict[str, Linear]:
    """Return the layers to which adapters are applied, by their paths."""
    linears = ((path, module) for path, module in model.named_modules() if isinstance(module, Linear))
    return {
        path: layer
        for path, layer in linears
        if not isinstance(layer, ExpertWeights | ParallelLMHead) and not path.startswith("tower.")
    }


class StoredAdapter:
    """An adapter's file. `stored` has the tensors that have not been taken yet."""

    def __init__(self, adapter: Adapter, model: CausalLM) -> None:
        file, self._scaling = Path(adapter.file.path), adapter.scaling
        sources = {file: verify(adapter.file).path}
        self.stored = Stored([file], lambda name: weights.rename(model, name.removeprefix(PREFIX)), sources)

    def take(self, path: str, layer: Linear) -> list[Update | None]:
        """Return the update of each of a layer's stored matrices, or None for one that the adapter leaves alone."""
        sizes = zip(layer.stored_modules(path), layer.stored_out_features, strict=True)
        return [self._take(module, layer.stored_in_features, size) for module, size in sizes]

    def _take(self, module: str, in_features: int, out_features: int) -> Update | None:
        stored, a_name, b_name = self.stored, f"{module}.lora_A.weight", f"{module}.lora_B.weight"
        if a_name not in stored:
            return None
        peft_name = stored.spelling(a_name).removeprefix(PREFIX).removesuffix(".lora_A.weight")
        shape = stored.shape(a_name)
        rank = max(shape[0], 1) if shape else 1  # so that `take` refuses a scalar, and a matrix without rows
        a, b = stored.take(a_name, (rank, in_features)), stored.take(b_name, (out_features, rank))
        return Update(a, b, self._scaling.of(peft_name, rank), peft_name)
