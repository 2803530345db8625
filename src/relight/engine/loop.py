"""The engine's loop: take commands, launch a step, commit the oldest one, and report."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
import zmq
from msgspec.structs import replace

from relight.core.link import Link, wait_for_any
from relight.core.messages import Abort, Activate, Command, Event, Forget, Post, Progress, Renew, Report, Submit
from relight.core.packing import RecordUnpacker
from relight.engine.errors import is_out_of_memory
from relight.engine.runner.pending_step import PendingStep, UpstreamStep
from relight.engine.runner.runner import Runner
from relight.engine.scheduler.scheduler import Scheduler
from relight.engine.step import Step
from relight.engine.take_over import TakeOver

# When not even one token fits, whoever took the memory gets this long to give it back.
LAST_TRIES, LAST_TRY_PAUSE = 20, 0.1
LONGEST_STALL = 0.05  # seconds between turns while all sequences wait for leases or pulls to end
GRAMMAR_STALL = 0.01  # seconds between turns while they wait for grammars; commands wait that long too


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        max_in_flight: int,
        *,
        take_over: TakeOver,
        peak_memory: Callable[[], int],
        wake_sockets: Sequence[zmq.Socket[bytes]] = (),  # a message on one of these ends a stall
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.take_over = take_over
        self._max_in_flight = max_in_flight
        self._peak_memory = peak_memory
        self._wake_sockets = list(wake_sockets)
        self._in_flight: deque[tuple[Step, PendingStep | UpstreamStep]] = deque()
        self._unpacker = RecordUnpacker()
        self._num_last_tries = 0
        self._is_stalled = False

    @property
    def busy(self) -> bool:
        return bool(self._in_flight or len(self.scheduler))

    def advance(self) -> list[Progress]:
        """Launch a step if there is one, and commit the oldest once enough are in flight. Return its progress."""
        self.take_over.poll()
        if not self.take_over.awaits_host_tier:
            self._grow_host_tier()
        step = self.scheduler.schedule()
        may_wait = self.scheduler.connector.busy or self.runner.grammars.busy
        self._is_stalled = not (step or self._in_flight) and len(self.scheduler) > 0 and may_wait
        if step:
            if not self._launch(step):
                return self._undo(step)
            # A launch that had to wait, as for a kernel to load, may have outlasted the step before it, or itself.
            _, oldest = self._in_flight[0]
            if len(self._in_flight) < self._max_in_flight and not oldest.done:
                return []
        return self._commit_oldest() if self._in_flight else []

    def serve(self, link: Link[Event, Command], heartbeat: float) -> NoReturn:
        """Run the loop. Every turn ends in a report, so silence means that it is stuck. A standby has no records."""
        peak = 0
        while True:
            if self._is_stalled:
                self._wait_out_stall(link, heartbeat)
            command = link.receive(0 if self.busy else heartbeat)
            while command:
                self._execute(command, link)
                command = link.receive(0)
            progress = self.advance()
            if not len(self.scheduler):
                peak = self._peak_memory()
            load = self.scheduler.load(peak)
            link.send(Report(progress, replace(load, stalled=True) if self._is_stalled else load))

    def _wait_out_stall(self, link: Link[Event, Command], heartbeat: float) -> None:
        if self.runner.grammars.busy:
            self.runner.grammars.wait(min(heartbeat, GRAMMAR_STALL))
        else:
            wait_for_any([link], self._wake_sockets, min(heartbeat, LONGEST_STALL))

    def _execute(self, command: Command, link: Link[Event, Command]) -> None:
        match command:
            case Submit():
                for record in self._unpacker.unpack(command):
                    self.scheduler.submit(record)
            case Abort(ids):
                for sequence_id in ids:
                    self.scheduler.abort(sequence_id)
            case Renew(ids):
                for record_id in ids:
                    self.scheduler.connector.renew_lease(record_id)
            case Forget():
                self.scheduler.cache.forget()
            case Activate(failed_tokens):
                activated = self.take_over.begin(command)
                if failed_tokens:
                    self.scheduler.budget.shrink(failed_tokens, fatal=True)
                if command.takes_over:
                    self.scheduler.budget.ease_in()
                link.send(activated)
            case Post():
                self.take_over.note_post(command)

    def _grow_host_tier(self) -> None:
        """Ask for the host memory that will soon be needed, and give the scheduler what has come so far."""
        tier, store = self.scheduler.cache.host, self.runner.shard.host
        store.grow(tier.num_pages_wanted)
        tier.pool.grow(self.take_over.num_host_pages)

    def _launch(self, step: Step) -> bool:
        """Launch a step, and return False if memory ran out. Any other error ends the engine."""
        try:
            self._in_flight.append((step, self.runner.launch(step)))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or self._num_last_tries >= LAST_TRIES:
                raise
            return False
        return True

    def _commit_oldest(self) -> list[Progress]:
        step, pending = self._in_flight.popleft()
        progress = self.scheduler.commit(step, pending.wait_results())
        if progress:
            self._num_last_tries = 0
        return progress

    def _undo(self, step: Step) -> list[Progress]:
        """Commit the steps before one that ran out of memory, and then have the scheduler forget it."""
        progress = [item for _ in range(len(self._in_flight)) for item in self._commit_oldest()]
        was_smallest = 1 in (step.size, self.scheduler.budget.tokens)
        self.scheduler.undo(step)
        torch.cuda.empty_cache()
        if was_smallest:
            self._num_last_tries += 1
            time.sleep(LAST_TRY_PAUSE)
        return progress
