"""Holds every unfinished sample, submits its record, and applies the engine's reports to it."""

import logging
import socket
import threading
from collections.abc import Iterable
from typing import Any

from relight.core.errors import EngineUnavailableError
from relight.core.messages import Abort, Load, Ready, Report, Submit
from relight.core.outputs import RequestOutput
from relight.front.process import EngineProcess
from relight.front.request import Request, Sample

logger = logging.getLogger(__name__)

RECORDS_PER_MESSAGE = 256
SETTLE_TIMEOUT = 2  # seconds that `status` gives the engine to take in the last aborts


class Dispatcher:
    """Reports are read in a thread of its own, so requests advance whatever the caller is doing, in any event loop."""

    def __init__(self, engine: EngineProcess, ready: Ready) -> None:
        self._engine = engine
        self._ready = ready
        self._changed = threading.Condition()  # its lock guards everything here, the requests, and sending
        self._samples: dict[int, Sample] = {}
        self._load = Load()
        self._failure: str | None = None
        self._reader = threading.Thread(target=self._read_reports, name="relight-dispatcher", daemon=True)
        self._reader.start()

    @property
    def failure(self) -> str | None:
        """Why no request can be served, if that is so."""
        return self._failure

    def submit(self, requests: Iterable[Request]) -> None:
        samples = [sample for request in requests for sample in request.samples]
        for first in range(0, len(samples), RECORDS_PER_MESSAGE):
            batch = samples[first : first + RECORDS_PER_MESSAGE]
            with self._changed:
                if self._failure:
                    raise EngineUnavailableError(self._failure)
                batch = [sample for sample in batch if not sample.finish_reason]  # aborted meanwhile
                self._samples.update((sample.record.id, sample) for sample in batch)
                self._engine.send(Submit([sample.record for sample in batch]))

    def abort(self, requests: Iterable[Request]) -> None:
        with self._changed:
            self._end([sample for request in requests for sample in request.samples], "abort")

    def take_output(self, request: Request) -> RequestOutput | None:
        with self._changed:
            return request.take_output() if request.has_news else None

    def status(self) -> dict[str, Any]:
        with self._changed:
            self._changed.wait_for(lambda: self._samples or not self._load.held_tokens, SETTLE_TIMEOUT)
            load, ready, alive = self._load, self._ready, self._failure is None
            running = min(load.running, len(self._samples))
            engine = {"role": "engine", "pid": self._engine.pid, "host": socket.gethostname(), "rank": 0}
            return {
                "ready": alive,
                "restarts": 0,
                "running": running,
                "waiting": len(self._samples) - running,
                "preemptions": load.preemptions,
                "kv": {"total_tokens": ready.cache_tokens, "held_tokens": load.held_tokens},
                "peak_memory_bytes": load.peak_memory,
                "processes": [engine] if alive else [],
            }

    def close(self) -> None:
        self._fail("the engine has been closed")
        self._engine.kill()
        if threading.current_thread() is not self._reader:  # the garbage collector may call this anywhere
            self._reader.join()

    def _read_reports(self) -> None:
        try:
            while not self._failure:
                if isinstance(report := self._engine.receive(60), Report):
                    self._apply(report)
        except Exception as error:  # whatever ends this thread, no request may be left waiting for it
            if not self._failure:
                logger.error("%s", error, exc_info=not isinstance(error, EngineUnavailableError))
            self._fail(str(error))
        finally:
            self._engine.close()

    def _apply(self, report: Report) -> None:
        with self._changed:
            if self._failure:
                return
            self._load = report.load
            stopped: list[int] = []
            touched: dict[Request, None] = {}
            for progress in report.progress:
                if sample := self._samples.get(progress.id):
                    sample.advance(progress)
                    touched[sample.request] = None
                    if sample.finish_reason:
                        del self._samples[progress.id]
                        if not progress.finish:
                            stopped.append(progress.id)
            if stopped:
                self._engine.send(Abort(stopped))
            self._announce(touched)

    def _fail(self, reason: str) -> None:
        with self._changed:
            self._failure = self._failure or reason
            self._load = Load(preemptions=self._load.preemptions, peak_memory=self._load.peak_memory)
            self._end(list(self._samples.values()), "error", reason)

    def _end(self, samples: list[Sample], reason: str, detail: str | None = None) -> None:
        samples = [sample for sample in samples if not sample.finish_reason]
        for sample in samples:
            sample.finish(reason, detail)
            self._samples.pop(sample.record.id, None)
        if samples and not self._failure:
            self._engine.send(Abort([sample.record.id for sample in samples]))
        self._announce({sample.request for sample in samples})

    def _announce(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if request.has_news:
                request.on_news()
        self._changed.notify_all()
