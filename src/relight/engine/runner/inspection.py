"""What every rank does when its engine takes over: it checks all that a dead engine may have written to."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal

from relight.core.messages import Activate
from relight.engine.distributed.rendezvous import Rendezvous
from relight.engine.kv.adoption import Verified
from relight.engine.runner.shard_runner import ShardRunner

Tier = Literal["device", "host"]


def post_key(tier: Tier, rank: int) -> str:
    return f"verified/{tier}/{rank}"


def size_key(rank: int) -> str:
    return f"host pages/{rank}"


class Inspection:
    """Posts which pages match their checksums. The host tier is slow to read, so it is checked beside the steps.

    From then on it also posts how many host pages this rank has, since its keeper may stop handing them out.
    """

    def __init__(
        self, shard: ShardRunner, rendezvous: Rendezvous, check_weights: Callable[[], Callable[[], bool]]
    ) -> None:
        self.check_weights = check_weights
        self._checksums, self._host, self._rendezvous = shard.checksums, shard.host, rendezvous
        self._of_host: Future[Verified] | None = None
        self._num_posted_pages: int | None = None

    def begin(self, command: Activate) -> None:
        if not self._checksums:
            return
        if command.empties_cache:
            self._checksums.clear()
        rows, host_rows = self._checksums.read_rows()
        self._post("device", self._checksums.verify(rows))
        verify = functools.partial(self._checksums.verify, host_rows)
        self._of_host = self._host.inherit(self._checksums.last_used(host_rows), verify)

    def poll(self) -> None:
        checked = self._of_host if self._of_host and self._of_host.done() else None
        # The size goes first, so that rank 0 knows of every page that it adopts.
        if self._checksums and self._host.num_pages != self._num_posted_pages:
            self._num_posted_pages = self._host.num_pages
            self._rendezvous.post(size_key(self._rendezvous.seat.rank), b"%d" % self._num_posted_pages)
        if checked:
            self._post("host", checked.result())
            self._of_host = None

    def _post(self, tier: Tier, verified: Verified) -> None:
        self._rendezvous.post(post_key(tier, self._rendezvous.seat.rank), verified.to_bytes())
