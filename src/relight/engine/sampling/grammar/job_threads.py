"""The threads that run grammars' jobs. They start with the engine, so a later shortage of threads does no harm."""

import contextlib
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

from llguidance import LLTokenizer

from relight.engine.sampling.grammar.matchers import Job, JobTools

NUM_THREADS = min(max((os.cpu_count() or 1) // 2, 2), 8)


class JobThreads:
    """Runs grammars' jobs on a pool of threads. Set `has_stuck_thread` to have `replace_if_stuck` renew the pool."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self.has_stuck_thread = False
        self._tokenizer = tokenizer
        self._pool, self._tools = _start_pool(tokenizer)

    def submit(self, job: Job) -> Future[None]:
        return self._pool.submit(_run, job, self._tools)

    def replace_if_stuck(self) -> None:
        """Leave a stuck thread behind, since it cannot be stopped, and cancel the jobs that wait for the old threads.

        If the system has no threads to give, the old ones go on, and the next call tries again.
        """
        if not self.has_stuck_thread:
            return
        with contextlib.suppress(RuntimeError, ValueError):  # Python's error, and llguidance's
            old_pool = self._pool
            self._pool, self._tools = _start_pool(self._tokenizer)
            old_pool.shutdown(wait=False, cancel_futures=True)
            self.has_stuck_thread = False


def _start_pool(tokenizer: LLTokenizer) -> tuple[ThreadPoolExecutor, SimpleQueue[JobTools]]:
    """Make a pool with all of its threads started, and a set of tools for each."""
    pool = ThreadPoolExecutor(NUM_THREADS, "relight-grammar")
    all_started = threading.Event()  # keeps the threads busy, since a pool starts one only while none is idle
    tools: SimpleQueue[JobTools] = SimpleQueue()
    try:
        for _ in range(NUM_THREADS):
            pool.submit(all_started.wait)
            tools.put(JobTools(tokenizer))
    finally:
        all_started.set()
    return pool, tools


def _run(job: Job, idle_tools: SimpleQueue[JobTools]) -> None:
    tools = idle_tools.get()
    try:
        job.run(tools)
    finally:
        idle_tools.put(tools)
