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


def sliding_window(spec: ModelSpec, layer: int) -> int:
    """How many keys a query of this layer sees, or 0 for all. Without `layer_types`, every layer has the window."""
    window, kinds = spec.config.get("sliding_window") or 0, spec.config.get("layer_types")
    if not kinds:
        return window
    if kinds[layer] not in ("full_attention", "sliding_attention"):
        raise StartupError(f"layer_types has {kinds[layer]!r}; only full_attention and sliding_attention are supported")
    if kinds[layer] == "sliding_attention" and not window:
        raise StartupError("layer_types has sliding_attention, but sliding_window is null or not in use; set it")
    return window if kinds[layer] == "sliding_attention" else 0


def grouped_lines(spec: ModelSpec) -> list[int] | None:
    """`Linear.lines` for a checkpoint that has each group's queries, key and value together."""
    groups, size = spec.num_kv_heads, spec.num_heads // spec.num_kv_heads
    if groups == 1:
        return None
    places = range(size), [size], [size + 1]
    heads = [group * (size + 2) + place for part in places for group in range(groups) for place in part]
    return [head * spec.head_dim + line for head in heads for line in range(spec.head_dim)]
