"""A rank's weights, memory plan and cache: loaded, or mapped from a keeper."""

from torch import Tensor

from relight.core.errors import concerning_the_draft
from relight.core.messages import Kept, Plan
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.engine.kv.layout import CacheLayout
from relight.engine.kv.store import KVStore, blank_buffer
from relight.engine.shared_memory import shared_memory
from relight.engine.startup.device import Platform
from relight.engine.startup.model import blank_models
from relight.engine.startup.plan import make_plan
from relight.models.weights import materialize


class RankMemory:
    def __init__(
        self,
        options: EngineOptions,
        spec: ModelSpec,
        platform: Platform,
        notices: list[str],
        kept: Kept | None = None,
        *,
        to_share: bool = False,  # as a keeper
    ) -> None:
        self._is_keeper = to_share
        self._kept, self._device, self._shares = kept, platform.device, to_share or kept is not None
        self.blanks = blank_models(
            options, spec, platform, kept.storages if kept else None, platform.rendezvous.seat.rank
        )
        self.models = [blank.model for blank in self.blanks]
        self.shared = shared_memory(platform.device, kept.handles if kept else None)
        self.notices = kept.notices if kept else notices
        layout = CacheLayout(self.models[0].shard, platform.block_size, platform.itemsizes)
        self.plan = self._map(kept) if kept else self._load(options, platform, layout)
        self._shares |= platform.rendezvous.seat.role == "prefill"  # decode engines map its cache
        [buffer] = self._allocate([blank_buffer(layout, self.plan.num_pages, platform.cache_dtype)])
        self.store = KVStore(layout, buffer, platform.dtype)
        if self.shared.export_error:
            self.notices.append(f"KV is handed over by TCP, which is far slower, because {self.shared.export_error}")

    def weights_intact(self) -> bool:
        return not self._kept or self.shared.checksum() == self._kept.checksum

    def _map(self, kept: Kept) -> Plan:
        for blank in self.blanks:
            blank.attach(self._allocate)
        return kept.plan

    def _load(self, options: EngineOptions, platform: Platform, layout: CacheLayout) -> Plan:
        self.blanks[0].load(self._allocate)
        for draft in self.blanks[1:]:
            with concerning_the_draft(options.speculative_model):
                draft.load(self._allocate)
        rules = [rule for blank in self.blanks if blank.quantization for rule in blank.quantization.rules]
        if not platform.fp8_gemms and any(rule.scheme and rule.scheme.activations for rule in rules):
            self.notices.append(
                "only the weights are rounded to FP8: activations need a GPU of compute capability 8.9 or more"
            )
        return make_plan(options, platform, self.models, layout, self.shared.nbytes, self.notices)

    def _allocate(self, blanks: list[Tensor]) -> list[Tensor]:
        if not self._shares:
            return [materialize(blank, self._device) for blank in blanks]
        tensors = self.shared.allocate(blanks)
        if self._is_keeper and self.shared.export_error:
            raise self.shared.export_error
        return tensors
