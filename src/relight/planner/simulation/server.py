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
    prompt_len: int  # after the prefix, and after its chat's earlier turns
    output_len: int
    decodes: bool = True  # false if it would go to a decode instance that is not simulated; it then ends there
    made: int = 0  # the tokens that it has when the simulation starts, if it arrived before
    follows: bool = False  # whether it is the next turn of the request before it, whose end decides its arrival
    cached: int = 0  # the tokens of its prompt that the engine which finishes it found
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
        self._delay, self._think_time = scenario.fit.round_trip, scenario.workload.think_time
        # Each pool's engines with their sequences; the one that was chosen longest ago comes first.
        self._loads: list[dict[Engine, int]] = []
        for instance, size in pools:
            costs = Costs(scenario, instance)
            self._loads.append({Engine(clock, scenario, instance, costs, self._hear): 0 for _ in range(size)})
        self._unheard: set[int] = set()  # the requests that have no token yet from the engine that has them
        self._leases: dict[int, Engine] = {}
        self._homes: dict[tuple[int, int], Engine] = {}  # by a chat's first request and a pool: where it is cached
        clock.process(self._begin_chats())

    def run(self, until: float | None = None) -> None:
        """Fills in the requests' times."""
        with collector_paused():
            self._clock.run(until)

    @property
    def unmeasured(self) -> float:
        """The share of the engines' time in steps that are larger than any in the profile."""
        engines = [engine for loads in self._loads for engine in loads]
        return sum(engine.unmeasured for engine in engines) / (sum(engine.busy for engine in engines) or 1)

    def _begin_chats(self) -> Process:
        for number, request in enumerate(self._requests):
            if not request.follows:
                yield self._clock.timeout(max(request.arrival - self._clock.now, 0))
                self._arrive(number)

    def _arrive(self, number: int) -> None:
        request = self._requests[number]
        if request.made:
            self._submit(number, len(self._loads) - 1, IN_PLACE)
        elif self._role != "decode":
            self._submit(number, 0)
        elif request.output_len > 1:
            request.first_token = request.arrival
            self._submit(number, 0, ELSEWHERE)
        else:
            request.first_token = request.under_way = request.arrival
            self._end(number, request.arrival)

    def _end(self, number: int, time: float) -> None:
        """Note when a request has ended, and have its chat's next turn arrive after that."""
        self._requests[number].end = time
        if number + 1 < len(self._requests) and self._requests[number + 1].follows:
            arrival = self._requests[number + 1].arrival = time + self._think_time
            self._clock.timeout(max(arrival - self._clock.now, 0)).callbacks.append(lambda _: self._arrive(number + 1))

    def _submit(self, number: int, pool: int, source: KVSource | None = None) -> None:
        """Give a request to a pool, with its KV so far at `source` if it has any.

        A chat begins on the least loaded engine, and stays there.
        """
        request, loads, first = self._requests[number], self._loads[pool], number
        while self._requests[first].follows:
            first -= 1
        engine = self._homes.setdefault((first, pool), min(loads, key=loads.__getitem__))
        loads[engine] = loads.pop(engine) + 1
        self._unheard.add(number)
        prompt = self._prefix.copy()
        for earlier in self._requests[first:number]:
            prompt += [first + 1] * earlier.prompt_len + [0] * earlier.output_len
        prompt += [first + 1] * request.prompt_len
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
                request.cached = update.num_cached
                if holder := self._leases.pop(update.id, None):
                    holder.end_lease(update.id)
            if update.finish or update.offer:
                next(loads for loads in self._loads if engine in loads)[engine] -= 1
            if update.offer and request.decodes:
                self._leases[update.id] = engine
                self._submit(update.id, 1, update.offer.source)
            elif update.finish or update.offer:
                engine.end_lease(update.id)
                self._end(update.id, now)
