"""GPU memory that the keeper owns and its engines map, over CUDA IPC.

It comes straight from the driver. torch's own sharing counts references in files of shared memory, which a killed
process leaves behind, and depends on how its allocator is configured.
"""

import ctypes
import functools
import itertools
from types import SimpleNamespace

import torch
from torch import Tensor

from relight.core.errors import StartupError

ALIGNMENT = 512
PAGE = 2 * 2**20  # an H100 reads a mapped buffer at little over half its speed unless it is made of whole pages
LAZY_PEER_ACCESS = 1  # the one flag that cuIpcOpenMemHandle takes


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class SharedMemory:
    """Each `allocate` makes one buffer; or, given the keeper's handles, maps the next of its buffers."""

    def __init__(self, handles: list[bytes] | None = None) -> None:
        self.handles = handles or []
        self._buffers: list[Tensor] = []

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def allocate(self, blanks: list[Tensor]) -> list[Tensor]:
        """A tensor of each one's shape and type."""
        sizes = [blank.nbytes for blank in blanks]
        *starts, total = itertools.accumulate((-(-size // ALIGNMENT) * ALIGNMENT for size in sizes), initial=0)
        buffer = self._next_buffer(-(-total // PAGE) * PAGE)
        parts = (buffer[start : start + size] for start, size in zip(starts, sizes, strict=True))
        return [part.view(blank.dtype).view(blank.shape) for part, blank in zip(parts, blanks, strict=True)]

    def checksum(self) -> int:
        """Of the weights, which are in all buffers but the last."""
        return int(torch.stack([buffer.view(torch.int64).sum() for buffer in self._buffers[:-1]]).sum())

    def _next_buffer(self, size: int) -> Tensor:
        torch.cuda.synchronize()  # makes torch's context the current one
        pointer = ctypes.c_uint64()
        if len(self._buffers) < len(self.handles):
            handle = _Handle.from_buffer_copy(self.handles[len(self._buffers)])
            _call("cuIpcOpenMemHandle_v2", ctypes.byref(pointer), handle, LAZY_PEER_ACCESS)
        else:
            _call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size))
            _call("cuIpcGetMemHandle", ctypes.byref(handle := _Handle()), pointer)
            self.handles.append(bytes(handle))
        interface = {"shape": (size,), "typestr": "|u1", "data": (pointer.value, False), "version": 2}
        self._buffers.append(torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda"))
        return self._buffers[-1]


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        _driver().cuGetErrorString(status, ctypes.byref(text := ctypes.c_char_p()))
        raise StartupError(
            f"cannot share GPU memory with a standby ({function}: {(text.value or b'unknown error').decode()}); "
            "--no-standby runs without one"
        )
