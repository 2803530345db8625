"""GPTBigCode (StarCoder, SantaCoder): GPT-2 with ordinary matrices, and mostly with one key and value for all heads."""

from relight.models.families.gpt2 import GPT2, MLP, Attention, GPT2Config, Layer
from relight.models.layers.attention import grouped_qkv_order


class GPTBigCodeConfig(GPT2Config):
    def read_num_kv_heads(self) -> int:
        return 1 if self.values["multi_query"] else self.num_heads


class GPTBigCode(GPT2):
    CONFIG = GPTBigCodeConfig

    def make_layer(self, number: int) -> Layer:
        spec, ops, layer = self.spec, self.ops, self.spec.layers[number]
        scale = layer.head_dim**-0.5 if spec.config["scale_attn_weights"] else 1.0
        attention = Attention(spec, number, ops, scale=scale, transposed=False, stored_order=grouped_qkv_order(layer))
        return Layer(spec, ops, attention, MLP(spec, number, ops, transposed=False))

    def rename(self, stored: str) -> str | None:
        return None if stored == "transformer.bias" else super().rename(stored)  # the causal mask
