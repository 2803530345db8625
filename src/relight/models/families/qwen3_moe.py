"""Qwen3-MoE: a norm on each head's query and key, and a mixture of experts for some or all of the MLPs."""

from torch import nn

from relight.core.model import MLPSpec
from relight.models.config.family import MAX_COUNT, MAX_WIDTH, SlidingWindowConfig
from relight.models.decoder import DecoderLayer, DecoderLM
from relight.models.layers.attention import SelfAttention
from relight.models.layers.experts import ExpertNames, SparseMoE
from relight.models.layers.mlp import GatedMLP


class Qwen3MoeConfig(SlidingWindowConfig):
    MAX_SIZES = SlidingWindowConfig.MAX_SIZES | {"moe_intermediate_size": MAX_WIDTH, "decoder_sparse_step": MAX_COUNT}

    def mlp(self, number: int) -> MLPSpec:
        if number in self.values["mlp_only_layers"] or (number + 1) % self.size("decoder_sparse_step"):
            return super().mlp(number)
        return self.experts("moe_intermediate_size")


class Qwen3Moe(DecoderLM):
    CONFIG = Qwen3MoeConfig

    def make_layer(self, number: int) -> nn.Module:
        spec, bias = self.spec, self.spec.config["attention_bias"]
        attention = SelfAttention(spec, number, self.ops, qkv_bias=bias, out_bias=bias, head_norm="rms")
        mlp = self.make_experts(number) if spec.mlps[number].num_experts else GatedMLP(spec, number, self.ops)
        return DecoderLayer(self.make_norm, attention, mlp)

    def make_experts(self, number: int) -> nn.Module:
        renormalize = self.spec.config["norm_topk_prob"]
        return SparseMoE(self.spec, number, self.ops, names=ExpertNames(), renormalize=renormalize)
