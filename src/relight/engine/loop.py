"""The engine's loop: take commands, launch a step, land the oldest one, report."""

from collections import deque
from typing import NoReturn

from relight.core.link import Link
from relight.core.messages import Abort, Command, Event, Progress, Report, Submit
from relight.engine.run.runner import Flight, Runner
from relight.engine.schedule.scheduler import Scheduler
from relight.engine.start.memory import peak_memory

IDLE_WAIT = 60  # seconds; a command ends the wait at once


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner, steps_in_flight: int) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self._steps_in_flight = steps_in_flight
        self._flights: deque[Flight] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._flights or len(self.scheduler))

    def advance(self) -> list[Progress]:
        if step := self.scheduler.schedule():
            self._flights.append(self.runner.launch(step))
        if not self._flights or (step and len(self._flights) < self._steps_in_flight):
            return []
        flight = self._flights.popleft()
        return self.scheduler.commit(flight.step, flight.land())

    def serve(self, link: Link[Event, Command]) -> NoReturn:
        peak, reported = 0, None
        while True:
            command = link.receive(0 if self.busy else IDLE_WAIT)
            while command:
                self._obey(command)
                command = link.receive(0)
            progress = self.advance()
            if not len(self.scheduler):
                peak = peak_memory(self.runner.cache.device)
            load = self.scheduler.load(peak)
            if progress or load != reported:
                link.send(Report(progress, load))
                reported = load

    def _obey(self, command: Command) -> None:
        match command:
            case Submit(records):
                for record in records:
                    self.scheduler.submit(record)
            case Abort(ids):
                for sequence_id in ids:
                    self.scheduler.abort(sequence_id)
