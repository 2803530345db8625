"""Reads rows from one rank of a prefill engine: straight from its memory on the same node, and otherwise over TCP."""

import logging
import socket

import torch
from torch import Tensor

from relight.core.errors import StartupError
from relight.core.handover import SenderRank
from relight.engine.kv_transfer import wire
from relight.engine.kv_transfer.channels import open_channel
from relight.engine.kv_transfer.rows import Numbers, Part, send
from relight.engine.shared_memory import shared_memory

logger = logging.getLogger(__name__)


class Reader:
    """After an `OSError` it is of no more use."""

    def __init__(self, holder: SenderRank, secret: bytes, node: str, device: torch.device) -> None:
        self._holder, self._device = holder, device
        self._memory = shared_memory(device, list(holder.handles))
        self._connection = socket.create_connection(holder.address, wire.SILENCE)
        try:
            # A reader that maps connects too, lest a dead engine's handles be opened.
            self._channel = open_channel(self._connection, secret, as_sender=False, encrypted=holder.encrypted)
        except OSError:
            self._connection.close()
            raise
        self._mapped = self._map() if holder.node == node and holder.handles else []

    @property
    def broken(self) -> bool:
        """Then it has to be closed soon: a dead engine's memory stays taken while it is mapped."""
        return wire.has_news(self._connection, 0)

    def read(self, numbers: Numbers) -> list[Tensor]:
        """These rows, and their seals."""
        if not self._mapped:
            return self._ask(numbers)
        [rows] = send(self._device, numbers)
        return [each.index_select(0, rows) for each in self._mapped]

    def close(self) -> None:
        self._mapped = []
        self._memory.close()
        self._connection.close()

    def _map(self) -> list[Tensor]:
        shapes = self._shapes(len(Part.of(self._holder)) * self._holder.num_blocks)
        try:
            return [self._memory.allocate([torch.empty(each, dtype=torch.int64, device="meta")])[0] for each in shapes]
        except (StartupError, OSError) as error:
            logger.warning("KV will be handed over by TCP, which is far slower: %s", error)
            return []

    def _ask(self, numbers: Numbers) -> list[Tensor]:
        pinned = self._device.type == "cuda"
        answers = [torch.empty(shape, dtype=torch.int64, pin_memory=pinned) for shape in self._shapes(len(numbers))]
        self._channel.send(memoryview(len(numbers).to_bytes(4)))
        self._channel.send(numbers.data)
        for answer in answers:
            self._channel.fill(answer.numpy().data)
        return [answer.to(self._device, non_blocking=True) for answer in answers]

    def _shapes(self, num_rows: int) -> list[tuple[int, ...]]:
        return [(num_rows, self._holder.row_bytes // 8), (num_rows,)]
