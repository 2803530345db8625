"""A head's keys and values for the tokens that its target has computed."""

from collections.abc import Mapping

from torch import Tensor

from relight.core.model import ModelSpec
from relight.models.base import CausalLM, LayerContext, ModelInput
from relight.models.layers.attention import GatedAttention, SelfAttention
from relight.models.layers.axes import Axis, KVHeads
from relight.models.layers.linear import ColumnParallelLinear
from relight.ops import Ops


class ContextProjection(ColumnParallelLinear):
    """The key and value projections of all the `layers` beside it, as one matrix.

    It runs in every step of the target, so it is worth a second copy: the layers keep theirs, fused with the queries'.
    """

    IS_COPY = True

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        matrices: Mapping[str, Axis] = {
            f"layers.{number}.self_attn.{name}": KVHeads(layer)
            for number, layer in enumerate(spec.layers)
            for name in ("k_proj", "v_proj")
        }
        super().__init__(spec.hidden_size, matrices, ops, bias=spec.config["attention_bias"])

    def store(self, x: Tensor, head: CausalLM, inputs: ModelInput) -> None:
        """Project `x`, [tokens, hidden_size], and write the result to the cache of each layer of `head`."""
        parts, angles = self.parts(x), head.angles(inputs)
        for number, layer in enumerate(head.layers):
            attention, context = layer.self_attn, LayerContext(inputs.attention[number], angles[number])
            assert isinstance(attention, SelfAttention | GatedAttention)
            attention.attn.store(parts[2 * number], parts[2 * number + 1], context, attention.k_norm)
