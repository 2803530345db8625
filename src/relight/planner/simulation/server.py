"""A server in simulated time: its front routes requests, hands them over, and notes when their tokens come."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import simpy

from relight.core.collector import collector_paused
from relight.core.handover import KVSource
from relight.core.messages import Progress
from relight.core.record import Record, Sampling
from relight.planner.layout import Pool
from relight.planner.scenario import Scenario
from relight.planner.simulation.engine import IN_PLACE, Engine, Process
from relight.planner.timing.costs import Costs

ELSEWHERE = KVSource()  # for decode instances that are simulated without prefill instances


@dataclass(slots=True)
class Request:
    """Times are the client's, and infinite until they have come."""

    arrival: float
    prompt_len: int  # after the prefix
    output_len: int
    decodes: bool = True  # false if it would go to a decode instance that is not simulated; it then ends there
    made: int = 0  # the tokens that it has when the simulation starts, if it arrived before
    first_token: float = math.inf
    under_way: float = math.inf  # its first token from the engine that finishes it
    end: float = math.inf

    @property
    def ttft(self) -> float:
        return self.first_token - self.arrival

    @property
    def tpot(self) -> float:
        return (self.end - self.first_token) / max(self.output_len - 1, 1)


class Server:
    def __init__(self, scenario: Scenario, pools: Sequence[Pool], requests: Sequence[Request]) -> None:
        self._clock = clock = simpy.Environment()
        self._requests = requests
        self._role = pools[0].instance.role
        self._prefix = [0] * scenario.workload.prefix_len
        self._delay = scenario.fit.round_trip
        # Each pool's engines with their sequences; the one that was chosen longest ago comes first.
        self._loads: list[dict[Engine, int]] = []
        for instance, size in pools:
            costs = Costs(scenario, instance)
            self._loads.append({Engine(clock, scenario, instance, costs, self._hear): 0 for _ in range(size)})
        self._unheard: set[int] = set()  # the requests that have no token yet from the engine that has them
        self._leases: dict[int, Engine] = {}
        clock.process(self._arrive())

    def run(self, until: float | None = None) -> None:
        """Fills in the requests' times."""
        with collector_paused():
            self._clock.run(until)

    @property
    def unmeasured(self) -> float:
        """The share of the engines' time in steps that are larger than any in the profile."""
        engines = [engine for loads in self._loads for engine in loads]
        return sum(engine.unmeasured for engine in engines) / (sum(engine.busy for engine in engines) or 1)

    def _arrive(self) -> Process:
        for number, request in enumerate(self._requests):
            yield self._clock.timeout(max(request.arrival - self._clock.now, 0))
            if request.made:
                self._submit(number, self._loads[-1], IN_PLACE)
            elif self._role != "decode":
                self._submit(number, self._loads[0])
            elif request.output_len > 1:
                request.first_token = request.arrival
                self._submit(number, self._loads[0], ELSEWHERE)
            else:
                request.first_token = request.under_way = request.end = request.arrival

    def _submit(self, number: int, loads: dict[Engine, int], source: KVSource | None = None) -> None:
        """Give a request to the least loaded engine of a pool, with its KV so far at `source` if it has any."""
        request, engine = self._requests[number], min(loads, key=loads.__getitem__)
        loads[engine] = loads.pop(engine) + 1
        self._unheard.add(number)
        prompt = self._prefix + [number + 1] * request.prompt_len
        output = [0] * (request.made or 1) if source else []
        engine.submit(
            Record(
                id=number,
                call=number,
                prompt=prompt,
                sampling=Sampling(max_tokens=request.output_len),
                output=output,
                hands_over=self._role == "prefill" and not source,
                offer=engine.made_up_offer(source, len(prompt) + len(output) - 1) if source else None,
            )
        )

    def _hear(self, engine: Engine, progress: Iterable[Progress]) -> None:
        now, unheard = self._clock.now + self._delay, self._unheard
        for update in [each for each in progress if each.finish or each.id in unheard]:
            request = self._requests[update.id]
            if update.id in unheard:
                unheard.remove(update.id)
                request.first_token, request.under_way = min(request.first_token, now), now
                if holder := self._leases.pop(update.id, None):
                    holder.end_lease(update.id)
            if update.finish or update.offer:
                next(loads for loads in self._loads if engine in loads)[engine] -= 1
            if update.offer and request.decodes:
                self._leases[update.id] = engine
                self._submit(update.id, self._loads[1], update.offer.source)
            elif update.finish or update.offer:
                engine.end_lease(update.id)
                request.end = now
