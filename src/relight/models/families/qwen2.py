"""Qwen2 and 2.5: Mistral with a bias on queries, keys and values."""

from relight.models.families.llama import Attention
from relight.models.families.mistral import Mistral


class Qwen2(Mistral):
    def make_attention(self, layer: int) -> Attention:
        return Attention(self.spec, self.make_attend(layer), self.ops, bias=True)
