"""A rank of a prefill engine. It seals what will be offered, and reads rows out for those who cannot map its memory."""

import contextlib
import socket
import threading
import time
from typing import NoReturn

import msgspec
import numpy as np
import torch
from torch import Tensor

from relight.core.handover import KVSource, SenderRank
from relight.core.options import MAX_RANKS
from relight.core.shard import Shard
from relight.core.sockets import LOOPBACK
from relight.engine.copies import Fence, download
from relight.engine.distributed.rendezvous import Rendezvous
from relight.engine.kv.pool import SCRATCH_BLOCK
from relight.engine.kv_transfer import FAILURES, KVTransfer, wire
from relight.engine.kv_transfer.channels import open_channel
from relight.engine.kv_transfer.rows import Numbers, Part, as_rows, checksums_of, pieces, send
from relight.engine.shared_memory import shared_memory


class KVSender(KVTransfer):
    """It knows of no lease: whoever reads a block too late finds that the seal does not match."""

    def __init__(self, shard: Shard, cache: Tensor, cache_handle: bytes, rendezvous: Rendezvous) -> None:
        self._part, self._num_blocks, self._words = Part.of(shard), cache.shape[2], as_rows(cache)
        self._memory = shared_memory(cache.device)
        [self._checksums] = self._memory.allocate([torch.empty(len(self._words), dtype=torch.int64, device="meta")])
        self._stream = torch.cuda.Stream(cache.device, priority=-1) if cache.is_cuda else None
        self._reading, self._places = threading.Lock(), threading.Semaphore(MAX_RANKS)  # of connections
        self.checksum({SCRATCH_BLOCK: bytes(8)})  # loads the kernels

        seat = rendezvous.seat
        self._encrypted = seat.node_host != LOOPBACK
        listener = socket.create_server(
            (seat.node_host, 0), family=socket.AF_INET6 if ":" in seat.node_host else socket.AF_INET
        )
        kv_heads = shard.kv_heads(shard.spec.layers[0])
        holder = SenderRank(
            address=listener.getsockname()[:2],
            encrypted=self._encrypted,
            node=seat.node,
            handles=(cache_handle, *self._memory.handles) if cache_handle else (),
            layers=(shard.layers.start, shard.layers.stop),
            kv_heads=(kv_heads.start, kv_heads.stop),
            num_blocks=self._num_blocks,
            row_bytes=self._words[0].nbytes,
            cache_dtype=str(cache.dtype),
        )
        holders = rendezvous.exchange("holder", msgspec.json.encode(holder).decode())
        self.source = KVSource(tuple(msgspec.json.decode(each, type=SenderRank) for each in holders), seat.secret)
        threading.Thread(target=self._accept, args=(listener,), name="relight-lender", daemon=True).start()

    def checksum(self, blocks: dict[int, bytes]) -> None:
        if not blocks:
            return
        part, words = self._part, self._words
        numbers = part.rows(part, self._num_blocks, list(blocks))
        rows, tags = send(words.device, numbers, part.tags(list(blocks.values())))
        sums = [
            checksums_of(words.index_select(0, rows[some]), tags[some]) for some in pieces(len(rows), words[0].nbytes)
        ]
        self._checksums.index_copy_(0, rows, torch.cat(sums))

    def _accept(self, listener: socket.socket) -> NoReturn:
        while True:
            self._places.acquire()
            try:
                threading.Thread(target=self._serve, args=listener.accept()[:1], daemon=True).start()
            except OSError:  # as when the process is out of descriptors
                self._places.release()
                time.sleep(0.1)

    @torch.inference_mode()
    def _serve(self, connection: socket.socket) -> None:
        """After any error the connection ends, and the reader computes the tokens instead."""
        with contextlib.suppress(*FAILURES), connection:
            if self._stream:
                torch.cuda.set_stream(self._stream)
            channel = open_channel(connection, self.source.secret, as_sender=True, encrypted=self._encrypted)
            while wire.has_news(connection, None):
                count = min(int.from_bytes(channel.receive(4)), len(self._words))
                for answer in self._read(np.frombuffer(channel.receive(8 * count), np.int64)):
                    channel.send(answer.numpy().data)
        self._places.release()

    def _read(self, numbers: Numbers) -> list[Tensor]:
        if not 0 <= numbers.min() <= numbers.max() < len(self._words):
            raise ValueError("no such row")
        with self._reading:  # so that all readers together take one piece's worth of the device's memory
            [rows] = send(self._words.device, numbers)
            answers = [download(each.index_select(0, rows)) for each in (self._words, self._checksums)]
            Fence(self._words.device).wait()
        return answers
