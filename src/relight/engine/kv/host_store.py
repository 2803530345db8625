"""The host tier's memory, and the copies to and from it."""

import contextlib
import ctypes
import itertools
import logging
import mmap
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from relight.engine.copies import upload
from relight.engine.step import Copy

logger = logging.getLogger(__name__)

SLAB_BYTES = 64 * 2**20  # memory is taken, and blocks are gathered for saving, this much at a time
SPARE_BYTES = 2**30  # the tier does not grow into the machine's last memory


class HostStore:
    """Slots 1 to `num_slots`, each of which holds one block of every layer of every cache."""

    def __init__(self, caches: list[Tensor], max_slots: int = 0, free_memory: Callable[[], int] = lambda: 0) -> None:
        self._caches = [_by_block(cache) for cache in caches]
        self._slot_bytes = sum(blocks[0].nbytes for blocks in self._caches)
        self._max_slots = max_slots
        self._free_memory = free_memory
        self._slots: list[tuple[Tensor, ...]] = []  # a part for each cache
        self._slots_per_slab = max(SLAB_BYTES // self._slot_bytes, 1)
        # A new thread would start on the first GPU, and take memory there.
        self._pinner = ThreadPoolExecutor(1, "relight-pinner", torch.cuda.set_device, (caches[0].device,))
        self._pinning: Future[None] | None = None
        self._saver = torch.cuda.Stream(priority=-1) if caches[0].is_cuda else None
        self._saving = False

    @property
    def num_slots(self) -> int:
        return len(self._slots)

    def grow(self, wanted: int) -> None:
        """Take memory for `wanted` slots. Pinning is slow, so on a GPU it goes on in a thread, and slots come later."""
        if min(wanted, self._max_slots) <= self.num_slots:
            return
        if not self._saver:
            self._add_slabs(wanted)
        elif not self._pinning or self._pinning.done():
            if self._pinning:
                self._pinning.result()
            self._pinning = self._pinner.submit(self._add_slabs, wanted)

    def wait_for(self, slot: int) -> None:
        """For a follower, whose slots rank 0 counts on as soon as it has them itself."""
        while self.num_slots < slot:
            if self._max_slots < slot:
                raise OSError("the machine has no more memory for swap space; lower --swap-space")
            self.grow(slot)
            if self._pinning:
                self._pinning.result()

    def copy(self, copies: list[Copy], *, before_saving: bool) -> None:
        """Queue a step's copies before its work."""
        if self._saver and self._saving:  # this step may overwrite or restore what the last one saved
            torch.cuda.current_stream().wait_stream(self._saver)
        self._saving = before_saving
        for kind, source, target in copies:
            for part, blocks in enumerate(self._caches):
                origin = self._slots[source - 1][part] if kind == "restore" else blocks[source]
                (self._slots[target - 1][part] if kind == "save" else blocks[target]).copy_(origin, non_blocking=True)
        if self._saver and before_saving:
            self._saver.wait_stream(torch.cuda.current_stream())

    def save(self, pairs: list[tuple[int, int]]) -> None:
        """Save blocks to slots beside the step's work. That is queued first, so the device does not wait for this."""
        if not pairs:
            return
        with torch.cuda.stream(self._saver) if self._saver else contextlib.nullcontext():
            # Each gather has to wait for a gap between the step's kernels, so it takes many blocks at once.
            [sources] = upload(self._caches[0].device, np.array([block for block, _ in pairs]))
            for part, blocks in enumerate(self._caches):
                gathers = (blocks.index_select(0, some) for some in sources.split(self._slots_per_slab))
                for (_, slot), gathered in zip(pairs, itertools.chain.from_iterable(gathers), strict=True):
                    self._slots[slot - 1][part].copy_(gathered, non_blocking=True)

    def _add_slabs(self, wanted: int) -> None:
        while self.num_slots < min(wanted, self._max_slots):
            count = min(self._slots_per_slab, self._max_slots - self.num_slots)
            size = count * self._slot_bytes
            slab = _take(size, pin=bool(self._saver)) if self._free_memory() > size + SPARE_BYTES else None
            if slab is None:
                taken = self.num_slots * self._slot_bytes / 2**30
                logger.warning("swap space stops growing at %.2f GiB: the machine has no more to give", taken)
                self._max_slots = self.num_slots
                return
            shares = zip(slab.split([count * blocks[0].nbytes for blocks in self._caches]), self._caches, strict=True)
            parts = (share.view(blocks.dtype).view(count, *blocks.shape[1:]).unbind() for share, blocks in shares)
            self._slots += list(zip(*parts, strict=True))


def _by_block(cache: Tensor) -> Tensor:
    """As 64-bit words, so that torch's copy kernels have fewer elements to move."""
    words = cache.flatten(3).flatten(0, 1)
    return (words.view(torch.int64) if words[0, 0].nbytes % 8 == 0 else words).transpose(0, 1)


def _take(size: int, *, pin: bool) -> Tensor | None:
    """Bytes of host memory, or None if the system gives no more."""
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError:
        return None
    slab = torch.frombuffer(pages, dtype=torch.uint8)
    if pin:
        # Huge pages are quick to pin, and quick to give back when a dead engine is reaped. They are touched first,
        # because the driver makes every launch wait while it pins.
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        ctypes.memset(slab.data_ptr(), 0, size)
        runtime = torch.cuda.cudart()
        if int(runtime.cudaHostRegister(slab.data_ptr(), size, 0)):
            return None
        weakref.finalize(pages, runtime.cudaHostUnregister, slab.data_ptr())
    return slab
