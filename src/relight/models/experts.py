"""A mixture of experts' MLPs."""

from torch import Tensor, nn

from relight.models.linear import Linear
from relight.ops import Ops


class Stack(Linear):
    """Every expert's matrix of one kind, one below the other. They are never multiplied as a whole."""

    def pack_for_cpu(self) -> None:
        pass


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
        self.gate_up = Stack(hidden, {f"{expert}.{name}": width for expert in range(count) for name in names[:2]}, ops)
        self.down = Stack(width, {f"{expert}.{names[2]}": hidden for expert in range(count)}, ops)

    def forward(self, x: Tensor, router_logits: Tensor) -> Tensor:
        return self.ops.experts(x, router_logits, self.gate_up.matrix, self.down.matrix, self.top_k, self.renormalize)
