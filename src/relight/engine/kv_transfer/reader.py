"""Reads segments from one rank of a prefill engine: from its memory on the same node, and otherwise over TCP."""

import logging
import socket

import torch
from torch import Tensor

from relight.core.errors import StartupError
from relight.core.handover import SenderRank
from relight.engine.copies import upload_int64
from relight.engine.kv.store import Int64s
from relight.engine.kv_transfer import wire
from relight.engine.kv_transfer.channels import open_channel
from relight.engine.shared_memory import shared_memory

logger = logging.getLogger(__name__)


class Reader:
    """After an `OSError` it is of no more use. `shape` is that of the sender's `KVStore.as_segments`."""

    def __init__(
        self, sender: SenderRank, secret: bytes, shape: tuple[int, int], node: str, device: torch.device
    ) -> None:
        self._num_segments, self._segment_words = shape
        self._device = device
        self._memory = shared_memory(device, list(sender.handles))
        self._connection = socket.create_connection(sender.address, wire.SILENCE)
        try:
            # A reader that maps connects too, lest a dead engine's handles be opened.
            self._channel = open_channel(self._connection, secret, as_sender=False, encrypted=sender.encrypted)
        except OSError:
            self._connection.close()
            raise
        self._mapped = self._map() if sender.node == node and sender.handles else []

    @property
    def broken(self) -> bool:
        """Whether the sender is gone. Then this has to be closed soon, since mapped memory stays taken."""
        return wire.has_news(self._connection, 0)

    def read(self, numbers: Int64s) -> list[Tensor]:
        """Return these segments and their checksums, on this rank's device."""
        if not self._mapped:
            return self._ask(numbers)
        [segments] = upload_int64(self._device, numbers)
        return [each.index_select(0, segments) for each in self._mapped]

    def close(self) -> None:
        self._mapped = []
        self._memory.close()
        self._connection.close()

    def _map(self) -> list[Tensor]:
        shapes = self._shapes(self._num_segments)
        try:
            return [self._memory.allocate([torch.empty(each, dtype=torch.int64, device="meta")])[0] for each in shapes]
        except (StartupError, OSError) as error:
            logger.warning("KV will be handed over by TCP, which is far slower: %s", error)
            return []

    def _ask(self, numbers: Int64s) -> list[Tensor]:
        pinned = self._device.type == "cuda"
        answers = [torch.empty(shape, dtype=torch.int64, pin_memory=pinned) for shape in self._shapes(len(numbers))]
        self._channel.send(memoryview(len(numbers).to_bytes(4)))
        self._channel.send(numbers.data)
        for answer in answers:
            self._channel.fill(answer.numpy().data)
        return [answer.to(self._device, non_blocking=True) for answer in answers]

    def _shapes(self, num_segments: int) -> list[tuple[int, ...]]:
        return [(num_segments, self._segment_words), (num_segments,)]
