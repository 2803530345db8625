"""The forward passes of a model that has a draft head: the model's own, and the head's."""

import dataclasses

import torch
from torch import Tensor

from relight.engine.kv.store import KVStore
from relight.engine.runner.forward import Forward, HostInput
from relight.engine.runner.tables import Tables
from relight.engine.step import Chunk
from relight.models.base import CausalLM, ModelInput, ModelOutput, RecurrentInput
from relight.models.heads.base import DraftHead
from relight.models.lora import LoRASlots


class TargetForward(Forward):
    """A model's pass that also writes the head's keys and values, whether or not drafts are wanted.

    They follow from hidden states that nobody keeps, so they could not be caught up on. To the cache, the head's layers
    are simply the model's last.
    """

    def __init__(
        self, model: CausalLM, head: DraftHead, store: KVStore, tables: Tables, slots: LoRASlots | None
    ) -> None:
        super().__init__(model, store, tables, slots)
        assert head.spec.as_head
        self._head, self._inner_layers = head, head.spec.as_head.inner_layers
        self._needs_every_token = not self._inner_layers or model.spec.num_layers - 1 in self._inner_layers

    def prepare(self, chunks: list[Chunk], *, every_token: bool = False) -> tuple[HostInput, list[int]]:
        return super().prepare(chunks, every_token=every_token or self._needs_every_token)

    def compute(self, inputs: ModelInput) -> Tensor:
        output: ModelOutput = self.model(dataclasses.replace(inputs, inner_layers=self._inner_layers))
        first, num_layers = self.model.spec.num_layers, self._head.spec.num_layers
        if self._inner_layers:
            hidden = torch.cat([output.inner_states[number] for number in self._inner_layers], dim=1)
        else:
            shift = inputs.attention[first + num_layers]
            assert isinstance(shift, RecurrentInput)
            hidden = self.model.ops.shift_tokens(output.hidden_states, shift.cache, shift.metadata)
        attention = {number: inputs.attention[first + number] for number in range(num_layers)}
        self._head.store_context(dataclasses.replace(inputs, attention=attention, hidden_states=hidden))
        return output.hidden_states


class HeadForward(Forward):
    """One pass of drafting. `carried` has the hidden state that goes with each sequence's token, in their order."""

    def __init__(self, head: DraftHead, store: KVStore, tables: Tables) -> None:
        super().__init__(head, store, tables)
        assert head.spec.as_head
        self._carries = head.spec.as_head.method != "dflash"
        size = tables.num_rows * self._carries, store.layout.shard.spec.hidden_size
        self.carried = torch.zeros(size, dtype=head.dtype, device=store.buffer.device)

    def run_pass(self, host_input: HostInput, num_carried: int) -> Tensor:
        """Queue a pass. Before a step's first, rank 0 has filled `num_carried` rows of `carried`."""
        if num_carried:
            self.model.groups.tensor_parallel.broadcast(self.carried[:num_carried])
        return self.run(host_input)

    def compute(self, inputs: ModelInput) -> Tensor:
        if not self._carries:
            return super().compute(inputs)
        carried = self.carried[: len(inputs.tokens)]
        output: ModelOutput = self.model(dataclasses.replace(inputs, hidden_states=carried))
        assert output.carried_states is not None
        carried.copy_(output.carried_states)
        return output.hidden_states
