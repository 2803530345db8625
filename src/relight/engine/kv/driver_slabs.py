"""The CUDA driver's calls for slabs of host memory that one process creates, and others map for their GPU alone."""

import os
import struct
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from relight.engine.shared_memory import GPU_PAGE_BYTES, DriverError, call_driver, round_up

# These are from cuda.h.
ALLOCATION_PROPERTIES = struct.Struct("iiiiP8x")  # CUmemAllocationProp: type, handle type, location's type and id
ACCESS_DESCRIPTION = struct.Struct("iii")  # CUmemAccessDesc: location's type and id, flags
ALLOCATION_TYPE_PINNED = 1
HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1
LOCATION_TYPE_DEVICE, LOCATION_TYPE_HOST_NUMA = 1, 3
ACCESS_READ_WRITE = 3
ATTRIBUTE_HOST_NUMA_ID = 134
NO_FLAGS = c_uint64(0)

NUMA_NODES = Path("/sys/devices/system/node")


class DriverSlabs:
    """Any thread may call these methods. They raise `DriverError`, and round sizes up to the GPU's pages."""

    def __init__(self, device: torch.device) -> None:
        self._ordinal = device.index or 0
        self._device, self._context = c_int(), c_void_p()
        call_driver("cuDeviceGet", byref(self._device), self._ordinal)
        call_driver("cuDevicePrimaryCtxRetain", byref(self._context), self._device)  # which is also torch's

    def check_support(self) -> None:
        """Create, export and map a small slab, and give it back."""
        handle = self.create(GPU_PAGE_BYTES)
        try:
            os.close(self.export(handle))
            address = self._map_handle(handle, GPU_PAGE_BYTES)
        finally:
            call_driver("cuMemRelease", handle)
        call_driver("cuMemUnmap", address, c_size_t(GPU_PAGE_BYTES))
        call_driver("cuMemAddressFree", address, c_size_t(GPU_PAGE_BYTES))

    def create(self, size: int) -> c_uint64:
        """Return the handle of a new slab. It lies on the GPU's nearest NUMA node, or else on any that gives it."""
        call_driver("cuCtxSetCurrent", self._context)
        nearest = c_int()
        call_driver("cuDeviceGetAttribute", byref(nearest), ATTRIBUTE_HOST_NUMA_ID, self._device)
        first = max(nearest.value, 0)  # Without NUMA the attribute is -1, and the driver wants 0.
        others = {int(path.name.removeprefix("node")) for path in NUMA_NODES.glob("node[0-9]*")} - {first}
        refusals = []
        for node in first, *sorted(others):
            try:
                return _create_on(node, size)
            except DriverError as error:
                refusals.append(error)
        raise refusals[0]

    def export(self, handle: c_uint64) -> int:
        """Return a new file descriptor for a slab."""
        call_driver("cuCtxSetCurrent", self._context)
        descriptor = c_int()
        call_driver(
            "cuMemExportToShareableHandle", byref(descriptor), handle, HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, NO_FLAGS
        )
        return descriptor.value

    def map(self, descriptor: int, size: int) -> int:
        """Map a slab for the GPU, close its descriptor, and return its address. The CPU would fault there."""
        handle = c_uint64()
        try:
            call_driver("cuCtxSetCurrent", self._context)
            call_driver(
                "cuMemImportFromShareableHandle", byref(handle), c_void_p(descriptor), HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
            )
        finally:
            os.close(descriptor)
        try:
            return self._map_handle(handle, size).value
        finally:
            call_driver("cuMemRelease", handle)  # The mapping keeps the memory.

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy between contiguous tensors on the current stream.

        torch would state a direction, by the tensors' devices. The driver finds it out from their addresses.
        """
        assert (target.nbytes, target.is_contiguous(), source.is_contiguous()) == (source.nbytes, True, True)
        stream = c_void_p(torch.cuda.current_stream(self._ordinal).cuda_stream)
        call_driver("cuCtxSetCurrent", self._context)
        call_driver(
            "cuMemcpyAsync", c_uint64(target.data_ptr()), c_uint64(source.data_ptr()), c_size_t(source.nbytes), stream
        )

    def _map_handle(self, handle: c_uint64, size: int) -> c_uint64:
        address, length = c_uint64(), c_size_t(round_up(size, GPU_PAGE_BYTES))
        call_driver("cuMemAddressReserve", byref(address), length, c_size_t(GPU_PAGE_BYTES), c_uint64(0), NO_FLAGS)
        call_driver("cuMemMap", address, length, c_size_t(0), handle, NO_FLAGS)
        access = ACCESS_DESCRIPTION.pack(LOCATION_TYPE_DEVICE, self._ordinal, ACCESS_READ_WRITE)
        call_driver("cuMemSetAccess", address, length, access, c_size_t(1))
        return address


def _create_on(node: int, size: int) -> c_uint64:
    handle, length = c_uint64(), c_size_t(round_up(size, GPU_PAGE_BYTES))
    kind = ALLOCATION_TYPE_PINNED, HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    properties = ALLOCATION_PROPERTIES.pack(*kind, LOCATION_TYPE_HOST_NUMA, node, 0)
    call_driver("cuMemCreate", byref(handle), length, properties, NO_FLAGS)
    return handle
