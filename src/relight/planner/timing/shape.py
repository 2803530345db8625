"""The sizes of a model's matrices."""

from typing import NamedTuple, Self

from relight.bench.profile.file import DIMENSIONS, Model
from relight.core.model import LayerSpec, ModelSpec, Recurrent

TOLERANCE = 0.02  # of a count of parameters, which leaves out norms, biases and learned positions


class Shape(NamedTuple):
    """The numbers of parameters in an average layer."""

    common: float  # that every token is multiplied by
    expert: float = 0  # of one expert
    num_experts: int = 0
    experts_per_token: int = 0
    embedding: float = 0  # in a table of the layer's own, which is only looked up

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        common = expert = embedding = 0
        for layer, mlp in zip(spec.layers, spec.mlps, strict=True):
            matrices, router = 3 if mlp.gated else 2, mlp.num_experts + mlp.shared_gate
            common += _in_attention(layer, spec.hidden_size)
            common += spec.hidden_size * (matrices * mlp.intermediate_size + router)
            common += 3 * spec.hidden_size * layer.embedding_size  # its projection, its gate and the way back
            embedding += spec.vocab_size * layer.embedding_size
            expert += spec.hidden_size * matrices * mlp.expert_size
        mixture = max(spec.mlps, key=lambda mlp: mlp.num_experts)
        count = spec.num_layers
        return cls(common / count, expert / count, mixture.num_experts, mixture.experts_per_token, embedding / count)

    @property
    def total(self) -> float:
        return self.common + self.expert * self.num_experts + self.embedding


def _in_attention(layer: LayerSpec, hidden_size: int) -> int:
    """Count the parameters of a layer's attention or gated DeltaNet, with its projections."""
    cache, heads = layer.cache, layer.num_heads * layer.head_dim
    kv_matrices = 2 - layer.values_from_keys if layer.kv_source is None else 0
    count = hidden_size * ((2 + layer.output_gate) * heads + kv_matrices * cache.kv_heads * cache.head_dim)
    if isinstance(cache, Recurrent):  # two gates for each value head, and the convolution
        count += hidden_size * 2 * layer.num_heads + cache.kv_heads * cache.channels * cache.conv_width
    return count


def outside_layers(model: Model | ModelSpec) -> int:
    """Count the parameters of the embedding and the head."""
    return model.vocab_size * model.hidden_size * (1 if model.tied_head else 2)


def is_profiled(spec: ModelSpec, model: Model) -> bool:
    """Say whether `spec` has the sizes of the profiled `model`."""
    parameters = Shape.of(spec).total * spec.num_layers + outside_layers(spec)
    alike = all(getattr(spec, name) == getattr(model, name) for name in DIMENSIONS)
    return alike and abs(parameters / model.num_parameters - 1) < TOLERANCE
