"""Mixtral: Mistral with a mixture of experts for each MLP."""

from torch import Tensor, nn

from relight.core.errors import StartupError
from relight.core.model import ModelSpec
from relight.models.families.mistral import Mistral
from relight.models.layers.experts import Experts
from relight.models.layers.linear import Linear
from relight.models.settings import activation
from relight.ops import Ops


class Mixture(nn.Module):
    def __init__(self, spec: ModelSpec, width: int, renormalize: bool, names: tuple[str, str, str], ops: Ops) -> None:
        super().__init__()
        count, top_k = spec.config["num_local_experts"], spec.config["num_experts_per_tok"]
        if activation(spec, "hidden_act") != "silu":
            raise StartupError(f"hidden_act {spec.config['hidden_act']!r} is not supported in experts; only 'silu' is")
        if top_k > count:
            raise StartupError(f"num_experts_per_tok {top_k} exceeds this model's {count} experts; lower it")
        self.gate = Linear(spec.hidden_size, count, ops)
        self.experts = Experts(spec.hidden_size, width, count, top_k, renormalize, names, ops)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.experts(x, self.gate(x))
        return out


class Mixtral(Mistral):
    MLP_NAME = "block_sparse_moe"

    def rename(self, stored: str) -> str | None:
        return super().rename(stored.replace(".mlp.", f".{self.MLP_NAME}."))  # as transformers 5 holds it

    def make_mlp(self, layer: int) -> nn.Module:
        return Mixture(self.spec, self.spec.config["intermediate_size"], True, ("w1", "w3", "w2"), self.ops)
