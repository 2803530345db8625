"""A rank of a decode engine. A thread copies its part of each pull, on a stream of its own, and tells rank 0."""

import contextlib
import queue
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

import msgspec
import torch
import zmq
from torch import Tensor

from relight.core import sockets
from relight.core.errors import brief
from relight.core.handover import SenderRank
from relight.core.shard import Shard
from relight.engine.copies import Fence
from relight.engine.distributed.rendezvous import Rendezvous
from relight.engine.kv_transfer import FAILURES, KVTransfer, wire
from relight.engine.kv_transfer.reader import Reader
from relight.engine.kv_transfer.rows import Numbers, Part, as_rows, checksums_of, pieces, send
from relight.engine.step import Pull

TICK = 0.1  # seconds between looks for prefill engines that are gone
# A pipeline's earlier stages seal their blocks after they have passed a step on, so an offer may overtake them.
PAUSES = 0.01, 0.05, 0.25

Outcome = tuple[int, str | None]  # a pull's id, and why it failed


class Outcomes:
    """Where rank 0 hears from every rank's thread, its own too."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PULL)
        rendezvous.post("outcomes", sockets.listen(self.socket, rendezvous.seat.host, rendezvous.seat.secret).encode())

    def __iter__(self) -> Iterator[Outcome]:
        while self.socket.poll(0):
            yield msgspec.msgpack.decode(self.socket.recv(), type=Outcome)


class KVReceiver(KVTransfer):
    """Only this rank writes to its cache, so a late or a wrong copy can do no more than cost time."""

    def __init__(self, shard: Shard, cache: Tensor, rendezvous: Rendezvous) -> None:
        self._part, self._num_blocks, self._words = Part.of(shard), cache.shape[2], as_rows(cache)
        self._device, self._node = cache.device, rendezvous.seat.node
        self._cache_dtype = str(cache.dtype)
        self._stream = torch.cuda.Stream(cache.device, priority=-1) if cache.is_cuda else None
        self._queue: queue.SimpleQueue[tuple[Pull, Fence]] = queue.SimpleQueue()
        self._wanted: set[int] = set()
        self._writing = threading.Lock()  # so that a pull is not dropped between the look at that set and a write
        self._readers: dict[SenderRank, Reader] = {}
        self._failures: dict[
            SenderRank, tuple[float, str]
        ] = {}  # the recent ones, lest each pull wait for a frozen engine
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
        socket.sndhwm = 0
        socket.reconnect_ivl = -1
        sockets.connect(socket, rendezvous.read("outcomes").decode(), rendezvous.seat.secret)
        threading.Thread(target=self._serve, args=(socket,), name="relight-puller", daemon=True).start()

    def drop(self, pull_ids: list[int]) -> None:
        if pull_ids:
            with self._writing:
                self._wanted.difference_update(pull_ids)
            if self._stream:
                torch.cuda.current_stream().wait_stream(self._stream)

    def pull(self, pulls: list[Pull]) -> None:
        for pull in pulls:
            self._wanted.add(pull.id)
            self._queue.put((pull, Fence(self._device)))  # the steps before may still use its blocks

    @torch.inference_mode()
    def _serve(self, socket: zmq.Socket[bytes]) -> NoReturn:
        if self._stream:
            torch.cuda.set_stream(self._stream)
        while True:
            for holder in [holder for holder, reader in self._readers.items() if reader.broken]:
                with contextlib.suppress(*FAILURES):
                    self._readers.pop(holder).close()
            try:
                pull, fence = self._queue.get(timeout=TICK)
            except queue.Empty:
                continue
            error = None
            try:
                fence.wait()
                self._copy(pull)
            except FAILURES as failure:
                error = brief(failure)
            self._wanted.discard(pull.id)
            socket.send(msgspec.msgpack.encode((pull.id, error)))

    def _copy(self, pull: Pull) -> None:
        # A seal covers bytes, and cannot tell float16 from bfloat16.
        if (offered := pull.source.holders[0].cache_dtype) != self._cache_dtype:
            raise ValueError(
                f"the prefill engine's cache is {offered} and the decode engine's is {self._cache_dtype}; "
                "give a --dtype that all of the cards have"
            )
        # Where several ranks have the same head, any one of them will do.
        for part, holder in {Part.of(each) & self._part: each for each in pull.source.holders}.items():
            pauses = list(PAUSES) if holder.layers != pull.source.holders[0].layers else []
            while part and not self._copy_part(pull, part, holder) and pull.id in self._wanted:
                if not pauses:
                    raise ValueError("the copy did not match its seals")
                time.sleep(pauses.pop(0))

    def _copy_part(self, pull: Pull, part: Part, holder: SenderRank) -> bool:
        """Whether it matches its seals. If not, what was written is computed again, like any block's leftovers."""
        origins = part.rows(Part.of(holder), holder.num_blocks, pull.origins)
        targets, tags = send(self._device, part.rows(self._part, self._num_blocks, pull.targets), part.tags(pull.keys))
        differences = []
        for some in pieces(len(origins), holder.row_bytes):
            if pull.id not in self._wanted:
                return False
            words, seals = self._read(holder, pull.source.secret, origins[some])
            differences.append(checksums_of(words, tags[some]) - seals)
            with self._writing:
                if pull.id in self._wanted:
                    self._words.index_copy_(0, targets[some], words)
        return not torch.cat(differences).any()

    def _read(self, holder: SenderRank, secret: bytes, rows: Numbers) -> list[Tensor]:
        now = time.monotonic()
        self._failures = {each: failure for each, failure in self._failures.items() if now < failure[0]}
        if holder in self._failures:
            raise ConnectionError(self._failures[holder][1])
        try:
            if holder not in self._readers:
                self._readers[holder] = Reader(holder, secret, self._node, self._device)
            return self._readers[holder].read(rows)
        except OSError as error:
            if reader := self._readers.pop(holder, None):
                reader.close()
            cause = f"cannot read from the prefill engine: {error.strerror or error}"
            self._failures[holder] = time.monotonic() + wire.SILENCE, cause
            raise ConnectionError(cause) from None
