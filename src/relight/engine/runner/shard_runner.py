"""What every rank does with a step, on its own shard. All keep the same order, which their streams rely on."""

from torch import Tensor

from relight.engine.kv.host_store import HostStore
from relight.engine.kv_transfer import KVTransfer
from relight.engine.runner.commands import Work
from relight.engine.runner.forward import Forward
from relight.engine.runner.tables import Tables
from relight.engine.step import Step
from relight.models.base import CausalLM


class ShardRunner:
    def __init__(self, model: CausalLM, cache: Tensor, tables: Tables, host: HostStore) -> None:
        self.model, self.cache, self.host = model, cache, host
        self.forward = Forward(model, cache, tables)
        self.kv_transfer = KVTransfer()
        self._tables = tables

    def _fill_blocks(self, step: Step | Work) -> None:
        """With the KV that was found elsewhere, before any model runs."""
        self.kv_transfer.drop(step.dropped)
        self._tables.send(step.new_blocks)
        self.host.copy(step.copies, before_saving=bool(step.saves_ahead))
        self.kv_transfer.pull(step.pulls)

    def _compute(self, work: Work) -> Tensor:
        """The hidden states."""
        hidden = self.forward.run(work.feed) if work.feed else self.cache.new_empty(0)
        self.kv_transfer.checksum(work.checksummed)
        return hidden
