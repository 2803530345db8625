"""Times steps through the public `AsyncLLM`. The tokens of one step reach the front together, and share a time."""

import asyncio
import bisect
import contextlib
import itertools
import logging
import random
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from relight.bench.profile.file import DIMENSIONS, Engine, Model, Probe, Profile, Window
from relight.bench.profile.grid import probes
from relight.bench.workloads import FIRST_ID, LAST_ID
from relight.core.collector import collector_paused
from relight.core.errors import RelightError
from relight.core.model import STATE_INTERVAL
from relight.core.outputs import RequestOutput
from relight.core.params import RequestOutputKind, SamplingParams
from relight.core.shard import Shard
from relight.core.version import VERSION
from relight.dropin.async_llm import AsyncLLM
from relight.front.outputs.stream import Stream

logger = logging.getLogger(__name__)

WINDOWS = 5  # of each probe
DECODE_STEPS = 6  # in a window without prompts
# Seconds of a probe's load before it is timed. A card runs above its power limit for most of a second, and then slows.
SETTLING = {"cuda": 0.8, "cpu": 0.0}
QUICK_WINDOWS, QUICK_SETTLING = 3, 0.1
ROUND_TRIPS = 9
SERVER_OPTIONS = ["dtype", "kv_cache_dtype", "quantization", "enforce_eager", "block_size", "max_num_seqs", "standby"]
SERVER_OPTIONS += ["gpu_memory_utilization", "kv_cache_memory_bytes"]
ITEMSIZES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1}


def measure(model: str, label: str, options: dict[str, Any], *, quick: bool = False) -> Profile:
    # A server has a standby, which makes its cache smaller. The planner simulates no drafts.
    with AsyncLLM(model, **{"standby": True, "num_speculative_tokens": 0} | options) as llm:
        spec, info = llm.spec, llm.engine_info
        if spec.fallback:
            raise RelightError(f"{spec.architecture} runs through transformers, which the planner does not model")
        shard = Shard(spec)
        state_bytes, kv_per_token = shard.state_bytes(ITEMSIZES[info.dtype]), shard.kv_bytes_per_token(1)
        if not (grid := probes(info, state_bytes / (kv_per_token * ITEMSIZES[info.cache_dtype]))):
            raise RelightError(
                f"a cache of {info.cache_tokens} tokens and sequences of {info.max_model_len} are too small to profile"
            )
        with collector_paused():  # a collection would pass for a slow step
            measured, round_trips = asyncio.run(Prober(llm, quick).run(grid))
    sizes = "weight_bytes", "cache_tokens", "block_size", "max_num_seqs", "max_num_batched_tokens", "graph_tokens"
    return Profile(
        relight=VERSION,
        date=time.strftime("%Y-%m-%d"),
        model=Model(
            name=label,
            num_parameters=info.num_parameters,
            num_active_parameters=info.num_active_parameters,
            num_recurrent_layers=spec.num_layers - len(spec.paged_layers),
            kv_per_token=kv_per_token,
            state_bytes=state_bytes,
            **{name: getattr(spec, name) for name in DIMENSIONS},
        ),
        engine=Engine(
            device="cpu" if info.device == "cpu" else "cuda",
            device_name=info.device_name,
            types=info.types,
            options={name: options[name] for name in SERVER_OPTIONS if name in options},
            cache_itemsize=ITEMSIZES[info.cache_dtype],
            **{name: getattr(info, name) for name in sizes},
        ),
        round_trips=round_trips,
        probes=[probe for probe in measured if probe.windows],
    )


