"""Reads rows from one rank of a prefill engine: straight from its memory on the same node, and otherwise over TCP."""

import logging

import numpy as np
import torch
import zmq
from torch import Tensor

from relight.core import sockets
from relight.core.errors import StartupError
from relight.core.handover import Holder
from relight.engine.handover.rows import Numbers, Part, send
from relight.engine.start.sharing import shared_memory

logger = logging.getLogger(__name__)

ANSWER_TIMEOUT = 5  # seconds for one piece


class Reader:
    """Any error is a `ConnectionError`, after which it is of no more use."""

    def __init__(self, holder: Holder, secret: bytes, node: str, device: torch.device) -> None:
        self._holder, self._node, self._device = holder, node, device
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REQ)
        socket.linger, socket.reconnect_ivl = 0, -1
        self._socket = socket
        self._breaks: zmq.Socket[bytes] = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        sockets.connect(self._socket, holder.address, secret)
        self._memory = shared_memory(device, list(holder.handles))
        self._mapped: list[Tensor] | None = None  # the rows and their seals; or nothing, if they cannot be mapped

    @property
    def broken(self) -> bool:
        """Then it has to be closed soon: a dead engine's memory stays taken while it is mapped."""
        return bool(self._breaks.poll(0))

    def read(self, numbers: Numbers) -> list[Tensor]:
        """These rows, and their seals."""
        if self._mapped is None:
            self._mapped = self._map()
        if not self._mapped:
            return self._ask(numbers)
        [rows] = send(self._device, numbers)
        return [each.index_select(0, rows) for each in self._mapped]

    def close(self) -> None:
        self._mapped = None
        self._memory.close()
        self._socket.disable_monitor()
        self._breaks.close()
        self._socket.close()

    def _map(self) -> list[Tensor]:
        holder = self._holder
        if holder.node != self._node or not holder.handles:
            return []
        self._ask(np.zeros(1, np.int64))  # a dead engine's handles must not be opened
        num_rows = len(Part.of(holder)) * holder.num_blocks
        blanks = (torch.empty(shape, dtype=torch.int64, device="meta") for shape in self._shapes(num_rows))
        try:
            return [self._memory.allocate([blank])[0] for blank in blanks]
        except (StartupError, OSError) as error:
            logger.warning("KV will be handed over by TCP, which is far slower: %s", error)
            return []

    def _ask(self, numbers: Numbers) -> list[Tensor]:
        self._wait(zmq.POLLOUT)
        self._socket.send(numbers.tobytes())
        self._wait(zmq.POLLIN)
        frames = self._socket.recv_multipart(copy=False)
        if [len(frame) for frame in frames] != [len(numbers) * self._holder.row_bytes, len(numbers) * 8]:
            raise ConnectionError("the prefill engine could not read its cache")
        flat = (torch.frombuffer(frame.buffer, dtype=torch.int64).to(self._device) for frame in frames)
        return [each.view(shape) for each, shape in zip(flat, self._shapes(len(numbers)), strict=True)]

    def _wait(self, event: int) -> None:
        ready = dict(zmq.zmq_poll([(self._socket, event), (self._breaks, zmq.POLLIN)], ANSWER_TIMEOUT * 1000))
        if self._socket not in ready:
            raise ConnectionError(f"the prefill engine {'is gone' if ready else f'was silent for {ANSWER_TIMEOUT} s'}")

    def _shapes(self, num_rows: int) -> list[tuple[int, ...]]:
        return [(num_rows, self._holder.row_bytes // 8), (num_rows,)]
