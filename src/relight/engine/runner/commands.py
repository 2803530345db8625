"""What rank 0 tells the workers. They hold no sequences and decide nothing, so they cannot come to disagree with it."""

import msgspec
import numpy as np
import zmq

from relight.core import sockets
from relight.engine.distributed.rendezvous import Rendezvous
from relight.engine.runner.forward import HostInput
from relight.engine.runner.graphs import GraphLimits
from relight.engine.step import KVOps


class RunStep(msgspec.Struct, tag=True, array_like=True):
    """Run a step, up to its hidden states."""

    kv: KVOps
    num_host_pages: int  # that rank 0's host tier has
    host_input: HostInput | None


class ComputeLogits(msgspec.Struct, tag=True, array_like=True):
    """For the last stage: rank 0 is about to broadcast this many hidden states, for their logits."""

    num_tokens: int
    of_head: bool = False  # whether they are the draft head's


class RunHead(msgspec.Struct, tag=True, array_like=True):
    """Run one pass of the draft head; see `HeadForward.run_pass`."""

    host_input: HostInput
    num_carried: int


class CaptureGraphs(msgspec.Struct, tag=True, array_like=True):
    limits: GraphLimits
    of_head: bool = False


class EndWarmUp(msgspec.Struct, tag=True, array_like=True):
    """The start is over."""


WorkerCommand = RunStep | ComputeLogits | RunHead | CaptureGraphs | EndWarmUp


class WorkerChannel:
    """Rank 0's channel to some of the workers. Sending never waits, and the steps in flight bound what queues."""

    def __init__(self, rendezvous: Rendezvous | None = None, ranks: range = range(0)) -> None:
        self._encoder = msgspec.msgpack.Encoder(enc_hook=lambda array: np.asarray(array, np.int32).tobytes())
        self._sockets = [_connect(rendezvous, rank) for rank in ranks] if rendezvous else []

    def __len__(self) -> int:
        return len(self._sockets)

    def send(self, command: WorkerCommand) -> None:
        if self._sockets:
            message = self._encoder.encode(command)
            for socket in self._sockets:
                socket.send(message)


class CommandReceiver:
    """A worker's end of a `WorkerChannel`."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        seat = rendezvous.seat
        self._decoder = msgspec.msgpack.Decoder(WorkerCommand, dec_hook=lambda _, data: np.frombuffer(data, np.int32))
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PULL)
        rendezvous.post(f"commands/{seat.rank}", sockets.listen(self._socket, seat.host, seat.secret).encode())

    def receive(self, timeout: float) -> WorkerCommand | None:
        return self._decoder.decode(self._socket.recv()) if self._socket.poll(int(timeout * 1000)) else None


def _connect(rendezvous: Rendezvous, rank: int) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
    socket.sndhwm = socket.linger = 0
    # A port that a dead worker leaves may soon be that of its successor, who must not hear from this rank 0.
    socket.reconnect_ivl = -1
    sockets.connect(socket, rendezvous.read(f"commands/{rank}").decode(), rendezvous.seat.secret)
    return socket
