"""What the front knows of one replica: its engine, the records that it has, and its last report."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Protocol

from relight.core.handover import Role
from relight.core.messages import Abort, Command, Load, Ready
from relight.core.packing import RecordPacker
from relight.core.record import Record
from relight.front.dispatch.prefixes import PrefixIndex
from relight.front.request import Sample

COUNTERS = "preemptions", "computed_tokens", "recomputed_tokens", "retried_steps", "restored_tokens"


class Engine(Protocol):
    def send(self, command: Command, /) -> None: ...


class ReplicaState:
    """The dispatcher's lock guards all of this."""

    def __init__(self, role: Role = "engine") -> None:
        self.role = role
        self.decodes = False  # as a prefill engine, whether it has samples that it will not hand over
        self.engine: Engine | None = None
        self.samples: dict[int, Sample] = {}  # by record id, oldest first
        self.parked: dict[Sample, None] = {}  # those of a lost engine, which wait for the next one to take its cache
        self.load = Load()
        self.prefixes = PrefixIndex(0)
        self.max_num_seqs = self.cache_tokens = self.max_model_len = 0  # of its latest engine
        self.step_timeout = 0.0
        self.failure: str | None = None  # why it has given up, if it has
        self._packer = RecordPacker()
        self._expected: Engine | None = None  # the next engine, if the packer is already that one's
        self._earlier: Counter[str] = Counter()  # the counts of the engines that are gone

    def expect(self, engine: Engine) -> None:
        """Send the next engine the prompts of the parked samples that were running."""
        self._packer, self._expected = RecordPacker(), engine
        self._packer.send_ahead((sample.record.prompt for sample in self.parked if sample.tokens), engine.send)

    def attach(self, engine: Engine, ready: Ready, has_cache: bool) -> None:
        if engine is not self._expected:
            self._packer = RecordPacker()
        self.engine, self.failure, self._expected = engine, None, None
        self.max_num_seqs, self.cache_tokens = ready.max_num_seqs, ready.cache_tokens
        self.max_model_len, self.step_timeout = ready.max_model_len, ready.step_timeout
        if not has_cache:
            self.prefixes = PrefixIndex(ready.cache_tokens + ready.host_tokens)

    def detach(self) -> list[Sample]:
        """Forget the engine, and return the samples that it had."""
        submitted, self.samples, self.engine = list(self.samples.values()), {}, None
        self._earlier.update({name: getattr(self.load, name) for name in COUNTERS})
        self.load = Load(peak_memory=self.load.peak_memory)
        return submitted

    def has(self, sample: Sample) -> bool:
        return self.samples.get(sample.record.id) is sample

    def submit(self, samples: list[Sample], records: list[Record]) -> None:
        """Send the samples' records. They are noted first, so that an abort after Ctrl-C finds whatever was sent."""
        assert self.engine
        self.samples.update((sample.record.id, sample) for sample in samples)
        try:
            self._packer.submit(records, self.engine.send)
        except Exception:
            for sample in samples:
                self.remove(sample.record.id)
            raise

    def remove(self, record_id: int) -> None:
        """Forget a record that the engine has let go of."""
        del self.samples[record_id]
        self._packer.release(record_id)

    def withdraw(self, samples: Iterable[Sample]) -> None:
        """Abort those of the samples that this replica's engine has."""
        ids = [sample.record.id for sample in samples if self.has(sample)]
        for record_id in ids:
            self.remove(record_id)
        if ids and self.engine:
            self.engine.send(Abort(ids))

    def count(self, name: str) -> int:
        """Sum one of `COUNTERS` over all the engines that this replica has had."""
        return self._earlier[name] + int(getattr(self.load, name))

    @property
    def num_running(self) -> int:
        return min(self.load.running, len(self.samples))

    @property
    def num_waiting(self) -> int:
        """How many samples are not running, which includes those still on their way to the engine."""
        return len(self.samples) - self.num_running

    def status(self) -> dict[str, Any]:
        return {
            "role": self.role,
            "running": self.num_running,
            "waiting": self.num_waiting,
            "computed_tokens": self.count("computed_tokens"),
            "kv": {"total_tokens": self.cache_tokens, "held_tokens": self.load.held_tokens},
            "failure": self.failure,
        }


def sum_groups(replicas: Iterable[ReplicaState]) -> list[dict[str, Any]]:
    """Add up what each kind of cache group takes of the replicas' caches."""
    held: Counter[str] = Counter()
    idle: Counter[str] = Counter()
    for group in (group for replica in replicas for group in replica.load.groups):
        held[group.name] += group.held_tokens
        idle[group.name] += group.idle_tokens
    return [{"name": name, "held_tokens": held[name], "idle_tokens": idle[name]} for name in held]
