"""What every rank does with a step, on its own shard. All keep the same order, which their streams rely on."""

from torch import Tensor

from relight.engine.handover import HandOver
from relight.engine.ranks.orders import Work
from relight.engine.run.forward import Forward
from relight.engine.run.host_memory import HostMemory
from relight.engine.run.tables import Tables
from relight.engine.schedule.step import Step
from relight.models.layers import CausalLM


class Worker:
    def __init__(self, model: CausalLM, cache: Tensor, tables: Tables, host: HostMemory) -> None:
        self.model, self.cache, self.host = model, cache, host
        self.forward = Forward(model, cache, tables)
        self.hand_over = HandOver()
        self._tables = tables

    def _fill_blocks(self, step: Step | Work) -> None:
        """With the KV that was found elsewhere, before any model runs."""
        self.hand_over.drop(step.dropped)
        self._tables.send(step.new_blocks)
        self.host.copy(step.copies, before_saving=bool(step.saves_ahead))
        self.hand_over.pull(step.pulls)

    def _compute(self, work: Work) -> Tensor:
        """The hidden states."""
        hidden = self.forward.run(work.feed) if work.feed else self.cache.new_empty(0)
        self.hand_over.seal(work.sealed)
        return hidden
