"""Decides, before a model has memory, which of its layers are quantized and how."""

import msgspec
from torch import Tensor

from relight.core.errors import StartupError
from relight.core.quantization import Quantization, Scheme
from relight.models.base import CausalLM
from relight.models.layers.linear import Linear
from relight.models.loading.stored import FLOATS, Stored
from relight.models.quantized.formats import INDICES, MARKS, act_scales_name


def choose_schemes(
    model: CausalLM, quantization: Quantization, stored: Stored | None, activations: bool
) -> dict[str, Scheme]:
    """Return each quantized layer's scheme, by its path. `activations` says whether the device multiplies in FP8."""
    optional = {module for module in model.modules() if isinstance(module, Linear) and module.usually_dense}
    if model.spec.tied_head or model.spec.optional_head or quantization.head_as_stored:
        optional.add(model.lm_head)
    schemes, scheme_of = {}, quantization.matcher()
    for path, layer in model.named_modules():
        if not isinstance(layer, Linear):
            continue
        names = layer.stored_modules(path)
        # Few configs mention routers, gates and tied heads, so those are dense unless they are stored otherwise.
        if layer in optional and not (stored and any(f"{names[0]}.{mark}" in stored for mark in MARKS)):
            continue
        found = {scheme_of({_spelling(name, stored), *model.aliases(name)}): name for name in names}
        if len(found) > 1:
            raise StartupError(
                f"the quantization_config treats {' and '.join(list(found.values())[:2])} differently, "
                "but they are multiplied as one matrix; use a checkpoint that quantizes them alike"
            )
        [scheme] = found
        # Quantizers drop a draft head, and it is put back afterwards as it was, often without a word in the config.
        if scheme and scheme.format != "dense" and model.spec.as_head and _is_stored_dense(path, names[0], stored):
            continue
        if scheme:
            schemes[path] = msgspec.structs.replace(
                scheme,
                activations=scheme.activations and activations,
                reordered=scheme.reordered or any(_is_shuffled(f"{name}.g_idx", stored) for name in names),
                divided=bool(layer.activation and not layer.gated and stored and act_scales_name(path) in stored),
            )
    return schemes


def _is_stored_dense(path: str, module: str, stored: Stored | None) -> bool:
    """Say whether the layer at `path`, whose first matrix is `module`, is in plain floats, stacked by expert or not."""
    tensors = (stored.peek(name) for name in (f"{module}.weight", f"{path}_proj") if stored and name in stored)
    return any(isinstance(tensor, Tensor) and tensor.dtype in FLOATS for tensor in tensors)


def _is_shuffled(name: str, stored: Stored | None) -> bool:
    """Say whether the `g_idx` tensor `name` has act-order.

    GPTQ's own readers follow `g_idx` whatever `desc_act` says, so a config may leave that out or have it wrong.
    """
    groups = stored.peek(name) if stored and name in stored else None
    return isinstance(groups, Tensor) and groups.dtype in INDICES and bool((groups.flatten().diff() < 0).any())


def _spelling(module: str, stored: Stored | None) -> str:
    """Return the checkpoint's own name for a module, which is the one that a config's rules match."""
    for kind in "weight", *MARKS:
        if stored and f"{module}.{kind}" in stored:
            return stored.spelling(f"{module}.{kind}").removesuffix(f".{kind}")
    return module
