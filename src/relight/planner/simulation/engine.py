"""An engine in simulated time: the loop of `engine/loop.py` around the real scheduler, with a clock for a device."""

from collections import deque
from collections.abc import Callable, Generator
from typing import Any

import simpy

from relight.core.handover import KVSource, Offer
from relight.core.messages import Progress
from relight.core.record import Record
from relight.engine.kv.hybrid import make_cache_manager
from relight.engine.kv_transfer.connector import HandOverConnector
from relight.engine.scheduler.scheduler import Scheduler
from relight.engine.step import Result, Step
from relight.planner.layout import Instance
from relight.planner.scenario import Scenario
from relight.planner.timing.costs import Costs
from relight.planner.timing.work import step_work

Process = Generator[simpy.Event, Any, None]

STEPS_IN_FLIGHT = {"cuda": 2, "cpu": 1}
RESULTS = Result(), Result(token=0)  # of a chunk, by whether it samples
IN_PLACE = KVSource()  # its KV takes no time to pull: the sequence was running before the simulation


class Engine:
    def __init__(
        self,
        clock: simpy.Environment,
        scenario: Scenario,
        instance: Instance,
        costs: Costs,
        report: Callable[["Engine", list[Progress]], None],
    ) -> None:
        cache = make_cache_manager(costs.cache.config, costs.cache.num_pages, instance.budget)
        self._connector = HandOverConnector(cache)
        self.scheduler = Scheduler(
            cache,
            max_num_seqs=costs.max_num_seqs,
            max_num_batched_tokens=instance.budget,
            num_stages=instance.pipeline_size,
            connector=self._connector,
        )
        self.busy = 0.0  # seconds of steps
        self.unmeasured = 0.0  # those of steps that are larger than any in the profile
        self._clock = clock
        self._costs = costs
        self._report = report
        self._measured = scenario.fit.measured
        self._prefix_len = scenario.workload.prefix_len
        self._steps_in_flight = max(STEPS_IN_FLIGHT[scenario.profile.engine.device], instance.pipeline_size)
        self._free = [0.0] * instance.pipeline_size  # when each stage will have done what it was given
        self._link_free = 0.0
        self._has_work = clock.event()
        clock.process(self._loop())

    def submit(self, record: Record) -> None:
        self.scheduler.submit(record)
        self._wake()

    def made_up_offer(self, source: KVSource, position: int) -> Offer:
        """Return an offer of the blocks that this engine needs to go on from `position`, with no pages behind them."""
        return Offer(source, [[()] * count for count in self._costs.cache.config.count_blocks_to_resume(position)])

    def end_lease(self, record_id: int) -> None:
        self.scheduler.abort(record_id)
        self._wake()

    def _wake(self) -> None:
        if not self._has_work.triggered:
            self._has_work.succeed()

    def _loop(self) -> Process:
        clock, scheduler = self._clock, self.scheduler
        in_flight: deque[tuple[Step, float]] = deque()  # each with its end
        while True:
            if step := scheduler.schedule():
                launch, end = self._launch(step)
                in_flight.append((step, end))
                if launch:
                    yield clock.timeout(launch)
                if len(in_flight) < self._steps_in_flight and in_flight[0][1] > clock.now:
                    continue
            if in_flight:
                step, end = in_flight.popleft()
                yield clock.timeout(max(end - clock.now, 0))
                self._report(self, scheduler.commit(step, [RESULTS[chunk.samples] for chunk in step.chunks]))
            else:
                self._has_work = clock.event()
                yield self._has_work

    def _launch(self, step: Step) -> tuple[float, float]:
        """Returns for how long that keeps the loop, and when the step will have ended."""
        free, time = self._free, self._clock.now
        for pull in step.kv.pulls:  # one at a time, once the steps before have run
            num_bytes = sum(len(block.pages) for block in pull.targets) * self._costs.cache.page_bytes
            seconds = 0 if pull.source is IN_PLACE else self._costs.pull(num_bytes)
            self._link_free = max(time, free[-1], self._link_free) + seconds
            self._clock.process(self._await_pull(pull.id, self._link_free - time))
        if not step.chunks:
            return 0, max(time, free[-1])
        work, most = step_work(step, self._prefix_len), self._measured
        stages, launch = self._costs.step(work), self._costs.launch(work)
        if len(stages) > 1:  # The last stage launches a step only when it is due, and the others have their own hosts.
            stages, launch = [max(seconds, launch) for seconds in stages], 0
        for stage, seconds in enumerate(stages):
            time = free[stage] = max(max(time, free[stage]) + seconds, time + launch)
        self.busy += stages[0]
        if work.keys > most.keys or work.longest > most.longest or work.tokens > most.tokens:
            self.unmeasured += stages[0]
        return launch, time

    def _await_pull(self, pull_id: int, seconds: float) -> Process:
        yield self._clock.timeout(seconds)
        self._connector.note_outcome(pull_id)
        self._wake()
