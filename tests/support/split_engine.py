"""An engine whose workers are threads of the test's process. Commands and collectives go through real sockets."""

import contextlib
import dataclasses
import queue
import threading

import torch

from relight.core.messages import Activate, Post, Seat
from relight.core.sockets import new_secret
from relight.engine.distributed.rendezvous import Rendezvous
from relight.engine.startup.device import choose_platform
from relight.engine.startup.startup import start_worker
from tests.support.engines import LocalEngine, describe


class ClosedError(Exception):
    pass


class Relay:
    """A rank's link to a front that only passes posts on."""

    def __init__(self, everyone, closed):
        self.inbox, self._everyone, self._closed = queue.SimpleQueue(), everyone, closed

    def send(self, event):
        if self._closed.is_set():
            raise ClosedError
        if isinstance(event, Post):
            for other in self._everyone:
                other.inbox.put(event)

    def receive(self, timeout):
        if self._closed.is_set():
            raise ClosedError
        with contextlib.suppress(queue.Empty):
            return self.inbox.get(timeout=timeout)


@contextlib.contextmanager
def split_engine(folder, tensor=1, stages=1, *, platform=None, vocabulary=None, sizes=None, **options):
    """`sizes` has options that differ by rank."""
    options |= {"tensor_parallel_size": tensor, "pipeline_parallel_size": stages}
    size, secret, closed, relays = tensor * stages, new_secret(), threading.Event(), []
    relays += [Relay(relays, closed) for _ in range(size)]
    rendezvous_points = [Rendezvous(Seat(rank=rank, secret=secret), size, relay) for rank, relay in enumerate(relays)]

    @torch.inference_mode()
    def work(rank):
        try:
            chosen, spec = describe(folder, options | (sizes or {}).get(rank, {}))
            own = dataclasses.replace(choose_platform(chosen, spec, [], rendezvous_points[rank]), **platform or {})
            worker, _ = start_worker(chosen, spec, own, [])
            relays[rank].inbox.put(Activate())
            worker.serve(relays[rank], 0.05)
        except ClosedError:
            pass
        finally:
            closed.set()

    threads = [threading.Thread(target=work, args=(rank,), daemon=True) for rank in range(1, size)]
    for thread in threads:
        thread.start()
    try:
        yield LocalEngine(folder, platform=platform, vocabulary=vocabulary, rendezvous=rendezvous_points[0], **options)
    finally:
        closed.set()
        for thread in threads:
            thread.join(5)
