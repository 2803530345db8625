"""A rank of a prefill engine. It seals what will be offered, and reads rows out for those who cannot map its memory."""

import threading
from typing import NoReturn

import msgspec
import numpy as np
import torch
import zmq
from torch import Tensor

from relight.core import sockets
from relight.core.handover import Holder, Source
from relight.core.shard import Shard
from relight.engine.handover import HandOver
from relight.engine.handover.rows import Part, as_rows, pieces, seals_of, send
from relight.engine.ranks.roster import Roster
from relight.engine.schedule.blocks import SCRATCH_BLOCK
from relight.engine.start.sharing import shared_memory


class Lender(HandOver):
    """It knows of no lease: whoever reads a block too late finds that the seal does not match."""

    def __init__(self, shard: Shard, cache: Tensor, cache_handle: bytes, roster: Roster) -> None:
        self._part, self._num_blocks, self._words = Part.of(shard), cache.shape[2], as_rows(cache)
        self._memory = shared_memory(cache.device)
        [self._seals] = self._memory.allocate([torch.empty(len(self._words), dtype=torch.int64, device="meta")])
        self.seal({SCRATCH_BLOCK: bytes(8)})  # loads the kernels

        seat = roster.seat
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REP)
        holder = Holder(
            address=sockets.listen(socket, seat.node_host, seat.secret),
            node=seat.node,
            handles=(cache_handle, *self._memory.handles) if cache_handle else (),
            layers=(shard.layers.start, shard.layers.stop),
            kv_heads=(shard.kv_heads.start, shard.kv_heads.stop),
            num_blocks=self._num_blocks,
            row_bytes=self._words[0].nbytes,
        )
        holders = roster.exchange("holder", msgspec.json.encode(holder).decode())
        self.source = Source(tuple(msgspec.json.decode(each, type=Holder) for each in holders), seat.secret)
        threading.Thread(target=self._serve, args=(socket,), name="relight-lender", daemon=True).start()

    def seal(self, blocks: dict[int, bytes]) -> None:
        if not blocks:
            return
        part, words = self._part, self._words
        numbers = part.rows(part, self._num_blocks, list(blocks))
        rows, tags = send(words.device, numbers, part.tags(list(blocks.values())))
        sums = [seals_of(words.index_select(0, rows[some]), tags[some]) for some in pieces(len(rows), words[0].nbytes)]
        self._seals.index_copy_(0, rows, torch.cat(sums))

    @torch.inference_mode()
    def _serve(self, socket: zmq.Socket[bytes]) -> NoReturn:
        if self._words.is_cuda:
            torch.cuda.set_stream(torch.cuda.Stream(self._words.device, priority=-1))
        while True:
            request = socket.recv()
            try:
                reply = [each.cpu().numpy().data for each in self._read(request)]
            except (RuntimeError, MemoryError, ValueError):  # the reader computes them instead
                reply = [memoryview(b"")]
            socket.send_multipart(reply, copy=False)

    def _read(self, request: bytes) -> list[Tensor]:
        numbers = np.frombuffer(request, np.int64)
        if not 0 <= numbers.min() <= numbers.max() < len(self._words):
            raise ValueError("no such row")
        [rows] = send(self._words.device, numbers)
        return [self._words.index_select(0, rows).flatten(), self._seals.index_select(0, rows)]
