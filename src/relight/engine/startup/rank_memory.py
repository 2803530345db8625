"""A rank's weights, memory plan and cache: its own, or mapped from a keeper."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from relight.core.errors import concerning_the_draft
from relight.core.messages import Kept, KeptWeights, Plan
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.core.quantization import Storage
from relight.engine.kv.checksums import PageChecksums, blank_table
from relight.engine.kv.headers import HEADER_BYTES, Headers, HeaderTable
from relight.engine.kv.host_memory import HostMemory, MappedMemory
from relight.engine.kv.layout import CacheLayout
from relight.engine.kv.slab_server import ServedMemory, offer_slabs
from relight.engine.kv.store import KVStore, blank_buffer
from relight.engine.shared_memory import SharedHostMemory, SharedMemory, shared_memory
from relight.engine.startup.device import Platform
from relight.engine.startup.model import Allocate, BlankModel, rounding_notices
from relight.engine.startup.plan import make_plan
from relight.models.heads.base import DraftHead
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
        is_keeper: bool = False,
    ) -> None:
        self._options, self._platform, self._is_keeper = options, platform, is_keeper
        self._kept_weights = weights = kept.weights if kept else None
        seat = platform.rendezvous.seat
        self.blanks = blank_models(options, spec, platform, weights.storages if weights else None, seat.rank)
        self.models = [blank.model for blank in self.blanks]
        self.notices = kept.notices if kept else notices
        self.weights = shared_memory(platform.device, weights.handles if weights else None)
        self.cache = shared_memory(platform.device, kept.cache if kept else None)
        self._host = SharedHostMemory(kept.host if kept else None)
        layout = CacheLayout(self.models[0].shard, platform.block_size, platform.itemsizes)
        unloaded_bytes = self._get_weights()
        if isinstance(self.models[-1], DraftHead):
            self.models[-1].bind(self.models[0])
        self.plan = kept.plan if kept else self._make_plan(layout, unloaded_bytes)

        outlives_engines = is_keeper or kept is not None
        is_shared = outlives_engines or seat.role == "prefill"  # Decode engines map a prefill engine's cache.
        allocate = self._allocator(self.cache if is_shared else None)
        [buffer] = allocate([blank_buffer(layout, self.plan.num_pages, platform.cache_dtype)])
        self.store = KVStore(layout, buffer, platform.dtype)
        if self.cache.export_error:
            self.notices.append(f"KV is handed over by TCP, which is far slower, because {self.cache.export_error}")
        self.checksums: PageChecksums | None = None
        self.headers: Headers | None = None
        self.host_memory: HostMemory | None = None
        self._slab_socket = kept.slab_socket if kept else ""
        if outlives_engines:
            self._get_checksums_and_headers(layout)
            self.host_memory = self._get_host_memory(self.plan.num_host_pages * layout.page_bytes)

    @property
    def shared_device_bytes(self) -> int:
        """What it holds of a GPU beside torch's allocator."""
        return self.weights.nbytes + self.cache.nbytes if self._platform.device.type == "cuda" else 0

    def describe_for_engines(self) -> Kept:
        storages = [blank.storage for blank in self.blanks]
        handles = self.weights.handles
        weights = KeptWeights(handles, storages, int(self.weights.checksum())) if handles else None
        return Kept(weights, self.cache.handles, self._host.handles, self.plan, self.notices, self._slab_socket)

    def check_weights(self) -> Callable[[], bool]:
        """Queue the checksum of a keeper's weights. Return a function that waits for it and says if it is right."""
        if not self._kept_weights:
            return lambda: True
        actual, expected = self.weights.checksum(), self._kept_weights.checksum
        return lambda: int(actual) == expected

    def _get_weights(self) -> int:
        """Map the weights or load them. Return their size if this is a keeper that leaves them to its engines."""
        blanks = self.blanks
        if self._kept_weights:
            for blank in blanks:
                blank.attach(self._allocator(self.weights))
        # The CPU's packed layouts cannot be shared. With mostly those, a keeper's copy would cost more than it saves.
        elif self._is_keeper and 2 * blanks[0].bytes_to_pack > blanks[0].weight_bytes:
            return sum(blank.check_fit() for blank in blanks)
        else:
            allocate = self._allocator(self.weights if self._is_keeper else None)
            blanks[0].load(allocate)
            for draft in blanks[1:]:
                with concerning_the_draft(self._options.speculative_model):
                    draft.load(allocate)
        for blank in () if self._is_keeper else blanks:
            blank.pack()
        return 0

    def _make_plan(self, layout: CacheLayout, unloaded_bytes: int) -> Plan:
        self.notices += rounding_notices(self.blanks, self._platform)
        sizes = {"kept_bytes": self.weights.nbytes, "unloaded_bytes": unloaded_bytes}
        return make_plan(self._options, self._platform, self.models, layout, self.notices, **sizes)

    def _get_checksums_and_headers(self, layout: CacheLayout) -> None:
        """Allocate or map the checksums and the headers of both tiers."""
        num_pages, num_host_pages = self.plan.num_pages, self.plan.num_host_pages
        [table] = self._allocator(self.cache)([blank_table(layout, num_pages, num_host_pages)])
        self.checksums = PageChecksums(self.store, table, self._platform.ops)
        if self._is_keeper:
            self.checksums.clear()
        allocate, blank = self._allocator(self._host), functools.partial(torch.empty, device="meta")
        tables = []
        for count in 1 + num_pages, 1 + num_host_pages:
            headers = blank(count, layout.config.spans_per_block, HEADER_BYTES, dtype=torch.uint8)
            tables.append(HeaderTable(*(each.numpy() for each in allocate([headers, blank(count, dtype=torch.int64)]))))
        self.headers = Headers(*tables)

    def _get_host_memory(self, size: int) -> HostMemory:
        device = self._platform.device
        if self._is_keeper and device.type == "cuda" and size:
            self._slab_socket = offer_slabs(device, size, self.notices)
        if self._slab_socket:
            return ServedMemory(device, self._slab_socket)
        [mapped] = self._allocator(self._host)([torch.empty(size, dtype=torch.uint8, device="meta")])
        return MappedMemory(device, mapped)

    def _allocator(self, memory: SharedMemory | None) -> Allocate:
        def allocate(blanks: list[Tensor]) -> list[Tensor]:
            if memory is None:
                return [materialize(blank, self._platform.device) for blank in blanks]
            tensors = memory.allocate(blanks)
            if self._is_keeper and memory.export_error:
                raise memory.export_error
            return tensors

        return allocate


def blank_models(
    options: EngineOptions, spec: ModelSpec, platform: Platform, storages: list[Storage] | None = None, rank: int = 0
) -> list[BlankModel]:
    """Return the model, and then any drafter: this rank's shard of a head, or on rank 0 a whole draft model."""
    blanks = [_blank_class(spec)(options, spec, platform, storages[0] if storages else None, rank)]
    storage = storages[1] if storages and len(storages) > 1 else None
    with concerning_the_draft(options.speculative_model):
        if head := spec.draft_head:
            blanks.append(BlankModel(options.for_head(), head, platform, storage, rank, blanks[0].model.groups))
        elif rank == 0 and spec.draft and (draft_options := options.for_draft()):
            blanks.append(_blank_class(spec.draft)(draft_options, spec.draft, platform, storage))
    return blanks


def _blank_class(spec: ModelSpec) -> type[BlankModel]:
    if spec.fallback:
        from relight.engine.startup.fallback_model import BlankFallback  # importing transformers takes seconds

        return BlankFallback
    return BlankModel
