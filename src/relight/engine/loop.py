"""The engine's loop: take commands, launch a step, land the oldest one, report."""

import time
from collections import deque
from collections.abc import Callable
from typing import NoReturn

import torch
from msgspec.structs import replace

from relight.core.link import Link, wait_for_any
from relight.core.messages import Abort, Activate, Activated, Command, Event, Progress, Renew, Report, Submit
from relight.core.packing import RecordUnpacker
from relight.engine.errors import is_out_of_memory
from relight.engine.kv.manager import Cache
from relight.engine.kv_transfer.receiver import Outcomes
from relight.engine.runner.pending_step import PendingStep, UpstreamStep
from relight.engine.runner.runner import Runner
from relight.engine.scheduler.scheduler import Scheduler
from relight.engine.step import Step

# When not even one token fits, whoever took the memory gets this long to give it back.
LAST_TRIES, LAST_TRY_PAUSE = 20, 0.1
LONGEST_STALL = 0.05  # seconds between turns while all sequences wait for leases or pulls to end
GRAMMAR_STALL = 0.01  # seconds between turns while they wait for grammars; commands wait that long too


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        steps_in_flight: int,
        *,
        weights_intact: Callable[[], bool],
        peak_memory: Callable[[], int],
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.outcomes: Outcomes | None = None  # of a decode engine's pulls
        self._steps_in_flight = steps_in_flight
        self._weights_intact = weights_intact
        self._peak_memory = peak_memory
        self._flights: deque[PendingStep | UpstreamStep] = deque()
        self._unpacker = RecordUnpacker()
        self._last_tries = 0
        self._stalled = False

    @property
    def busy(self) -> bool:
        return bool(self._flights or len(self.scheduler))

    def advance(self) -> list[Progress]:
        self._note_background_work(cache := self.scheduler.cache)
        step = self.scheduler.schedule()
        may_wait = bool(cache.leases or cache.pulls or self.runner.grammars.busy)
        self._stalled = not (step or self._flights) and len(self.scheduler) > 0 and may_wait
        if step:
            if not self._launch(step):
                return self._undo(step)
            # A launch that had to wait, as for a kernel to load, may have outlasted the step before it, or itself.
            if len(self._flights) < self._steps_in_flight and not self._flights[0].done:
                return []
        return self._land() if self._flights else []

    def serve(self, link: Link[Event, Command], heartbeat: float) -> NoReturn:
        """Every turn ends in a report, so silence means that the engine is stuck. A standby is one with no records."""
        peak = 0
        while True:
            if self._stalled:
                self._wait_out_stall(link, heartbeat)
            command = link.receive(0 if self.busy else heartbeat)
            while command:
                self._obey(command, link)
                command = link.receive(0)
            progress = self.advance()
            if not len(self.scheduler):
                peak = self._peak_memory()
            load = self.scheduler.load(peak)
            link.send(Report(progress, replace(load, stalled=True) if self._stalled else load))

    def _wait_out_stall(self, link: Link[Event, Command], heartbeat: float) -> None:
        if self.runner.grammars.busy:
            self.runner.grammars.wait(min(heartbeat, GRAMMAR_STALL))
        else:
            wait_for_any([link], [self.outcomes.socket] if self.outcomes else [], min(heartbeat, LONGEST_STALL))

    def _obey(self, command: Command, link: Link[Event, Command]) -> None:
        match command:
            case Submit():
                for record in self._unpacker.unpack(command):
                    self.scheduler.submit(record)
            case Abort(ids):
                for sequence_id in ids:
                    self.scheduler.abort(sequence_id)
            case Renew(ids):
                for record_id in ids:
                    self.scheduler.cache.leases.renew(record_id)
            case Activate(failed_tokens):
                if failed_tokens:
                    self.scheduler.budget.shrink(failed_tokens, fatal=True)
                self.scheduler.budget.ease_in()
                link.send(Activated(self._weights_intact()))

    def _note_background_work(self, cache: Cache) -> None:
        """Other threads take the host tier's memory, and pull KV from other engines."""
        self.runner.host.grow(cache.host.slots_wanted)
        cache.host.pool.grow(self.runner.host.num_slots)
        for outcome in self.outcomes or ():
            cache.pulls.note(*outcome)

    def _launch(self, step: Step) -> bool:
        """False if memory ran out. Any other error ends the engine."""
        try:
            self._flights.append(self.runner.launch(step))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or self._last_tries >= LAST_TRIES:
                raise
            return False
        return True

    def _land(self) -> list[Progress]:
        flight = self._flights.popleft()
        if progress := self.scheduler.commit(flight.step, flight.wait_results()):
            self._last_tries = 0
        return progress

    def _undo(self, step: Step) -> list[Progress]:
        progress = [item for _ in range(len(self._flights)) for item in self._land()]
        self.scheduler.undo(step)
        torch.cuda.empty_cache()
        if step.size == 1:
            self._last_tries += 1
            time.sleep(LAST_TRY_PAUSE)
        return progress
