"""A rank of a decode engine. A thread copies its part of each pull, on a stream of its own, and tells rank 0."""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import msgspec
import torch
import zmq
from torch import Tensor

from relight.core import sockets
from relight.core.errors import brief
from relight.core.handover import SenderRank
from relight.core.shard import Shard
from relight.engine.copies import Fence, upload_int64
from relight.engine.distributed.rendezvous import Rendezvous
from relight.engine.kv.layout import CacheLayout
from relight.engine.kv.store import Int64s, KVStore
from relight.engine.kv_transfer import wire
from relight.engine.kv_transfer.base import FAILURES, KVTransfer
from relight.engine.kv_transfer.checksums import compute_checksums, split_into_pieces
from relight.engine.kv_transfer.connector import Outcome
from relight.engine.kv_transfer.reader import Reader
from relight.engine.kv_transfer.segments import SegmentIndex, held_heads
from relight.engine.step import Pull

POLL_SECONDS = 0.1  # between looks for prefill engines that are gone
# A pipeline's earlier stages make their checksums after they have passed a step on, so an offer may overtake them.
RETRY_PAUSES = 0.01, 0.05, 0.25
SOURCES_KEPT = 64  # prefill engines whose routes are remembered


class Route(NamedTuple):
    """The heads that this rank gets from one rank of a prefill engine, as segments of both stores."""

    sender: SenderRank
    is_upstream: bool  # whether the sender's stage comes before the last
    origins: SegmentIndex
    targets: SegmentIndex


class Outcomes:
    """Where rank 0 hears how every rank's part of a pull has ended, its own too."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PULL)
        rendezvous.post("outcomes", sockets.listen(self.socket, rendezvous.seat.host, rendezvous.seat.secret).encode())

    def __iter__(self) -> Iterator[Outcome]:
        while self.socket.poll(0):
            yield msgspec.msgpack.decode(self.socket.recv(), type=Outcome)


class KVReceiver(KVTransfer):
    """Only this rank writes to its cache, so a late or a wrong copy can do no more than cost time."""

    def __init__(self, store: KVStore, rendezvous: Rendezvous) -> None:
        self._store, self._words = store, store.as_segments()
        self._device, self._node = store.buffer.device, rendezvous.seat.node
        self._stream = torch.cuda.Stream(self._device, priority=-1) if store.buffer.is_cuda else None
        self._queue: queue.SimpleQueue[tuple[Pull, Fence]] = queue.SimpleQueue()
        self._wanted: set[int] = set()
        self._writing = threading.Lock()  # so that a pull is not dropped between the look at that set and a write
        self._routes = functools.lru_cache(SOURCES_KEPT)(self._find_routes)
        self._readers: dict[SenderRank, Reader] = {}
        # Recent failures and their expiry, so that not every pull has to wait for a frozen engine.
        self._failures: dict[SenderRank, tuple[float, str]] = {}
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
        socket.sndhwm = 0
        socket.reconnect_ivl = -1
        sockets.connect(socket, rendezvous.read("outcomes").decode(), rendezvous.seat.secret)
        threading.Thread(target=self._serve, args=(socket,), name="relight-kv-receiver", daemon=True).start()

    def drop_pulls(self, pull_ids: list[int]) -> None:
        if pull_ids:
            with self._writing:
                self._wanted.difference_update(pull_ids)
            if self._stream:
                torch.cuda.current_stream().wait_stream(self._stream)

    def start_pulls(self, pulls: list[Pull]) -> None:
        for pull in pulls:
            self._wanted.add(pull.id)
            self._queue.put((pull, Fence(self._device)))  # the steps before may still use its blocks

    @torch.inference_mode()
    def _serve(self, socket: zmq.Socket[bytes]) -> NoReturn:
        if self._stream:
            torch.cuda.set_stream(self._stream)
        while True:
            for sender in [sender for sender, reader in self._readers.items() if reader.broken]:
                with contextlib.suppress(*FAILURES):
                    self._readers.pop(sender).close()
            try:
                pull, fence = self._queue.get(timeout=POLL_SECONDS)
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

    def _find_routes(self, senders: tuple[SenderRank, ...]) -> list[Route]:
        """Find a sender for each of this rank's heads. Where several have the same head, any one of them will do."""
        own, routes = self._store.layout, {}
        for sender in senders:
            shard = Shard(own.shard.spec, sender.tensor_size, sender.num_stages, sender.rank)
            theirs = CacheLayout(shard, own.config.block_size, own.itemsizes)
            ours, offered = held_heads(own), held_heads(theirs)
            overlaps = {layer: _overlap(ours[layer], offered[layer]) for layer in sorted(ours.keys() & offered.keys())}
            if common := {layer: heads for layer, heads in overlaps.items() if heads}:
                indices = (
                    SegmentIndex(theirs, sender.num_pages, common),
                    SegmentIndex(own, self._store.num_pages, common),
                )
                routes[tuple(common.items())] = Route(sender, not shard.is_last, *indices)
        return list(routes.values())

    def _copy(self, pull: Pull) -> None:
        # A checksum covers bytes, and cannot tell float16 from bfloat16.
        offered_dtype, own_dtype = pull.source.ranks[0].cache_dtype, self._store.types
        if offered_dtype != own_dtype:
            raise ValueError(
                f"the prefill engine's cache is {offered_dtype} and the decode engine's is {own_dtype}; "
                "give a --dtype that all of the cards have"
            )
        for route in self._routes(pull.source.ranks):
            pauses = list(RETRY_PAUSES) if route.is_upstream else []
            while not self._copy_route(pull, route) and pull.id in self._wanted:
                if not pauses:
                    raise ValueError("the copy did not match its checksums")
                time.sleep(pauses.pop(0))

    def _copy_route(self, pull: Pull, route: Route) -> bool:
        """Copy one sender's part of a pull, and say whether it matches its checksums.

        If it does not, what was written is computed again, like any block's leftovers.
        """
        origins = route.origins.segments(pull.origins)
        if not len(origins):  # The blocks are of groups in which this sender has none of this rank's layers.
            return True
        targets, tags = upload_int64(
            self._device, route.targets.segments(pull.targets), route.targets.tags(pull.targets)
        )
        differences = []
        for piece in split_into_pieces(len(origins), self._words[0].nbytes):
            if pull.id not in self._wanted:
                return False
            words, checksums = self._read(route, pull.source.secret, origins[piece])
            differences.append(compute_checksums(words, tags[piece]) - checksums)
            with self._writing:
                if pull.id in self._wanted:
                    self._words.index_copy_(0, targets[piece], words)
        return not torch.cat(differences).any()

    def _read(self, route: Route, secret: bytes, segments: Int64s) -> list[Tensor]:
        sender, now = route.sender, time.monotonic()
        self._failures = {each: failure for each, failure in self._failures.items() if now < failure[0]}
        if sender in self._failures:
            raise ConnectionError(self._failures[sender][1])
        try:
            if sender not in self._readers:
                shape = route.origins.num_segments, self._words.shape[1]
                self._readers[sender] = Reader(sender, secret, shape, self._node, self._device)
            return self._readers[sender].read(segments)
        except OSError as error:
            if reader := self._readers.pop(sender, None):
                reader.close()
            cause = f"cannot read from the prefill engine: {error.strerror or error}"
            self._failures[sender] = time.monotonic() + wire.SILENCE, cause
            raise ConnectionError(cause) from None


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))
