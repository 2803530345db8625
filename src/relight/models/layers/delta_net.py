"""Gated DeltaNet: a layer that keeps a recurrent state of a fixed size in place of keys and values."""

import functools
import math

import torch
from torch import Tensor, nn

from relight.core.model import LayerSpec, ModelSpec, Recurrent
from relight.models.base import LayerContext, RecurrentInput
from relight.models.layers.axes import Axis, Heads, KVHeads
from relight.models.layers.linear import RowParallelLinear
from relight.models.layers.norm import Norm
from relight.models.layers.paired import PairedLinear, Projection
from relight.models.layers.per_feature import PerFeatureModule
from relight.ops import Ops
from relight.ops.settings import DeltaRuleWeights

# The ranges from which training draws each head's rate and time step. A token's decay is about exp(-rate * step).
RATES = 1.0, 16.0
TIME_STEPS = 1e-3, 1e-1


class ShortConvolution(PerFeatureModule):
    """Holds the weights of a causal convolution of each channel over the last `width` tokens."""

    def __init__(self, channels: list[Axis], width: int) -> None:
        super().__init__(channels)
        self.weight = nn.Parameter(torch.empty(self.num_features, 1, width))

    def shape_random(self, std: float) -> None:
        self.weight.mul_(self.weight.shape[2] ** -0.5 / std)

    @functools.cached_property
    def taps(self) -> Tensor:
        """The weights as [width, channels]. The first use must come after loading, and before a graph is captured."""
        return self.weight.squeeze(1).T.contiguous()


class GatedDeltaNet(PerFeatureModule):
    """The gated DeltaNet of layer `number` with its projections, under Qwen3.5's names.

    If `stored_by_key_head`, the checkpoint has Qwen3-Next's two input matrices, in which all that belongs to one key
    head lies together.
    """

    KEEPS_FLOAT32 = True  # an error in a decay compounds with every token

    def __init__(self, spec: ModelSpec, number: int, ops: Ops, *, stored_by_key_head: bool = False) -> None:
        layer = spec.layers[number]
        assert isinstance(layer.cache, Recurrent)
        keys, values, gates = KVHeads(layer), Heads(layer), Heads(layer, 1)
        super().__init__([gates])
        self.ops = ops
        if stored_by_key_head:
            wide = _by_key_head("in_proj_qkvz", [keys, keys, values, values], layer)
            narrow = _by_key_head("in_proj_ba", [gates, gates], layer)
        else:
            wide = Projection({"in_proj_qkv": [keys, keys, values], "in_proj_z": values})
            narrow = Projection({"in_proj_b": gates, "in_proj_a": gates})
        self.in_proj = PairedLinear(spec.hidden_size, wide, narrow._replace(usually_dense=True), ops)
        self.conv1d = ShortConvolution([keys, keys, values], layer.cache.conv_width)
        self.A_log = nn.Parameter(torch.empty(layer.num_heads))
        self.dt_bias = nn.Parameter(torch.empty(layer.num_heads))
        self.norm = Norm(layer.head_dim, spec.config["rms_norm_eps"], ops)
        self.out_proj = RowParallelLinear(values, spec.hidden_size, ops)

    def shape_random(self, std: float) -> None:
        """Give the heads decays like those of a model at the start of its training."""
        rates = RATES[0] + torch.special.ndtr(self.A_log / std) * (RATES[1] - RATES[0])
        steps = TIME_STEPS[0] * (torch.special.ndtr(self.dt_bias / std) * math.log(TIME_STEPS[1] / TIME_STEPS[0])).exp()
        self.A_log.copy_(rates.log())
        self.dt_bias.copy_(steps.expm1().log())  # the inverse of softplus

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        step, conv, norm = context.attention, self.conv1d.taps, self.norm
        assert isinstance(step, RecurrentInput)
        assert norm.weight is not None
        wide, narrow = self.in_proj.both(x)
        qkv, z = wide.tensor_split([conv.shape[1]], 1)
        b, a = narrow.chunk(2, 1)
        weights = DeltaRuleWeights(conv, self.A_log, self.dt_bias, norm.weight, norm.eps)
        mixed = self.ops.gated_delta_rule(qkv, z, b, a, weights, step.cache, step.metadata)
        if context.row_filter:
            mixed = context.row_filter.select(mixed)
            context.row_filter.start()
        out: Tensor = self.out_proj(mixed)
        return out


def _by_key_head(name: str, axes: list[Axis], layer: LayerSpec) -> Projection:
    """Describe a stored matrix that has the first key head's share of each of `axes`, then the second's, and so on."""
    key_heads = layer.cache.kv_heads
    widths = [axis.size // key_heads for axis in axes]
    stored = torch.arange(key_heads * sum(widths), device="cpu").view(key_heads, -1)
    return Projection({name: axes}, torch.cat([part.flatten() for part in stored.split(widths, 1)]).tolist())
