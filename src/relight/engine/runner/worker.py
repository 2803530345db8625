"""A rank other than the first: it makes the same copies and passes as that one, on its own shard."""

import time
from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

from relight.core.link import Link
from relight.core.messages import Activate, Activated, Command, Event, Load, Report
from relight.engine.errors import StepTooLargeError, is_out_of_memory
from relight.engine.kv.host_store import HostStore
from relight.engine.runner.commands import Capture, CommandReceiver, Order, Score, Warm, Work
from relight.engine.runner.shard_runner import ShardRunner
from relight.engine.runner.tables import Tables
from relight.models.base import CausalLM


class Worker(ShardRunner):
    def __init__(
        self,
        model: CausalLM,
        cache: Tensor,
        tables: Tables,
        host: HostStore,
        orders: CommandReceiver,
        weights_intact: Callable[[], bool],
    ) -> None:
        super().__init__(model, cache, tables, host)
        self._orders = orders
        self._weights_intact = weights_intact
        self._num_tokens = 0  # in the step under way

    def warm_up(self) -> None:
        """Take part in rank 0's rehearsals. The front's limit on a start is the limit on this."""
        while not isinstance(order := self._orders.receive(60), Warm):
            self.obey(order)

    def serve(self, link: Link[Event, Command], heartbeat: float) -> NoReturn:
        beat = Report([], Load())
        while not isinstance(link.receive(heartbeat), Activate):
            link.send(beat)
        link.send(Activated(self._weights_intact()))
        while True:
            due = time.monotonic() + heartbeat
            while (left := due - time.monotonic()) > 0:
                self.obey(self._orders.receive(left))
            link.send(beat)

    def obey(self, order: Order | None) -> None:
        try:
            match order:
                case Work():
                    self._work(order)
                case Score(rows):
                    model = self.model
                    self.forward.score(torch.empty(rows, model.output_size, dtype=model.dtype, device=model.device))
                case Capture(sizes):
                    self.forward.capture_graphs(**sizes)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise StepTooLargeError(self._num_tokens) from error
            raise

    def _work(self, work: Work) -> None:
        self._num_tokens = len(work.feed.arrays[0]) if work.feed else 0
        slots = [source if kind == "restore" else target for kind, source, target in work.copies if kind != "clone"]
        self.host.grow(work.num_slots)
        self.host.wait_for(max([0, *slots, *(slot for _, slot in work.saves_ahead)]))
        self._fill_blocks(work)
        self._compute(work)
        self.host.save(work.saves_ahead)
