"""A mixture of experts' MLPs."""

from torch import Tensor, nn

from relight.models.layers.linear import Linear
from relight.ops import Ops
from relight.ops.weights import IntWeight, Weight


class ExpertWeights(Linear):
    """Every expert's matrix of one kind, one below the other. They are never multiplied as a whole."""

    def __init__(self, inputs: int, outputs: dict[str, int], count: int, ops: Ops) -> None:
        super().__init__(inputs, outputs, ops)
        self.count = count

    def pack_for_cpu(self) -> None:
        pass

    def _ordered(self, whole: IntWeight, orders: Tensor) -> list[Weight]:
        """An order for each expert. Loading has checked that its parts agree."""
        return [whole._replace(order=orders[:: len(orders) // self.count].contiguous())]


class Experts(nn.Module):
    """`names` are the checkpoint's for an expert's gate, up and down matrices."""

    def __init__(
        self, hidden: int, width: int, count: int, top_k: int, renormalize: bool, names: tuple[str, str, str], ops: Ops
    ) -> None:
        super().__init__()
        self.ops = ops
        self.count = count
        self.top_k = top_k
        self.renormalize = renormalize
        pairs = {f"{expert}.{name}": width for expert in range(count) for name in names[:2]}
        self.gate_up = ExpertWeights(hidden, pairs, count, ops)
        self.down = ExpertWeights(width, {f"{expert}.{names[2]}": hidden for expert in range(count)}, count, ops)

    def forward(self, x: Tensor, router_logits: Tensor) -> Tensor:
        [gate_up], [down] = self.gate_up.pieces, self.down.pieces
        return self.ops.experts(x, router_logits, gate_up, down, self.top_k, self.renormalize)
