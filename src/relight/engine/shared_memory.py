"""Memory that one process owns and others map: a keeper's for its engines, and a prefill engine's cache.

It comes straight from the driver or the kernel. torch's own sharing counts references in files of shared memory, which
a killed process leaves behind, and depends on how its allocator is configured.
"""

import ctypes
import functools
import itertools
import mmap
import os
import uuid

import torch
from torch import Tensor

from relight.core.errors import ShortageError, StartupError

ALIGNMENT = 512
GPU_PAGE_BYTES = (
    2 * 2**20
)  # an H100 reads a mapped buffer at little over half its speed unless it is made of whole pages
LAZY_PEER_ACCESS = 1  # the one flag that cuIpcOpenMemHandle takes
CUDA_ERROR_OUT_OF_MEMORY = 2


class SharingError(StartupError):
    """Processes cannot share the device's memory here, as on WSL2 or in exclusive compute mode."""


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class SharedMemory:
    """GPU memory that processes share over CUDA IPC.

    In the owner, each `allocate` makes one buffer. Given the owner's handles, it maps the next of those buffers.
    A buffer that cannot be exported is still its owner's to use. It gets no handle, and `export_error` says why.
    """

    def __init__(self, handles: list[bytes] | None = None) -> None:
        self.handles = list(handles or ())
        self.export_error: SharingError | None = None
        self._buffers: list[Tensor] = []

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def allocate(self, templates: list[Tensor]) -> list[Tensor]:
        """Make or map one buffer, and return a view of it with the shape and type of each template."""
        sizes = [template.nbytes for template in templates]
        *starts, total = itertools.accumulate((_round_up(size, ALIGNMENT) for size in sizes), initial=0)
        buffer = self._next_buffer(_round_up(max(total, 1), GPU_PAGE_BYTES))
        self._buffers.append(buffer)
        parts = (buffer[start : start + size] for start, size in zip(starts, sizes, strict=True))
        return [part.view(template.dtype).view(template.shape) for part, template in zip(parts, templates, strict=True)]

    def checksum(self) -> int:
        """Return a checksum of all buffers."""
        return int(torch.stack([buffer.view(torch.int64).sum() for buffer in self._buffers]).sum())

    def close(self) -> None:
        """Unmap the owner's buffers; the owner itself must not call this. None of the tensors may be used again."""
        while self._buffers:
            torch.cuda.synchronize()
            _call("cuIpcCloseMemHandle", ctypes.c_uint64(self._buffers.pop().data_ptr()))

    def _next_buffer(self, size: int) -> Tensor:
        torch.cuda.synchronize()  # makes torch's context the current one
        pointer = ctypes.c_uint64()
        if len(self._buffers) < len(self.handles):
            handle = _Handle.from_buffer_copy(self.handles[len(self._buffers)])
            _call("cuIpcOpenMemHandle_v2", ctypes.byref(pointer), handle, LAZY_PEER_ACCESS)
        else:
            _call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size))
            self._export(pointer)
        # The buffer is labelled as this device's even if it lies on another, from which `torch.as_tensor` would copy.
        device = torch.device("cuda", torch.cuda.current_device())
        storage = torch._C._construct_storage_from_data_pointer(pointer.value, device, size)
        return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)

    def _export(self, pointer: ctypes.c_uint64) -> None:
        handle = _Handle()
        try:
            _call("cuIpcGetMemHandle", ctypes.byref(handle), pointer)
        except SharingError as error:
            self.export_error = error
        else:
            self.handles.append(bytes(handle))


class SharedHostMemory(SharedMemory):
    """Host memory that processes share through memfd files, which vanish with their last user.

    It is zero at first, and is taken only as it is touched. On a system without memfd, it is private.
    """

    def close(self) -> None:
        self._buffers.clear()

    def _next_buffer(self, size: int) -> Tensor:
        if len(self._buffers) < len(self.handles):
            path, name = self.handles[len(self._buffers)].decode().split()
            return _map_file(path, name, size)
        if not hasattr(os, "memfd_create"):
            self.export_error = SharingError("this system has no memfd, through which processes share memory")
            return torch.empty(size, dtype=torch.uint8)
        name = f"relight-{uuid.uuid4().hex}"
        descriptor = os.memfd_create(name)
        os.ftruncate(descriptor, size)
        self.handles.append(f"/proc/{os.getpid()}/fd/{descriptor} {name}".encode())
        return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)


def shared_memory(device: torch.device, handles: list[bytes] | None = None) -> SharedMemory:
    """Return shared memory on `device`: new memory, or with `handles`, a mapping of another process's."""
    return SharedMemory(handles) if device.type == "cuda" else SharedHostMemory(handles)


def _map_file(path: str, name: str, size: int) -> Tensor:
    try:
        if name not in os.readlink(path):  # the process's number may be another's by now
            raise FileNotFoundError(f"{path} is not the memory that was offered")
        with open(path, "r+b") as file:
            return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
    except (FileNotFoundError, PermissionError) as error:
        raise SharingError(f"another process's memory cannot be mapped ({error})") from None


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    """Call a function of the CUDA driver, and raise the kind of `StartupError` that fits its status."""
    if status := getattr(_driver(), function)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        cause = (text.value or b"unknown error").decode()
        if status == CUDA_ERROR_OUT_OF_MEMORY:
            raise ShortageError(f"the GPU has too little free memory ({function}: {cause})")
        if function.startswith("cuIpc"):
            raise SharingError(f"GPU memory cannot be shared between processes ({function}: {cause})")
        raise StartupError(f"cannot allocate GPU memory ({function}: {cause})")
