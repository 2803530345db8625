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
from relight.engine.kv.store import KVStore
from relight.engine.step import Copy

logger = logging.getLogger(__name__)

SLAB_BYTES = 64 * 2**20  # memory is taken, and pages are gathered for saving, this much at a time
SPARE_BYTES = 2**30  # the tier does not grow into the machine's last memory


class HostStore:
    """Host pages 1 to `num_pages`, each the size of a page of the device's store."""

    def __init__(self, store: KVStore, max_pages: int = 0, free_memory: Callable[[], int] = lambda: 0) -> None:
        self._device_pages = store.as_pages()
        self._page_bytes = self._device_pages[0].nbytes
        self._max_pages = max_pages
        self._free_memory = free_memory
        self._pages: list[Tensor] = []
        self._pages_per_slab = max(SLAB_BYTES // self._page_bytes, 1)
        # A new thread would start on the first GPU, and take memory there.
        self._pinner = ThreadPoolExecutor(1, "relight-pinner", torch.cuda.set_device, (store.buffer.device,))
        self._pinning: Future[None] | None = None
        self._save_stream = torch.cuda.Stream(priority=-1) if store.buffer.is_cuda else None
        self._is_saving = False

    @property
    def num_pages(self) -> int:
        return len(self._pages)

    def grow(self, num_wanted: int) -> None:
        """Take memory for `num_wanted` pages. Pinning is slow, so on a GPU a thread does it, and they come later."""
        if min(num_wanted, self._max_pages) <= self.num_pages:
            return
        if not self._save_stream:
            self._add_slabs(num_wanted)
        elif not self._pinning or self._pinning.done():
            if self._pinning:
                self._pinning.result()
            self._pinning = self._pinner.submit(self._add_slabs, num_wanted)

    def wait_for(self, page: int) -> None:
        """Wait until there is such a page. Rank 0 counts on a worker's pages as soon as it has them itself."""
        while self.num_pages < page:
            if self._max_pages < page:
                raise OSError("the machine has no more memory for swap space; lower --swap-space")
            self.grow(page)
            if self._pinning:
                self._pinning.result()

    def copy(self, copies: list[Copy], *, will_save_ahead: bool) -> None:
        """Queue a step's copies, ahead of its forward pass."""
        if self._save_stream and self._is_saving:  # this step may overwrite or restore what the last one saved
            torch.cuda.current_stream().wait_stream(self._save_stream)
        self._is_saving = will_save_ahead
        for kind, source, target in copies:
            origin = self._pages[source - 1] if kind == "restore" else self._device_pages[source]
            goal = self._pages[target - 1] if kind == "save" else self._device_pages[target]
            goal.copy_(origin, non_blocking=True)
        if self._save_stream and will_save_ahead:
            self._save_stream.wait_stream(torch.cuda.current_stream())

    def save_ahead(self, saves: list[Copy]) -> None:
        """Save pages beside a step's forward pass. That is queued first, so the device does not wait for this."""
        if not saves:
            return
        with torch.cuda.stream(self._save_stream) if self._save_stream else contextlib.nullcontext():
            # Each gather has to wait for a gap between the step's kernels, so it takes many pages at once.
            [sources] = upload(self._device_pages.device, np.array([save.source for save in saves]))
            gathers = (self._device_pages.index_select(0, some) for some in sources.split(self._pages_per_slab))
            for save, gathered in zip(saves, itertools.chain.from_iterable(gathers), strict=True):
                self._pages[save.target - 1].copy_(gathered, non_blocking=True)

    def _add_slabs(self, num_wanted: int) -> None:
        while self.num_pages < min(num_wanted, self._max_pages):
            count = min(self._pages_per_slab, self._max_pages - self.num_pages)
            size = count * self._page_bytes
            slab = _take(size, pin=bool(self._save_stream)) if self._free_memory() > size + SPARE_BYTES else None
            if slab is None:
                taken = self.num_pages * self._page_bytes / 2**30
                logger.warning("swap space stops growing at %.2f GiB: the machine has no more to give", taken)
                self._max_pages = self.num_pages
                return
            self._pages += slab.view(torch.int64).view(count, *self._device_pages.shape[1:]).unbind()


def _take(size: int, *, pin: bool) -> Tensor | None:
    """Return `size` bytes of host memory, or None if the system gives no more."""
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
