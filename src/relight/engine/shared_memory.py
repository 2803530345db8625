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
# An H100 reads a mapped buffer at little over half its speed unless it is made of whole pages.
GPU_PAGE_BYTES = 2 * 2**20
LAZY_PEER_ACCESS = 1  # the one flag that cuIpcOpenMemHandle takes
CUDA_ERROR_OUT_OF_MEMORY = 2


class SharingError(StartupError):
    """Processes cannot share the device's memory here, as on WSL2 or in exclusive compute mode."""


class DriverError(OSError):
    """A call of the CUDA driver has failed."""

    def __init__(self, function: str, status: int) -> None:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        super().__init__(f"{function}: {(text.value or b'unknown error').decode()}")
        self.status = status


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
        *starts, total = itertools.accumulate((round_up(size, ALIGNMENT) for size in sizes), initial=0)
        buffer = self._next_buffer(round_up(max(total, 1), GPU_PAGE_BYTES))
        self._buffers.append(buffer)
        parts = (buffer[start : start + size] for start, size in zip(starts, sizes, strict=True))
        return [part.view(template.dtype).view(template.shape) for part, template in zip(parts, templates, strict=True)]

    def checksum(self) -> Tensor:
        """Queue a checksum of all buffers."""
        return torch.stack([buffer.view(torch.int64).sum() for buffer in self._buffers]).sum()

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
        return tensor_at(pointer.value, size, torch.device("cuda", torch.cuda.current_device()))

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


def tensor_at(address: int, size: int, device: torch.device) -> Tensor:
    """Return the bytes at an address, labelled as `device`'s wherever they lie. `torch.as_tensor` would copy them."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def _map_file(path: str, name: str, size: int) -> Tensor:
    try:
        if name not in os.readlink(path):  # the process's number may be another's by now
            raise FileNotFoundError(f"{path} is not the memory that was offered")
        with open(path, "r+b") as file:
            return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
    except (FileNotFoundError, PermissionError) as error:
        raise SharingError(f"another process's memory cannot be mapped ({error})") from None


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call_driver(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise DriverError(function, status)


def _call(function: str, *arguments: object) -> None:
    """Call the driver about GPU memory, and raise the kind of `StartupError` that fits its status."""
    try:
        call_driver(function, *arguments)
    except DriverError as error:
        if error.status == CUDA_ERROR_OUT_OF_MEMORY:
            raise ShortageError(f"the GPU has too little free memory ({error})") from None
        if function.startswith("cuIpc"):
            raise SharingError(f"GPU memory cannot be shared between processes ({error})") from None
        raise StartupError(f"cannot allocate GPU memory ({error})") from None
