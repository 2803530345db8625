"""The host tier's memory, and the copies to and from it."""

import contextlib
import functools
import itertools
import logging
import mmap
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relight.engine.copies import upload
from relight.engine.kv.adoption import Verified
from relight.engine.kv.store import KVStore
from relight.engine.step import Copy

logger = logging.getLogger(__name__)

SLAB_BYTES = 64 * 2**20  # memory is taken, and pages are gathered for saving, this much at a time
SPARE_BYTES = 2**30  # the tier does not grow into the machine's last memory


class HostStore:
    """Host pages 1 to `num_pages`, each the size of a page of the device's store.

    `kept` is a keeper's memory for all `max_pages`, as [pages, bytes]. Without it, the memory is this process's.
    """

    def __init__(
        self, store: KVStore, max_pages: int = 0, free_memory: Callable[[], int] = lambda: 0, kept: Tensor | None = None
    ) -> None:
        self._kept = kept
        self._device_pages = store.as_pages()
        self._page_bytes = self._device_pages[0].nbytes
        self._max_pages = max_pages
        self._free_memory = free_memory
        self._pages: list[Tensor] = []
        self._pages_per_slab = max(SLAB_BYTES // self._page_bytes, 1)
        # A new thread would start on the first GPU, and take memory there.
        enter_device = functools.partial(torch.cuda.set_device, store.buffer.device) if store.buffer.is_cuda else None
        self._pinner = ThreadPoolExecutor(1, "relight-pinner", enter_device)
        self._pinning: Future[Any] | None = None
        self._save_stream = torch.cuda.Stream(priority=-1) if store.buffer.is_cuda else None
        self._is_saving = False

    @property
    def num_pages(self) -> int:
        return len(self._pages)

    def grow(self, num_wanted: int) -> None:
        """Take memory for `num_wanted` pages. Pinning is slow, so on a GPU a thread does it, and they come later."""
        if min(num_wanted, self._max_pages) <= self.num_pages or (self._pinning and not self._pinning.done()):
            return
        if self._pinning:
            self._pinning.result()
        if self._save_stream:
            self._pinning = self._pinner.submit(self._add_slabs, num_wanted)
        else:
            self._add_slabs(num_wanted)

    def inherit(self, verify: Callable[[Tensor], Verified]) -> Future[Verified]:
        """Check the pages that an earlier engine left, and take the memory that they lie in. A thread does both."""
        assert self._kept is not None, "only a keeper's memory outlives an engine"
        pages = self._as_pages(self._kept)

        @torch.inference_mode()
        def check() -> Verified:
            verified = verify(pages)
            self._add_slabs(int(verified.pages.max(initial=0)), is_in_use=True)
            return Verified(*(column[verified.pages <= self.num_pages] for column in verified))

        self._pinning = checked = self._pinner.submit(check)
        return checked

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

    def _add_slabs(self, num_wanted: int, *, is_in_use: bool = False) -> None:
        while self.num_pages < min(num_wanted, self._max_pages):
            count = min(self._pages_per_slab, self._max_pages - self.num_pages)
            has_room = is_in_use or self._free_memory() > count * self._page_bytes + SPARE_BYTES
            slab = self._take(count) if has_room else None
            if slab is None:
                taken = self.num_pages * self._page_bytes / 2**30
                logger.warning("swap space stops growing at %.2f GiB: the machine has no more to give", taken)
                self._max_pages = self.num_pages
                return
            self._pages += self._as_pages(slab).unbind()

    def _as_pages(self, memory: Tensor) -> Tensor:
        return memory.view(torch.int64).view(len(memory), *self._device_pages.shape[1:])

    def _take(self, count: int) -> Tensor | None:
        """Return the next `count` pages as [pages, bytes], or None if the system gives no more."""
        if self._kept is None:
            try:
                private = mmap.mmap(-1, count * self._page_bytes, mmap.MAP_PRIVATE)
            except OSError:
                return None
            slab = torch.frombuffer(private, dtype=torch.uint8).view(count, -1)
            if self._save_stream:  # Huge pages are quick to pin, and quick to give back when a dead engine is reaped.
                with contextlib.suppress(OSError):
                    private.madvise(mmap.MADV_HUGEPAGE)
        else:
            slab = self._kept[self.num_pages : self.num_pages + count]
        if self._save_stream:
            # The memory is touched first, because the driver makes every launch wait while it pins.
            touched = slab.numpy().reshape(-1)[:: mmap.PAGESIZE]
            if self._kept is None:
                touched.fill(0)
            else:  # Reading is enough for shared memory, which may hold an earlier engine's pages.
                touched.max()
            if int(torch.cuda.cudart().cudaHostRegister(slab.data_ptr(), slab.nbytes, 0)):
                return None
            weakref.finalize(self, _unpin, slab)
        return slab


def _unpin(slab: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(slab.data_ptr())
