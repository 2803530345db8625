"""A model of transformers' on its way to the device."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from relight.core.model import ModelSpec
from relight.core.shard import Shard
from relight.engine.startup.model import Allocate, BlankModel
from relight.fallback import loading
from relight.fallback.experts import RoutedExperts
from relight.fallback.layers import HostedLinear
from relight.fallback.model import TransformersLM
from relight.fallback.names import TensorNames
from relight.models.loading.stored import Stored
from relight.models.warm_up import row_counts


class BlankFallback(BlankModel):
    model: TransformersLM

    def attach(self, allocate: Allocate) -> None:
        super().attach(allocate)
        self.model.place_stand_ins()

    def warm_up(self, max_tokens: int, logit_rows: int) -> None:
        super().warm_up(max_tokens, logit_rows)
        kinds = {(each.top_k, *(weight.shape for weight in each.parameters())): each for each in self._mixtures()}
        for experts in kinds.values():
            for rows in row_counts(max_tokens):
                x = torch.zeros(rows, experts.hidden_size, dtype=self.model.dtype, device=self.model.device)
                choices = x.new_zeros(rows, experts.top_k)
                experts(x, choices, choices)

    def _mixtures(self) -> list[RoutedExperts]:
        return [module for module in self.model.modules() if isinstance(module, RoutedExperts)]

    def _build(self, spec: ModelSpec, shard: Shard) -> TransformersLM:
        return TransformersLM(spec, self._platform.ops, self._platform.dtype)

    def _count_active(self, size: Callable[[Tensor], int]) -> int:
        idle = sum(
            size(weight[0]) * (experts.num_experts - experts.top_k)
            for experts in self._mixtures()
            for weight in experts.parameters()
        )
        return sum(map(size, self._whole.parameters())) - idle

    def _open(self, files: list[Path], sources: dict[Path, str]) -> Stored:
        self._names = TensorNames(self.model.spec, self.model.dtype, fp8_cache=self._platform.fp8_cache)
        return Stored(files, self._names.rename, sources)

    def _settle(self) -> None:
        """Quantize. The parameters have their types from transformers already."""
        for path, module in list(self.model.named_modules()):
            if isinstance(module, HostedLinear) and path in self.storage.schemes:
                module.quantize(self.storage.schemes[path])

    def _fill(self, stored: Stored) -> None:
        loading.fill(self.model, self._names, stored)

    def _fill_randomly(self) -> None:
        super()._fill_randomly()
        for path, norm in self.model.plan.norms.items():
            self.model.get_parameter(f"{path}.weight").fill_(norm.kind != "rms_offset")
