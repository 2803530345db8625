"""The replicas' supervisors, which are started, asked and closed as one."""

import concurrent.futures
import contextlib
import threading
from typing import Any

from msgspec.structs import replace

from relight.core import logs
from relight.core.grammar import Vocabulary
from relight.core.messages import Ready
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.front.dispatch.dispatcher import SETTLE_TIMEOUT, Dispatcher
from relight.front.launch import choose_launcher
from relight.front.supervise.crashes import MAX_CRASHES
from relight.front.supervise.supervisor import Supervisor


class Replicas:
    def __init__(self, options: EngineOptions, dispatcher: Dispatcher, environment: dict[str, str]) -> None:
        self._dispatcher = dispatcher
        self._supervisors: list[Supervisor] = []
        with contextlib.ExitStack() as started:
            started.callback(logs.flush)
            launcher = choose_launcher(options, environment)
            started.callback(launcher.close)
            for replica in range(len(options.replicas)):
                self._supervisors.append(Supervisor(options, dispatcher, launcher, replica))
                started.callback(self._supervisors[-1].close)
            started.callback(dispatcher.fail, "the engine has been closed", for_good=True)
            self._started = started.pop_all()

    def start(self, options: EngineOptions, spec: ModelSpec, vocabulary: Vocabulary | None) -> Ready:
        """Start all replicas, and return their combined sizes once all serve. Raise as soon as one cannot.

        `options` are those of the constructor, with the drafter that the checkpoint has settled.
        """
        starts = [supervisor.start(options, spec, vocabulary) for supervisor in self._supervisors]
        for start in concurrent.futures.as_completed(starts):
            start.result()
        return combine([start.result() for start in starts])

    def status(self, patience: float = SETTLE_TIMEOUT) -> dict[str, Any]:
        """Return the reply of `/status`. The dispatcher is asked first, since it may wait `patience` seconds."""
        requests = self._dispatcher.status(patience)
        replicas = [supervisor.status() for supervisor in self._supervisors]
        processes = [process for replica in replicas for process in replica.pop("processes")]
        crashes = [crash for replica in replicas for crash in replica.pop("crashes")]
        are_invariant = [replica.pop("batch_invariant") for replica in replicas]
        recoveries = [recovery for replica in replicas for recovery in replica.pop("recoveries")]
        recoveries.sort(key=lambda recovery: recovery["ended"])
        return {
            "ready": any(replica["ready"] for replica in replicas),
            "batch_invariant": all(are_invariant),
            "restarts": sum(replica["restarts"] for replica in replicas),
            "last_recovery": recoveries[-1] if recoveries else None,
            "recoveries": recoveries[-MAX_CRASHES:],
            "crashes": sorted(crashes, key=lambda crash: crash["time"])[-MAX_CRASHES:],
            "processes": processes,
            **requests,
            "replicas": [own | work for own, work in zip(replicas, requests["replicas"], strict=True)],
        }

    def close(self) -> None:
        # The garbage collector may call this in one of our threads, which closing would wait for.
        if threading.current_thread().name.startswith("relight-"):
            threading.Thread(target=self._started.close, name="relight-close").start()
        else:
            self._started.close()


def combine(readies: list[Ready]) -> Ready:
    """Add up the replicas' caches, and take the smallest of each other limit, since a record may go to any."""
    return replace(
        readies[0],
        device_name=" and ".join(dict.fromkeys(ready.device_name for ready in readies)),
        max_model_len=min(ready.max_model_len for ready in readies),
        max_num_seqs=min(ready.max_num_seqs for ready in readies),
        max_num_batched_tokens=min(ready.max_num_batched_tokens for ready in readies),
        cache_tokens=sum(ready.cache_tokens for ready in readies),
        host_tokens=sum(ready.host_tokens for ready in readies),
        notices=list(dict.fromkeys(notice for ready in readies for notice in ready.notices)),
    )
