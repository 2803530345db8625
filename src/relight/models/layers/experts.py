"""A mixture of experts' MLPs."""

from torch import Tensor, nn

from relight.models.layers.linear import Linear
from relight.ops import Ops
from relight.ops.weights import IntWeight, Weight


class ExpertWeights(Linear):
    """Every expert's matrix of one kind, one below the other. They are never multiplied as a whole."""

    def __init__(self, in_features: int, out_features: dict[str, int], num_experts: int, ops: Ops) -> None:
        super().__init__(in_features, out_features, ops)
        self.num_experts = num_experts

    def pack_for_cpu(self) -> None:
        pass

    def _ordered(self, whole: IntWeight, orders: Tensor) -> list[Weight]:
        """An order for each expert. Loading has checked that its parts agree."""
        return [whole._replace(order=orders[:: len(orders) // self.num_experts].contiguous())]


class Experts(nn.Module):
    """`names` are the checkpoint's for an expert's gate, up and down matrices."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        renormalize: bool,
        names: tuple[str, str, str],
        ops: Ops,
    ) -> None:
        super().__init__()
        self.ops = ops
        self.num_experts = num_experts
        self.top_k = top_k
        self.renormalize = renormalize
        pairs = {f"{expert}.{name}": intermediate_size for expert in range(num_experts) for name in names[:2]}
        self.gate_up = ExpertWeights(hidden_size, pairs, num_experts, ops)
        self.down = ExpertWeights(
            intermediate_size, {f"{expert}.{names[2]}": hidden_size for expert in range(num_experts)}, num_experts, ops
        )

    def forward(self, x: Tensor, router_logits: Tensor) -> Tensor:
        [gate_up], [down] = self.gate_up.pieces, self.down.pieces
        return self.ops.experts(x, router_logits, gate_up, down, self.top_k, self.renormalize)
