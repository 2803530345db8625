"""The host tier's pages, and the copies to and from it."""

import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relight.engine.copies import Fence, upload
from relight.engine.kv.adoption import Verified
from relight.engine.kv.host_memory import HostMemory, PrivateMemory
from relight.engine.kv.store import KVStore
from relight.engine.step import Copy

logger = logging.getLogger(__name__)

SLAB_BYTES = 64 * 2**20  # memory is taken, and pages are gathered for saving, this much at a time
SPARE_BYTES = 2**30  # the tier does not grow into the machine's last memory
HEAD_START = 0.25  # seconds for which a GPU's new engine gets its streams moving, before the tier is checked


class HostStore:
    """Host pages 1 to `num_pages`, each the size of a page of the device's store.

    They lie in a keeper's `memory`, or else in this process's own.
    """

    def __init__(
        self,
        store: KVStore,
        max_pages: int = 0,
        free_memory: Callable[[], int] = lambda: 0,
        memory: HostMemory | None = None,
    ) -> None:
        self._memory = memory or PrivateMemory(store.buffer.device)
        self._device_pages = store.as_pages()
        self._page_bytes = self._device_pages[0].nbytes
        self._max_pages = max_pages
        self._free_memory = free_memory
        self._pages: list[Tensor] = []
        self._pages_per_slab = max(SLAB_BYTES // self._page_bytes, 1)
        # A new thread would start on the first GPU, and take memory there.
        enter_device = functools.partial(torch.cuda.set_device, store.buffer.device) if store.buffer.is_cuda else None
        self._thread = ThreadPoolExecutor(1, "relight-host-tier", enter_device)
        self._growing: Future[Any] | None = None
        self._save_stream = torch.cuda.Stream(priority=-1) if store.buffer.is_cuda else None
        self._is_saving = False

    @property
    def num_pages(self) -> int:
        return len(self._pages)

    def grow(self, num_wanted: int) -> None:
        """Take memory for `num_wanted` pages. On a GPU that is slow, so a thread does it, and they come later."""
        if min(num_wanted, self._max_pages) <= self.num_pages or (self._growing and not self._growing.done()):
            return
        if self._growing:
            self._growing.result()
        if self._save_stream:
            self._growing = self._thread.submit(self._add_slabs, num_wanted)
        else:
            self._add_slabs(num_wanted)

    def inherit(self, num_pages: int, verify: Callable[[Tensor, int], Verified]) -> Future[Verified]:
        """Take the memory of an earlier engine's first `num_pages`, and check them. A thread does both.

        `verify` gets a slab's pages on the device, and the number of the first.
        """

        @torch.inference_mode()
        def check() -> Verified:
            if num_pages and self._save_stream:
                time.sleep(HEAD_START)
            found = []
            with self._beside_steps():
                while self.num_pages < min(num_pages, self._max_pages):
                    first = self.num_pages + 1
                    if (slab := self._add_slab()) is not None:
                        with contextlib.suppress(torch.OutOfMemoryError):  # That only loses this slab's blocks.
                            found.append(verify(self._read_now(slab), first))
            return Verified.joined(found)

        self._growing = checked = self._thread.submit(check)
        return checked

    def wait_for(self, page: int) -> None:
        """Wait until there is such a page. Without a keeper, rank 0 counts on a worker's as soon as it has its own."""
        while self.num_pages < page:
            if self._max_pages < page:
                raise OSError("the machine has no more memory for swap space; lower --swap-space")
            self.grow(page)
            if self._growing:
                self._growing.result()

    def copy(self, copies: list[Copy], *, will_save_ahead: bool) -> None:
        """Queue a step's copies, ahead of its forward pass."""
        if self._save_stream and self._is_saving:  # this step may overwrite or restore what the last one saved
            torch.cuda.current_stream().wait_stream(self._save_stream)
        self._is_saving = will_save_ahead
        for kind, source, target in copies:
            if kind == "save":
                self._memory.write(self._pages[target - 1], self._device_pages[source])
            else:
                origin = self._memory.read(self._pages[source - 1]) if kind == "restore" else self._device_pages[source]
                self._device_pages[target].copy_(origin)
        if self._save_stream and will_save_ahead:
            self._save_stream.wait_stream(torch.cuda.current_stream())

    def save_ahead(self, saves: list[Copy]) -> None:
        """Save pages beside a step's forward pass. That is queued first, so the device does not wait for this."""
        if not saves:
            return
        with self._beside_steps():
            # Each gather has to wait for a gap between the step's kernels, so it takes many pages at once.
            [sources] = upload(self._device_pages.device, np.array([save.source for save in saves]))
            gathers = (self._device_pages.index_select(0, some) for some in sources.split(self._pages_per_slab))
            for save, gathered in zip(saves, itertools.chain.from_iterable(gathers), strict=True):
                self._memory.write(self._pages[save.target - 1], gathered)

    def _beside_steps(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(self._save_stream) if self._save_stream else contextlib.nullcontext()

    def _read_now(self, slab: Tensor) -> Tensor:
        """Copy a slab to the device, and wait for it. A kernel that read it in place would hold the GPU far longer."""
        on_device = self._memory.read(slab)
        Fence(on_device.device).wait()
        return on_device

    def _add_slabs(self, num_wanted: int) -> None:
        while self.num_pages < min(num_wanted, self._max_pages):
            if self._free_memory() > self._next_slab_bytes + SPARE_BYTES:
                self._add_slab()
            else:
                self._stop_growing("the machine has no more to give")

    def _add_slab(self) -> Tensor | None:
        """Take the next slab and return its pages, or stop growing if there is none."""
        try:
            memory = self._memory.take(self.num_pages * self._page_bytes, self._next_slab_bytes)
        except OSError as error:
            self._stop_growing(str(error))
            return None
        slab = memory.view(torch.int64).view(-1, *self._device_pages.shape[1:])
        self._pages += slab.unbind()
        return slab

    @property
    def _next_slab_bytes(self) -> int:
        return min(self._pages_per_slab, self._max_pages - self.num_pages) * self._page_bytes

    def _stop_growing(self, cause: str) -> None:
        logger.warning("swap space stops growing at %.2f GiB: %s", self.num_pages * self._page_bytes / 2**30, cause)
        self._max_pages = self.num_pages
