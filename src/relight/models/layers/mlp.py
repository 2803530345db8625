"""The gated MLP, and the activations that configs name."""

from torch import Tensor, nn

from relight.core.model import ModelSpec
from relight.models.layers.axes import Intermediate
from relight.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from relight.ops import Ops
from relight.ops.settings import Activation

ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"),
    "relu": "relu",
}


class GatedMLP(nn.Module):
    """The MLP of layer `number`. If `stored_fused`, the checkpoint has the gate and up matrices as one."""

    def __init__(self, spec: ModelSpec, number: int, ops: Ops, *, bias: bool = False, stored_fused: bool = False):
        super().__init__()
        mlp = spec.mlps[number]
        features = Intermediate(mlp.intermediate_size)
        parts = {"gate_proj": features, "up_proj": features}
        self.gate_up_proj = ColumnParallelLinear(
            spec.hidden_size,
            list(parts.values()) if stored_fused else parts,
            ops,
            bias=bias,
            activation=ACTIVATIONS[mlp.activation],
            gated=True,
        )
        self.down_proj = RowParallelLinear(features, spec.hidden_size, ops, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(self.gate_up_proj(x))
        return out