class Prober:
    def __init__(self, llm: AsyncLLM, quick: bool) -> None:
        self._llm = llm
        self._ids = range(FIRST_ID, min(LAST_ID, llm.spec.vocab_size))
        self._rng = random.Random("prompts")
        settling = SETTLING[llm.engine_info.device]
        self._settling = min(settling, QUICK_SETTLING) if quick else settling
        self._windows = QUICK_WINDOWS if quick else WINDOWS

    async def run(self, grid: list[tuple[int, Probe]]) -> tuple[list[Probe], list[float]]:
        measured = []
        for number, (context, probe) in enumerate(grid):
            logger.info("probe %d of %d", number + 1, len(grid))
            windows = await (self._beside_decodes(probe, context) if probe.decodes else self._packed(probe))
            measured.append(msgspec.structs.replace(probe, windows=windows))
        trips = [await self._prefill([self._new(1)]) for _ in range(ROUND_TRIPS)]
        return measured, [round(_first_token(trip) - trip.metrics.arrival_time, 6) for [trip] in trips]

    async def _packed(self, probe: Probe) -> list[Window]:
        """Time steps of prompts alone. The last is left out: no launch delays its report, so it would seem short."""
        prompts = [self._new(probe.prompt_len) for _ in range(probe.prompts * (self._windows + 2))]
        await self._settle([], probe.prompt_len, 2 * probe.prompts)
        outputs = await self._prefill(prompts)
        counts = Counter(map(_first_token, outputs))
        steps = itertools.pairwise(sorted(counts)[:-1])
        return [Window(1, 0, round(end - start, 6)) for start, end in steps if counts[end] == probe.prompts]

    async def _beside_decodes(self, probe: Probe, context: int) -> list[Window]:
        """One decode is the clock. It starts last, so from its first token on, every step has all of them."""
        llm = self._llm
        *others, last = prompts = self._decode_prompts(probe, context)
        length = llm.engine_info.max_model_len - max(map(len, prompts))
        with (
            await llm.submit(others, _params(length), "others") as crowd,
            await llm.submit([last], _params(length, RequestOutputKind.DELTA), "clock", priority=1) as clock,
        ):
            ticks, ends = await _read(clock, DECODE_STEPS), []
            if probe.prompts:
                ends = await self._one_by_one(probe)
            else:
                await asyncio.sleep(self._settling)
                ticks += await _read(clock, 1)  # all that came meanwhile
                ticks += await _read(clock, DECODE_STEPS * self._windows + 1)
        ticks += [output async for _, output in clock]  # Leaving the block has aborted them all.
        decodes = [ticks[-1].metrics.token_times] + [output.metrics.token_times async for _, output in crowd]
        complete = min(times[-1] for times in decodes)  # until then, none had reached its length
        if not probe.prompts:
            moments = [moment for moment in decodes[0] if moment <= complete]
            ends = moments[-DECODE_STEPS * self._windows - 1 :: DECODE_STEPS]
        return [_window(decodes, context, start, end) for start, end in itertools.pairwise(ends) if end <= complete]

    def _decode_prompts(self, probe: Probe, context: int) -> list[list[int]]:
        """Make prompts that end just past whole blocks, which are then all found in the cache.

        Behind a shared prefix their lengths differ a little, so that they do not all write their states in one step.
        """
        prefix, spread = self._known(-1, probe.shared_len), STATE_INTERVAL if probe.shared_len else 1
        length = context - len(prefix) + 1
        return [prefix + self._known(number, length + number % spread) for number in range(probe.decodes)]

    async def _one_by_one(self, probe: Probe) -> list[float]:
        """Return when each step with prompts ended. The first only opens the first window."""
        prefix = self._known(-1, probe.prompt_context)
        steps = [[prefix + self._new(probe.prompt_len) for _ in range(probe.prompts)] for _ in range(self._windows + 1)]
        if prefix:  # A hybrid model keeps the state at a prefix's end only once a second prompt has come with it.
            await self._prefill([prefix + self._new(probe.prompt_len) for _ in range(2)])
        await self._settle(prefix, probe.prompt_len, probe.prompts)
        outputs = [await self._prefill(prompts) for prompts in steps]
        ends = [{_first_token(output) for output in step} for step in outputs]
        hit = all(output.num_cached_tokens == len(prefix) for step in outputs[1:] for output in step)
        return list(map(max, ends)) if hit and all(len(each) == 1 for each in ends[1:]) else []

    async def _settle(self, prefix: list[int], length: int, count: int) -> None:
        deadline = time.monotonic() + self._settling
        while time.monotonic() < deadline:
            await self._prefill([prefix + self._new(length) for _ in range(count)])

    async def _prefill(self, prompts: list[list[int]]) -> list[RequestOutput]:
        with await self._llm.submit(prompts, _params(1)) as stream:
            return [output async for _, output in stream]

    def _new(self, length: int) -> list[int]:
        return self._rng.choices(self._ids, k=length)

    def _known(self, number: int, length: int) -> list[int]:
        """The same number always begins with the same tokens."""
        return random.Random(f"sequence {number}").choices(self._ids, k=length)


def _params(max_tokens: int, kind: RequestOutputKind = RequestOutputKind.FINAL_ONLY) -> SamplingParams:
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, detokenize=False, output_kind=kind)


async def _read(stream: Stream, tokens: int) -> list[RequestOutput]:
    outputs: list[RequestOutput] = []
    with contextlib.suppress(StopAsyncIteration):
        while sum(len(output.outputs[0].token_ids) for output in outputs) < tokens:
            outputs.append((await anext(stream))[1])
    return outputs


def _first_token(output: RequestOutput) -> float:
    return output.metrics.token_times[0]


def _window(decodes: list[Sequence[float]], context: int, start: float, end: float) -> Window:
    made = [[bisect.bisect_right(times, moment) for moment in (start, end)] for times in decodes]
    grown = statistics.fmean(before + after for before, after in made) / 2
    (first, last), clock = made[0], decodes[0]
    before_last = clock[last - 2] - clock[last - 3] if last - first > 1 else 0
    return Window(last - first, context + 1 + round(grown), round(end - start, 6), round(before_last, 6))
