"""A stand-in for the CUDA driver's shareable host memory. As with the real one, the CPU faults at a slab's address."""

import ctypes
import itertools
import mmap
import os
import re
import struct
import threading
from types import SimpleNamespace

import torch

from relight.engine import shared_memory

INVALID_VALUE, OUT_OF_MEMORY, GRANULARITY = 1, 2, 2**21


class SlabDriver:
    """`room` has the free bytes of each NUMA node. `refused` names a call that fails. Clear `thawed` to freeze it."""

    def __init__(self, monkeypatch):
        self.room, self.refused, self.nearest_node = {0: 2**30}, None, -1
        self.thawed = threading.Event()
        self.thawed.set()
        self.slabs, self.files, self.mappings, self._readable = [], {}, {}, set()
        self._numbers = itertools.count(1)
        monkeypatch.setattr(shared_memory, "_driver", lambda: self)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))

    def __getattr__(self, name):
        if name == self.refused:
            return lambda *_: INVALID_VALUE
        if name in ("cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent", "cuMemAddressFree"):
            return lambda *_: 0
        return object.__getattribute__(self, re.sub("(?=[A-Z])", "_", name.removeprefix("cu")).lower())

    def _get_error_string(self, status, text):
        text._obj.value = {INVALID_VALUE: b"invalid argument", OUT_OF_MEMORY: b"out of memory"}[status]

    def _device_get_attribute(self, value, attribute, _device):
        assert attribute == 134
        value._obj.value = self.nearest_node

    def _mem_create(self, handle, size, properties, _flags):
        self.thawed.wait()
        *kind, node, rest = struct.unpack("iiii16s", properties)
        assert (kind, rest, size.value % GRANULARITY) == ([1, 1, 3], bytes(16), 0)
        if self.room.get(node, 0) < size.value:
            return OUT_OF_MEMORY
        self.room[node] -= size.value
        os.ftruncate(file := os.memfd_create("slab"), size.value)
        self.slabs.append(torch.frombuffer(mmap.mmap(file, size.value), dtype=torch.uint8))
        return self._new_handle(handle, file)

    def _mem_export_to_shareable_handle(self, descriptor, handle, _kind, _flags):
        self.thawed.wait()
        descriptor._obj.value = os.dup(self.files[handle.value])

    def _mem_import_from_shareable_handle(self, handle, descriptor, _kind):
        return self._new_handle(handle, os.dup(descriptor.value))

    def _mem_release(self, handle):
        os.close(self.files.pop(handle.value))

    def _mem_address_reserve(self, address, *_):
        address._obj.value = 2**60 + (next(self._numbers) << 32)

    def _mem_map(self, address, size, _offset, handle, _flags):
        assert size.value == os.fstat(self.files[handle.value]).st_size
        self.mappings[address.value] = torch.frombuffer(mmap.mmap(self.files[handle.value], 0), dtype=torch.uint8)

    def _mem_unmap(self, address, _size):
        del self.mappings[address.value]

    def _mem_set_access(self, address, _size, access, count):
        assert (struct.unpack("iii", access), count.value) == ((1, 0, 3), 1), "only the GPU may have access"
        self._readable.add(address.value)

    def _memcpy_async(self, target, source, size, _stream):
        ctypes.memmove(self._resolve(target.value, size.value), self._resolve(source.value, size.value), size.value)

    def _new_handle(self, handle, file):
        handle._obj.value = next(self._numbers)
        self.files[handle._obj.value] = file
        return 0

    def _resolve(self, address, size):
        if address < 2**60:
            return address
        offset = address % 2**32
        assert address - offset in self._readable
        mapped = self.mappings[address - offset]
        assert offset + size <= len(mapped)
        return mapped.data_ptr() + offset
