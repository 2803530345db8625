"""Qwen3-MoE: Qwen3 with a mixture of experts for some or all of its MLPs."""

from torch import nn

from relight.models.families.mixtral import Mixture
from relight.models.families.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    def make_mlp(self, layer: int) -> nn.Module:
        config = self.spec.config
        if layer in config["mlp_only_layers"] or (layer + 1) % config["decoder_sparse_step"]:
            return super().make_mlp(layer)
        names = "gate_proj", "up_proj", "down_proj"
        return Mixture(self.spec, config["moe_intermediate_size"], config["norm_topk_prob"], names, self.ops)
