"""Gives the adapters of the running sequences the device's slots, and keeps the sequences whose adapter has none."""

from dataclasses import dataclass, field

from relight.core.record import BATCH_PRIORITY
from relight.engine.scheduler.aging import Aging
from relight.engine.scheduler.queue import Queue
from relight.engine.scheduler.sequence import Sequence


@dataclass(eq=False)
class Slot:
    number: int
    adapter_hash: bytes | None = None  # it stays when its sequences end, so that it need not be loaded again
    running: set[Sequence] = field(default_factory=set)
    last_placement: int = 0
    claimant: Sequence | None = None  # waits for the slot to drain
    last_id: int = 0  # of the newest sequence that the engine had when the slot was claimed

    @property
    def num_requests(self) -> int:
        """Count the running sequences that are not a batch's lines."""
        return sum(each.priority < BATCH_PRIORITY for each in self.running)


class AdapterSlots:
    """A sequence that finds no slot is set aside, so that it holds up no other, and *claims* one.

    A claimed slot is closed to later arrivals, so it drains. Sequences that had already arrived still use it, since
    taking turns one sequence at a time would leave the batch nearly empty.

    All streams pause while an adapter is loaded, so a step loads only one. A sequence that needs a second is
    *postponed* to the next step, and holds up no other either.
    """

    def __init__(self, num_slots: int, waiting: Queue, aging: Aging | None) -> None:
        self._slots = [Slot(number) for number in range(num_slots)]
        self._waiting, self._aging = waiting, aging
        self._set_aside: list[Sequence] = []
        self._postponed: list[Sequence] = []
        self._step_has_load = False
        self._last_id = 0

    @property
    def num_waiters(self) -> int:
        """How many sequences are set aside or postponed. One that was aborted counts until a claim ends."""
        return len(self._set_aside) + len(self._postponed)

    def begin_step(self) -> None:
        """Allow another load, and give the sequences that were postponed their places in the queue back."""
        self._step_has_load = False
        while self._postponed:
            self._waiting.push(self._postponed.pop())

    def note_arrival(self, sequence: Sequence) -> None:
        self._last_id = max(self._last_id, sequence.id)

    def allows(self, sequence: Sequence) -> bool:
        """Say whether a sequence may start, as far as its adapter goes."""
        if sequence.adapter is None:
            return True
        slot = self._find(sequence)
        return slot is not None and not (slot.claimant and slot.running and self._is_closed(slot, sequence))

    def set_aside(self, first: Sequence) -> None:
        """Take the queue's first sequence out of it, until a claim ends."""
        self._waiting.pop(first)
        self._set_aside.append(first)
        if self._find(first):
            return
        # One claim serves all sequences of an adapter. A more urgent sequence takes a claim over.
        own = self._claimed_for(first)
        candidates = [it for it in own or self._slots if not it.claimant or first.priority < it.claimant.priority]
        if candidates:
            slot = min(candidates, key=lambda it: (it.claimant is not None, it.num_requests, len(it.running)))
            slot.claimant, slot.last_id = first, slot.last_id if slot.claimant else self._last_id

    def needs_second_load(self, sequence: Sequence) -> bool:
        """Say whether no slot has a sequence's adapter, in a step that already loads another."""
        if not (self._step_has_load and sequence.adapter):
            return False
        return all(slot.adapter_hash != sequence.adapter.hash for slot in self._slots)

    def postpone(self, first: Sequence) -> None:
        """Take the queue's first sequence out of it, until the next step."""
        self._waiting.pop(first)
        self._postponed.append(first)

    def lines_in_the_way(self) -> list[Sequence]:
        """List the batch's lines that alone keep a request from the slot that it has claimed."""
        if not self._set_aside:
            return []
        claimed = (slot for slot in self._slots if slot.claimant and slot.claimant.priority < BATCH_PRIORITY)
        lines = (line for slot in claimed if not slot.num_requests for line in slot.running)
        return sorted(lines, key=lambda line: line.placement)

    def note_start(self, sequence: Sequence) -> None:
        if sequence.adapter:
            slot = self._find(sequence)
            assert slot, "it was allowed to start"
            self._step_has_load |= slot.adapter_hash != sequence.adapter.hash
            slot.adapter_hash, slot.last_placement = sequence.adapter.hash, sequence.placement
            slot.running.add(sequence)
            sequence.lora_slot = slot.number
            self._end_claims(self._claimed_for(sequence))

    def note_stop(self, sequence: Sequence) -> None:
        if sequence.adapter:
            slot = self._slots[sequence.lora_slot]
            slot.running.remove(sequence)
            if not slot.running:
                self._end_claims([slot])

    def note_end(self, sequence: Sequence) -> None:
        """Note that a sequence has left the engine, perhaps while it waited."""
        if sequence.adapter:
            self._end_claims([slot for slot in self._slots if slot.claimant is sequence])

    def _find(self, sequence: Sequence) -> Slot | None:
        """Return the slot that has a sequence's adapter, or else the idle one that was used longest ago."""
        assert sequence.adapter
        own = next((slot for slot in self._slots if slot.adapter_hash == sequence.adapter.hash), None)
        idle = (slot for slot in self._slots if not slot.running)
        return own or min(idle, key=lambda slot: slot.last_placement, default=None)

    def _claimed_for(self, sequence: Sequence) -> list[Slot]:
        return [slot for slot in self._slots if slot.claimant and slot.claimant.shares_adapter(sequence)]

    def _is_closed(self, slot: Slot, sequence: Sequence) -> bool:
        """Say whether a claim keeps a sequence out. A more urgent one passes, until the claimant is overdue."""
        claimant = slot.claimant
        assert claimant
        if sequence.priority < claimant.priority and not (self._aging and self._aging.is_overdue(claimant)):
            return False
        return sequence.id > slot.last_id or sequence.priority > claimant.priority

    def _end_claims(self, slots: list[Slot]) -> None:
        """Open these slots, and give the sequences that were set aside their places in the queue back."""
        for slot in slots:
            slot.claimant = None
        if not slots:
            return
        self._set_aside = [each for each in self._set_aside if not each.done]
        if self._aging and self._set_aside:  # Or else the more urgent ones would take the slot again.
            self._aging.raise_oldest(self._set_aside)
        while self._set_aside:
            self._waiting.push(self._set_aside.pop())
