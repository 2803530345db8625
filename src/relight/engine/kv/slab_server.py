"""A GPU's host tier as slabs that the keeper creates when an engine first asks for them, and hands to every engine.

A dead engine must be reaped before the next one serves, and that takes longer for all memory that its CPU had mapped or
that it had pinned. These slabs are neither. Their descriptors go over an abstract Unix socket, which has no file that a
cleaner could remove. It has no permissions either, so each end checks the other's user.
"""

import contextlib
import os
import socket
import socketserver
import struct
import threading
import uuid
from ctypes import c_uint64

import torch
from torch import Tensor

from relight.engine.kv.driver_slabs import DriverSlabs
from relight.engine.kv.host_memory import HostMemory
from relight.engine.shared_memory import DriverError, tensor_at

REQUEST = struct.Struct("QQ")  # where in the tier a slab starts, and its size
CREDENTIALS = struct.Struct("iII")  # the kernel's `ucred`: the process, the user and the group
MAX_REPLY_BYTES = 1024  # A reply has a descriptor, or says why it has none.


def offer_slabs(device: torch.device, max_bytes: int, notices: list[str]) -> str:
    """Serve slabs for as long as this process lives, and return the socket's name, or "" if the driver has none."""
    try:
        slabs = DriverSlabs(device)
        slabs.check_support()
    except DriverError as error:
        notices.append(f"a full host tier will slow recoveries, because the driver shares no host memory ({error})")
        return ""
    name = f"relight-{uuid.uuid4().hex}"
    server = _SlabServer(name, slabs, max_bytes)
    threading.Thread(target=server.serve_forever, args=(None,), name="relight-slabs", daemon=True).start()
    return name


class _SlabServer(socketserver.ThreadingUnixStreamServer):
    """Answers one request for each connection, in a thread of its own, so that a frozen engine holds up no other."""

    daemon_threads = True

    def __init__(self, name: str, slabs: DriverSlabs, max_bytes: int) -> None:
        super().__init__(f"\0{name}", socketserver.BaseRequestHandler)
        self._slabs, self._bytes_left = slabs, max_bytes
        self._handles: dict[tuple[int, int], c_uint64] = {}  # Descriptors would run out in a large tier.
        self._lock = threading.Lock()

    def verify_request(self, request: object, client_address: object) -> bool:
        return isinstance(request, socket.socket) and _is_this_user(request)

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        with contextlib.suppress(ConnectionError, struct.error):  # The engine may die at any moment.
            start, size = REQUEST.unpack(request.recv(REQUEST.size, socket.MSG_WAITALL))
            try:
                descriptor = self._slabs.export(self._find_or_create(start, size))
            except OSError as error:
                request.sendall(str(error).encode())
                return
            try:
                socket.send_fds(request, [b"slab"], [descriptor])
            finally:
                os.close(descriptor)

    def _find_or_create(self, start: int, size: int) -> c_uint64:
        with self._lock:
            if (start, size) not in self._handles:
                if size > self._bytes_left:
                    raise OSError(f"{size} bytes were asked for, and the tier has {self._bytes_left} left")
                self._handles[start, size] = self._slabs.create(size)
                self._bytes_left -= size
            return self._handles[start, size]


class ServedMemory(HostMemory):
    """An engine's end. `take` waits for as long as the keeper is frozen, so no step may wait for `take`."""

    def __init__(self, device: torch.device, socket_name: str) -> None:
        super().__init__(device)
        self._socket_name = socket_name
        self._slabs = DriverSlabs(device)

    def take(self, start: int, size: int) -> Tensor:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(f"\0{self._socket_name}")
            if not _is_this_user(connection):
                raise PermissionError("another user has taken the keeper's socket")
            connection.sendall(REQUEST.pack(start, size))
            reply, descriptors, _, _ = socket.recv_fds(connection, MAX_REPLY_BYTES, 1)
        if not descriptors:
            raise OSError(f"no slab came from the keeper ({reply.decode() or 'it hung up'})")
        return tensor_at(self._slabs.map(descriptors[0], size), size, self._device)

    def read(self, part: Tensor) -> Tensor:
        on_device = torch.empty_like(part)
        self._slabs.copy(on_device, part)
        return on_device

    def write(self, part: Tensor, source: Tensor) -> None:
        self._slabs.copy(part, source.contiguous())


def _is_this_user(connection: socket.socket) -> bool:
    _, user, _ = CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
    return bool(user == os.geteuid())
