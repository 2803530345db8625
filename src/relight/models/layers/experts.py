"""A mixture of experts' MLPs."""

from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from relight.core.model import MLPSpec, ModelSpec
from relight.models.layers.axes import Intermediate, Undivided
from relight.models.layers.linear import ColumnParallelLinear, Linear, ReplicatedLinear, RowParallelLinear
from relight.models.layers.mlp import ACTIVATIONS, GatedMLP
from relight.models.layers.paired import PairedLinear, Projection
from relight.ops import Ops
from relight.ops.settings import ClampedSwiGLU, ExpertOptions
from relight.ops.weights import IntWeight, Weight


class ExpertNames(NamedTuple):
    """What a checkpoint calls each expert's matrices, and how it arranges them where it stacks all experts."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    # Whether a dense stack is [experts, in_features, out_features]. With None, it is so if it has that shape.
    transposed: bool | None = False
    interleaved: bool = False  # whether the gate's and the up projection's output features alternate in a stack


class ExpertWeights(Linear):
    """Every expert's matrices of one kind, stacked by expert. They are never multiplied as a whole."""

    MATRICES_PER_EXPERT: ClassVar[int]
    PACKS_FOR_CPU = False  # `ops.experts` takes slices of the weights

    def _ordered(self, whole: IntWeight, orders: Tensor) -> list[Weight]:
        """Give the stack one order for each expert. Loading has checked that an expert's matrices agree."""
        return [whole._replace(order=orders[:: self.MATRICES_PER_EXPERT].contiguous())]


class GateUpWeights(ExpertWeights, ColumnParallelLinear):
    MATRICES_PER_EXPERT = 2


class DownWeights(ExpertWeights, RowParallelLinear):
    MATRICES_PER_EXPERT = 1


class Experts(nn.Module):
    """Sends each token through its best experts. If `renormalize`, their shares are made to sum to 1.

    `clamped` takes the place of the MLP's activation, and `logit_scale` multiplies the router's logits.
    """

    def __init__(
        self,
        hidden_size: int,
        mlp: MLPSpec,
        ops: Ops,
        *,
        names: ExpertNames,
        renormalize: bool,
        bias: bool = False,
        clamped: ClampedSwiGLU | None = None,
        logit_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.ops = ops
        self.names = names
        self.hidden_size, self.expert_size = hidden_size, mlp.expert_size
        self.activation = clamped or ACTIVATIONS[mlp.activation]
        self.logit_scale = logit_scale
        self.num_experts = mlp.num_experts
        self.top_k = mlp.experts_per_token
        self.renormalize = renormalize
        features, experts = Intermediate(mlp.expert_size), range(mlp.num_experts)
        gate_up = {f"{expert}.{name}": features for expert in experts for name in (names.gate, names.up)}
        self.gate_up = GateUpWeights(hidden_size, gate_up, ops, bias=bias)
        self.down = DownWeights(features, {f"{expert}.{names.down}": hidden_size for expert in experts}, ops, bias=bias)

    def forward(self, x: Tensor, router_logits: Tensor, expert_scales: Tensor | None = None) -> Tensor:
        """`expert_scales`, [experts], multiplies the chosen experts' shares."""
        [gate_up], [down] = self.gate_up.pieces, self.down.pieces
        options = ExpertOptions(self.activation, self.gate_up.bias, self.down.bias, self.logit_scale, expert_scales)
        return self.ops.experts(x, router_logits, gate_up, down, self.top_k, self.renormalize, options)


class SparseMoE(nn.Module):
    """The router and the experts of layer `number`."""

    def __init__(self, spec: ModelSpec, number: int, ops: Ops, *, names: ExpertNames, renormalize: bool) -> None:
        super().__init__()
        mlp = spec.mlps[number]
        self.gate = ReplicatedLinear(spec.hidden_size, mlp.num_experts, ops, usually_dense=True)
        self.experts = Experts(spec.hidden_size, mlp, ops, names=names, renormalize=renormalize)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.experts(x, self.gate(x))
        return out


class SharedExpertMoE(nn.Module):
    """The router and the experts of layer `number`, and a shared expert that every token takes through a gate."""

    def __init__(self, spec: ModelSpec, number: int, ops: Ops, *, names: ExpertNames, renormalize: bool) -> None:
        super().__init__()
        self.ops = ops
        mlp = spec.mlps[number]
        router = Projection({"gate": Undivided(mlp.num_experts)}, usually_dense=True)
        shared_gate = Projection({"shared_expert_gate": Undivided(1)}, usually_dense=True)
        self.gates = PairedLinear(spec.hidden_size, router, shared_gate, ops)
        self.experts = Experts(spec.hidden_size, mlp, ops, names=names, renormalize=renormalize)
        self.shared_expert = GatedMLP(spec, number, ops)

    def forward(self, x: Tensor) -> Tensor:
        router_logits, shared_gate = self.gates.both(x)
        return self.ops.sigmoid_gate(self.shared_expert(x), shared_gate, self.experts(x, router_logits))
