"""A rank of a prefill engine. It checksums what will be offered, and serves those who cannot map its memory."""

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
from relight.core.sockets import LOOPBACK
from relight.engine.copies import Fence, download, upload_int64
from relight.engine.distributed.rendezvous import Rendezvous
from relight.engine.kv.pool import SCRATCH_PAGE
from relight.engine.kv.store import Int64s, KVStore
from relight.engine.kv_transfer import wire
from relight.engine.kv_transfer.base import FAILURES, KVTransfer
from relight.engine.kv_transfer.channels import open_channel
from relight.engine.kv_transfer.checksums import compute_checksums, split_into_pieces
from relight.engine.kv_transfer.segments import SegmentIndex, held_heads
from relight.engine.shared_memory import shared_memory
from relight.engine.step import KeyedBlock


class KVSender(KVTransfer):
    """It knows of no lease: whoever reads a block too late finds that the checksums do not match."""

    def __init__(self, store: KVStore, store_handle: bytes, rendezvous: Rendezvous) -> None:
        layout, device = store.layout, store.buffer.device
        self._index, self._words = SegmentIndex(layout, store.num_pages, held_heads(layout)), store.as_segments()
        self._memory = shared_memory(device)
        [self._checksums] = self._memory.allocate([torch.empty(len(self._words), dtype=torch.int64, device="meta")])
        self._stream = torch.cuda.Stream(device, priority=-1) if store.buffer.is_cuda else None
        self._reading, self._free_connections = threading.Lock(), threading.Semaphore(MAX_RANKS)
        config = layout.config
        scratch = (SCRATCH_PAGE,) * max(config.pages_per_block, config.recurrent.state)
        made_up = [KeyedBlock(group, scratch, bytes(8)) for group in range(config.tail_group)]
        self.prepare_offer(made_up)  # This loads the kernels.

        seat = rendezvous.seat
        self._encrypted = seat.node_host != LOOPBACK
        family = socket.AF_INET6 if ":" in seat.node_host else socket.AF_INET
        listener = socket.create_server((seat.node_host, 0), family=family)
        own = SenderRank(
            address=listener.getsockname()[:2],
            encrypted=self._encrypted,
            node=seat.node,
            handles=(store_handle, *self._memory.handles) if store_handle else (),
            tensor_size=layout.shard.tensor_size,
            num_stages=layout.shard.num_stages,
            rank=layout.shard.rank,
            num_pages=store.num_pages,
            cache_dtype=store.types,
        )
        ranks = rendezvous.exchange("sender", msgspec.json.encode(own).decode())
        self.source = KVSource(tuple(msgspec.json.decode(each, type=SenderRank) for each in ranks), seat.secret)
        threading.Thread(target=self._accept, args=(listener,), name="relight-kv-sender", daemon=True).start()

    def prepare_offer(self, blocks: list[KeyedBlock]) -> None:
        numbers = self._index.segments(blocks) if blocks else ()
        if not len(numbers):
            return
        words = self._words
        segments, tags = upload_int64(words.device, np.asarray(numbers), self._index.tags(blocks))
        pieces = split_into_pieces(len(segments), words[0].nbytes)
        sums = [compute_checksums(words.index_select(0, segments[piece]), tags[piece]) for piece in pieces]
        self._checksums.index_copy_(0, segments, torch.cat(sums))

    def _accept(self, listener: socket.socket) -> NoReturn:
        while True:
            self._free_connections.acquire()
            try:
                threading.Thread(target=self._serve, args=listener.accept()[:1], daemon=True).start()
            except (OSError, RuntimeError):  # as when the process is out of descriptors, or of threads
                self._free_connections.release()
                time.sleep(0.1)

    @torch.inference_mode()
    def _serve(self, connection: socket.socket) -> None:
        """Answer one reader's requests. After any error the connection ends, and it computes the tokens instead."""
        with contextlib.suppress(*FAILURES), connection:
            if self._stream:
                torch.cuda.set_stream(self._stream)
            channel = open_channel(connection, self.source.secret, as_sender=True, encrypted=self._encrypted)
            while wire.has_news(connection, None):
                count = min(int.from_bytes(channel.receive(4)), len(self._words))
                for answer in self._read(np.frombuffer(channel.receive(8 * count), np.int64)):
                    channel.send(answer.numpy().data)
        self._free_connections.release()

    def _read(self, numbers: Int64s) -> list[Tensor]:
        """Return these segments and their checksums, on the host."""
        if not 0 <= numbers.min() <= numbers.max() < len(self._words):
            raise ValueError("no such segment")
        with self._reading:  # so that all readers together take one piece's worth of the device's memory
            [segments] = upload_int64(self._words.device, numbers)
            answers = [download(each.index_select(0, segments)) for each in (self._words, self._checksums)]
            Fence(self._words.device).wait()
        return answers
