"""What rank 0 tells the others. They hold no sequences and decide nothing, so they cannot come to disagree with it."""

import msgspec
import numpy as np
import zmq

from relight.core import sockets
from relight.engine.distributed.rendezvous import Rendezvous
from relight.engine.runner.forward import Feed
from relight.engine.step import Copy, Pull, Step


class Work(msgspec.Struct, tag=True, array_like=True):
    """A step, up to its hidden states."""

    new_blocks: list[tuple[int, int, int]]
    copies: list[Copy]
    saves_ahead: list[tuple[int, int]]
    dropped: list[int]
    pulls: list[Pull]
    checksummed: dict[int, bytes]
    num_slots: int  # that rank 0's host tier has
    feed: Feed | None

    @classmethod
    def of(cls, step: Step, num_slots: int, feed: Feed | None) -> "Work":
        return cls(
            step.new_blocks, step.copies, step.saves_ahead, step.dropped, step.pulls, step.checksummed, num_slots, feed
        )


class Score(msgspec.Struct, tag=True, array_like=True):
    """For the last stage: rank 0 is about to share this many hidden states, for their logits."""

    rows: int


class Capture(msgspec.Struct, tag=True, array_like=True):
    """The arguments of `Forward.capture_graphs`."""

    sizes: dict[str, int]


class Warm(msgspec.Struct, tag=True, array_like=True):
    """The start is over."""


Order = Work | Score | Capture | Warm


class WorkerChannel:
    """Some of the other ranks, as rank 0 holds them. Telling never waits, and the steps in flight bound what queues."""

    def __init__(self, rendezvous: Rendezvous | None = None, ranks: range = range(0)) -> None:
        self._encoder = msgspec.msgpack.Encoder(enc_hook=lambda array: np.asarray(array, np.int32).tobytes())
        self._sockets = [_connect(rendezvous, rank) for rank in ranks] if rendezvous else []

    def __len__(self) -> int:
        return len(self._sockets)

    def tell(self, order: Order) -> None:
        if self._sockets:
            message = self._encoder.encode(order)
            for socket in self._sockets:
                socket.send(message)


class CommandReceiver:
    """A follower's end."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        seat = rendezvous.seat
        self._decoder = msgspec.msgpack.Decoder(Order, dec_hook=lambda _, data: np.frombuffer(data, np.int32))
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PULL)
        rendezvous.post(f"orders/{seat.rank}", sockets.listen(self._socket, seat.host, seat.secret).encode())

    def receive(self, timeout: float) -> Order | None:
        return self._decoder.decode(self._socket.recv()) if self._socket.poll(int(timeout * 1000)) else None


def _connect(rendezvous: Rendezvous, rank: int) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
    socket.sndhwm = socket.linger = 0
    # A port that a dead follower leaves may soon be that of its successor, who must not hear from this leader.
    socket.reconnect_ivl = -1
    sockets.connect(socket, rendezvous.read(f"orders/{rank}").decode(), rendezvous.seat.secret)
    return socket
