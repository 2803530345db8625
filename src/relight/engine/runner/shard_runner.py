"""What every rank does with a step, on its own shard. All keep the same order, which their streams rely on."""

from torch import Tensor

from relight.engine.kv.checksums import PageChecksums
from relight.engine.kv.host_store import HostStore
from relight.engine.kv.store import KVStore
from relight.engine.kv_transfer.base import KVTransfer
from relight.engine.runner.commands import RunStep
from relight.engine.runner.encoder_forward import EncoderForward
from relight.engine.runner.forward import Forward
from relight.engine.runner.head_forward import HeadForward, TargetForward
from relight.engine.runner.tables import Tables
from relight.engine.step import KVOps
from relight.models.base import CausalLM
from relight.models.heads.base import DraftHead
from relight.models.lora import LoRASlots


class ShardRunner:
    """A rank's model and cache. Without a `host` there is no host tier, and without a `kv_transfer` no hand-over."""

    def __init__(
        self,
        model: CausalLM,
        store: KVStore,
        tables: Tables,
        host: HostStore | None = None,
        kv_transfer: KVTransfer | None = None,
        checksums: PageChecksums | None = None,  # if the cache is a keeper's
        head: DraftHead | None = None,
        slots: LoRASlots | None = None,
    ) -> None:
        self.model, self.store, self.tables = model, store, tables
        self.host = host or HostStore(store)
        self.kv_transfer = kv_transfer or KVTransfer()
        self.checksums = checksums
        if head and any(layer.stores_kv for layer in head.spec.layers):
            self.forward: Forward = TargetForward(model, head, store, tables, slots)
        else:
            self.forward = (EncoderForward if model.spec.is_encoder else Forward)(model, store, tables, slots)
        self.head = HeadForward(head, store, tables) if head else None

    def prepare_cache(self, ops: KVOps) -> None:
        """Queue what a step does to the cache before any model runs."""
        self.kv_transfer.drop_pulls(ops.dropped_pulls)
        self.tables.update_device(ops.table_entries)
        self.tables.enter_states(ops.new_states)
        self.host.copy(ops.copies, will_save_ahead=bool(ops.saves_ahead))
        if self.checksums:
            self.checksums.note_saves(ops.copies + ops.saves_ahead)
        self.kv_transfer.start_pulls(ops.pulls)

    def run_model(self, command: RunStep) -> Tensor:
        """Queue a step's forward pass, and return its hidden states."""
        hidden = self.forward.run(command.host_input) if command.host_input else self.store.buffer.new_empty(0)
        self.kv_transfer.prepare_offer(command.kv.offered)
        if self.checksums:
            self.checksums.update(command.kv.completed)
        return hidden
