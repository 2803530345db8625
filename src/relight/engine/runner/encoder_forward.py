"""An encoder's forward pass: whole sequences end to end, with no padding, no cache and no CUDA graph."""

import itertools

import numpy as np
from torch import Tensor

from relight.core.lora import NO_SLOT
from relight.engine.copies import upload
from relight.engine.runner.forward import Forward, HostInput
from relight.engine.runner.graphs import GraphLimits
from relight.engine.step import Chunk
from relight.models.base import EncoderInput, ModelInput


class EncoderForward(Forward):
    def capture_graphs(self, limits: GraphLimits) -> int:
        return 0

    def prepare(self, chunks: list[Chunk], *, every_token: bool = False) -> tuple[HostInput, list[int]]:
        lengths = np.array([chunk.end for chunk in chunks])
        ends = lengths.cumsum()
        tokens = np.fromiter(itertools.chain.from_iterable([chunk.tokens for chunk in chunks]), np.int32, ends[-1])
        positions = np.arange(ends[-1]) - (ends - lengths).repeat(lengths)
        token_types = positions >= np.repeat([chunk.pair_start or chunk.end for chunk in chunks], lengths)
        plan = self.model.ops.plan_encoder_attention(lengths)
        host_input = HostInput([[tokens, positions, token_types, plan]])
        slots = np.array([chunk.lora_slot for chunk in chunks])
        if self._slots and (slots != NO_SLOT).any():
            host_input.packets[0].append(self.model.ops.plan_lora(slots.repeat(lengths), self._slots.num_slots))
            host_input.adapters = {chunk.lora_slot: chunk.adapter for chunk in chunks if chunk.adapter}
        return host_input, ends.tolist()

    def prepare_sharing_warm_up(self) -> list[HostInput]:
        return []

    def run(self, host_input: HostInput) -> Tensor:
        self._load_adapters(host_input)
        tokens, positions, token_types, plan, *lora_plan = upload(self.model.device, *host_input.packets[0])
        attention = dict.fromkeys(self.model.shard.layers, EncoderInput(plan))
        lora_plans = {len(tokens): lora_plan[0]} if lora_plan else None
        return self._compute_with_adapters(
            ModelInput(
                tokens=tokens, positions=positions, attention=attention, token_types=token_types, lora_plans=lora_plans
            )
        )
