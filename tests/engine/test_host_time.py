"""The host's share of a step: the front's books, the scheduler and the runner's inputs, with no model between them.

Two loads take steps in turn, so that whatever slows the machine slows both. `-rP` prints the times.
"""

import statistics
import time
from types import SimpleNamespace

import pytest
import torch

from relight.core.messages import Report
from relight.core.packing import RecordUnpacker
from relight.core.params import RequestOutputKind, SamplingParams
from relight.core.shard import Shard
from relight.engine.copies import upload
from relight.engine.kv.layout import CacheLayout, Itemsizes
from relight.engine.kv.sequence_kv import SequenceKV
from relight.engine.kv.store import KVStore, blank_buffer
from relight.engine.runner.inputs import InputBuilder
from relight.engine.runner.tables import Tables
from relight.engine.step import Result
from relight.front.checkpoint.config import describe_model
from relight.front.dispatch.dispatcher import Dispatcher
from relight.front.outputs.processor import OutputProcessor
from relight.front.request import Request
from tests.support.engines import made_up_ready, record
from tests.support.simulation import plain_scheduler

kernels = pytest.importorskip("relight.ops.kernels")  # for their plan of a step, which the references do without

BLOCK, STEPS, OUTPUT, SLACK = 64, 256, 1000, 1.5
PARAMS = SamplingParams(output_kind=RequestOutputKind.FINAL_ONLY)


class Host:
    """Each request is a call of its own, so the engine holds all that wait. They wait for a row, or else for blocks."""

    def __init__(self, spec, running=32, waiting=0, context=2000, free_rows=0):
        rows, blocks = running + free_rows, running * ((context + OUTPUT) // BLOCK + 1)
        # One step takes all prompts, so that the same share of steps start a block whatever the context.
        budget = running * context
        self.scheduler = plain_scheduler(blocks, BLOCK, rows, budget)
        layout = CacheLayout(Shard(spec), BLOCK, Itemsizes(4, 4))
        store = KVStore(layout, torch.empty_like(blank_buffer(layout, 0, torch.float32), device="cpu"))
        self.tables = Tables(store, rows, context + OUTPUT)
        self.inputs = InputBuilder(SimpleNamespace(ops=kernels, spec=spec, shard=layout.shard), store, self.tables)
        self.dispatcher = Dispatcher()
        self.outputs = OutputProcessor(self.dispatcher, None, 2**16)
        unpack = RecordUnpacker().unpack
        engine = SimpleNamespace(send=lambda submit: list(map(self.scheduler.submit, unpack(submit))))
        sizes = {"cache_tokens": blocks * BLOCK, "max_model_len": context + OUTPUT}
        ready = made_up_ready(max_num_seqs=rows, **sizes)
        self.dispatcher.attach(engine, ready)
        for token in range(running):
            self.submit([token] * context)
        self.step()
        for number in range(waiting):
            self.submit([running] * (8 if number else running * OUTPUT + context))  # the first is too long to get in
        self.load = running, waiting

    def submit(self, prompt):
        self.outputs.submit([Request("", None, [record(prompt, OUTPUT)], PARAMS)], lambda _: None)

    def step(self):
        step = self.scheduler.schedule()
        self.tables.update_host(step.kv.table_entries)
        self.tables.update_device(step.kv.table_entries)
        upload(torch.device("cpu"), *self.inputs.make_packets(step.chunks)[0])
        progress = self.scheduler.commit(step, [Result(1 if chunk.samples else None) for chunk in step.chunks])
        self.dispatcher.apply([Report(progress, self.scheduler.load())])
        self.outputs.process_updates()


def slowdown(folder, base, changed):
    spec = describe_model(folder)
    times = {Host(spec, **base): [], Host(spec, **base | changed): []}
    for _ in range(STEPS):
        for host, seconds in times.items():
            began = time.perf_counter()
            host.step()
            seconds.append(time.perf_counter() - began)
    for host in times:
        assert (host.scheduler.load().running, host.scheduler.load().waiting) == host.load
    # Other work on the machine only adds time, and it can fall into step with one of the two loads.
    before, after = (statistics.quantiles(seconds, n=4)[0] for seconds in times.values())
    print(f"{base}: {before * 1e6:.0f} us a step; with {changed}: {after * 1e6:.0f} us")
    return after / before


def keeps_pace(folder, base, changed):
    """A cost in the code shows in every measurement, and one that comes from the machine does not."""
    return any(slowdown(folder, base, changed) < SLACK for _ in range(3))


def test_a_step_grows_no_faster_than_the_batch(tiny):
    assert SLACK < slowdown(tiny, {"running": 32}, {"running": 256}) < 8 * SLACK


@pytest.mark.parametrize("free_rows", [0, 8])
def test_waiting_requests_do_not_slow_a_step(tiny, free_rows):
    assert keeps_pace(tiny, {"free_rows": free_rows}, {"waiting": 10_000})


@pytest.mark.parametrize("base", [{}, {"running": 2, "waiting": 1, "free_rows": 8}], ids=["running", "waiting"])
def test_ten_times_the_context_does_not_slow_a_step(tiny, base):
    assert keeps_pace(tiny, base | {"context": 3000}, {"context": 30_000})


def test_one_step_does_not_hash_all_the_requests_that_share_a_prompt(monkeypatch):
    hashed, keys = [], SequenceKV.keys
    monkeypatch.setattr(SequenceKV, "keys", lambda sequence, end: hashed.append(sequence) or keys(sequence, end))
    scheduler = plain_scheduler(100, BLOCK, 16, 8192)
    for call in range(10_000):
        scheduler.submit(record([1] * 100, call=call))
    scheduler.schedule()
    assert 0 < len(hashed) <= 16
