"""The sizes of a model's matrices."""

from typing import NamedTuple, Self

from relight.bench.profile.file import DIMENSIONS, Model
from relight.core.model import ModelSpec

# The families whose MLP has two matrices, with the name of its width. The others' have three.
UNGATED = {"falcon": "ffn_hidden_size", "opt": "ffn_dim", "gpt2": "n_inner", "gpt_bigcode": "n_inner"}
TOLERANCE = 0.02  # of a count of parameters, which leaves out norms, biases and learned positions


class Shape(NamedTuple):
    """Parameters are those of an average layer."""

    common: float  # that every token is multiplied by
    expert: float = 0  # of one
    num_experts: int = 0
    experts_per_token: int = 0

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        config, hidden = spec.config, spec.hidden_size
        attention = hidden * (spec.qkv_width + spec.num_heads * spec.head_dim)
        if name := UNGATED.get(config["model_type"]):
            return cls(attention + 2 * hidden * (config[name] or 4 * hidden))
        mlp = 3 * hidden * config["intermediate_size"]
        if config["model_type"] not in ("mixtral", "qwen3_moe"):
            return cls(attention + mlp)
        dense, period = config.get("mlp_only_layers") or [], config.get("decoder_sparse_step", 1)
        sparse = sum(n not in dense and (n + 1) % period == 0 for n in range(spec.num_layers)) / spec.num_layers
        expert = 3 * hidden * config.get("moe_intermediate_size", config["intermediate_size"])
        counts = config["num_local_experts"], config["num_experts_per_tok"]
        return cls(attention + (1 - sparse) * mlp + sparse * hidden * counts[0], sparse * expert, *counts)

    @property
    def active(self) -> float:
        return self.common + self.expert * self.experts_per_token

    @property
    def total(self) -> float:
        return self.common + self.expert * self.num_experts


def outside_layers(model: Model | ModelSpec) -> int:
    """The parameters of the embedding and the head."""
    return model.vocab_size * model.hidden_size * (1 if model.tied_head else 2)


def is_profiled(spec: ModelSpec, model: Model) -> bool:
    parameters = Shape.of(spec).total * spec.num_layers + outside_layers(spec)
    alike = all(getattr(spec, name) == getattr(model, name) for name in DIMENSIONS)
    return alike and abs(parameters / model.num_parameters - 1) < TOLERANCE
