"""An engine reports a stall only while it has sequences that wait, since the watchdog takes a stall for progress."""

from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from relight.core.messages import Seat
from relight.core.sockets import new_secret
from relight.engine.distributed.rendezvous import Rendezvous
from relight.engine.loop import LONGEST_STALL
from tests.support.checkpoints import ids
from tests.support.engines import LocalEngine, record

HEARTBEAT = 7.0


@pytest.mark.parametrize("has_waiting", [False, True])
def test_leases_stall_an_engine_only_if_a_sequence_waits(tiny, has_waiting, monkeypatch):
    rendezvous = Rendezvous(Seat(role="prefill", secret=new_secret()))
    engine, waits, reports = LocalEngine(tiny, rendezvous=rendezvous, kv_cache_tokens=128).engine, [], []
    monkeypatch.setattr("relight.engine.loop.wait_for_any", lambda links, sockets, timeout: waits.append(timeout))
    engine.scheduler.submit(replace(record(ids(100)), hands_over=True))
    with torch.inference_mode():
        while engine.busy:
            engine.advance()
    assert engine.scheduler.connector.busy
    if has_waiting:
        engine.scheduler.submit(record(ids(100, 1)))

    def send(report):
        reports.append(report.load.stalled)
        if len(reports) == 3:
            raise EOFError

    with pytest.raises(EOFError):
        engine.serve(SimpleNamespace(receive=waits.append, send=send), HEARTBEAT)
    assert reports == [has_waiting] * 3
    assert [wait for wait in waits if wait] == ([LONGEST_STALL] * 2 if has_waiting else [HEARTBEAT] * 3)
