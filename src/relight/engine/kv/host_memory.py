"""Where the host tier's memory comes from, and how a device reads and writes it."""

import abc
import contextlib
import mmap
import weakref

import torch
from torch import Tensor


class HostMemory(abc.ABC):
    """Hands out the tier's bytes a slab at a time. Only `read` and `write` may touch what a slab holds."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @abc.abstractmethod
    def take(self, start: int, size: int) -> Tensor:
        """Return `size` of the tier's bytes from `start` on, or raise `OSError`. On a GPU this is slow."""

    def read(self, part: Tensor) -> Tensor:
        """Queue a copy of a contiguous part of a slab to the device. On the CPU, return the part itself."""
        return part.to(self._device, non_blocking=True)

    def write(self, part: Tensor, source: Tensor) -> None:
        """Queue a copy from the device into a contiguous part of a slab."""
        part.copy_(source, non_blocking=True)

    def _pin(self, slab: Tensor) -> None:
        """Pin a slab. Touch it first, because the driver makes every launch wait while it pins."""
        if status := int(torch.cuda.cudart().cudaHostRegister(slab.data_ptr(), slab.nbytes, 0)):
            raise OSError(f"CUDA pins no more memory (error {status})")
        weakref.finalize(self, _unpin, slab)


class PrivateMemory(HostMemory):
    """This process's own memory, for an engine that has no keeper."""

    def take(self, start: int, size: int) -> Tensor:
        private = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        slab = torch.frombuffer(private, dtype=torch.uint8)
        if self._device.type == "cuda":
            # Huge pages are quick to pin, and quick to give back when a dead engine is reaped.
            with contextlib.suppress(OSError):
                private.madvise(mmap.MADV_HUGEPAGE)
            slab.numpy()[:: mmap.PAGESIZE].fill(0)
            self._pin(slab)
        return slab


class MappedMemory(HostMemory):
    """A keeper's memory that this process has mapped whole, and which is taken as it is touched."""

    def __init__(self, device: torch.device, mapped: Tensor) -> None:
        super().__init__(device)
        self._bytes = mapped.view(-1)

    def take(self, start: int, size: int) -> Tensor:
        slab = self._bytes[start : start + size]
        if self._device.type == "cuda":
            slab.numpy()[:: mmap.PAGESIZE].max()  # It may hold an earlier engine's pages, and reading is enough.
            self._pin(slab)
        return slab


def _unpin(slab: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(slab.data_ptr())
