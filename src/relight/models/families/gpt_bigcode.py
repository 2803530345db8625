"""GPTBigCode (StarCoder, SantaCoder): GPT-2 with ordinary matrices, and mostly with one key and value for all heads."""

from relight.models.families.gpt2 import GPT2
from relight.models.settings import grouped_qkv_order


class GPTBigCode(GPT2):
    TRANSPOSED = False

    def stored_order(self) -> list[int] | None:
        return grouped_qkv_order(self.spec)

    def scale(self, layer: int) -> float:
        return float(self.spec.head_dim**-0.5) if self.spec.config["scale_attn_weights"] else 1.0

    def rename(self, stored: str) -> str | None:
        return None if stored == "transformer.bias" else super().rename(stored)  # the causal mask
