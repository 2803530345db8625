"""What several families read from their configs in the same way."""

from relight.core.errors import StartupError
from relight.core.model import ModelSpec
from relight.ops.settings import Activation

ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"),
    "relu": "relu",
}


def activation(spec: ModelSpec, key: str) -> Activation:
    if (name := spec.config[key]) not in ACTIVATIONS:
        raise StartupError(f"{key} {name!r} is not supported; the supported ones are {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def grouped_qkv_order(spec: ModelSpec) -> list[int] | None:
    """`Linear.lines` for a checkpoint that has each group's queries, key and value together."""
    groups, size = spec.num_kv_heads, spec.num_heads // spec.num_kv_heads
    if groups == 1:
        return None
    places = range(size), [size], [size + 1]
    heads = [group * (size + 2) + place for part in places for group in range(groups) for place in part]
    return [head * spec.head_dim + dim for head in heads for dim in range(spec.head_dim)]
