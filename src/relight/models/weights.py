"""Gives a model its weights in separate moves: build it without memory, settle their types, give it memory, fill that.

Filling from a checkpoint is in `loading`.
"""

import torch
from torch import Tensor, nn

from relight.core.model import ModelSpec
from relight.core.quantization import Storage
from relight.models import family_class
from relight.models.experts import Experts
from relight.models.layers import CausalLM, PagedAttention
from relight.models.linear import Linear
from relight.models.quantized.parameters import Quantized
from relight.ops import Ops

DUMMY_STD = 0.02


def build(spec: ModelSpec, ops: Ops) -> CausalLM:
    with torch.device("meta"):
        model = family_class(spec.architecture)(spec, ops)
    if spec.tied_head:
        model.lm_head.weight = model.embedding.weight
    return model.eval()


def count(model: CausalLM) -> int:
    """Of a model as it is built."""
    return sum(parameter.numel() for parameter in model.parameters())


def count_active(model: CausalLM) -> int:
    """Without the experts that a token is not routed to."""
    mixtures = (module for module in model.modules() if isinstance(module, Experts))
    idle = (each.numel() // mix.count * (mix.count - mix.top_k) for mix in mixtures for each in mix.parameters())
    return count(model) - sum(idle)


def settle(model: CausalLM, storage: Storage, dtype: torch.dtype) -> None:
    """Give the parameters their final shapes and types."""
    attach(model, [torch.empty(blank.shape, dtype=dtype, device="meta") for blank in blanks(model)])
    for path, module in list(model.named_modules()):
        if isinstance(module, Linear) and path in storage.schemes:
            module.quantize(storage.schemes[path])
        elif isinstance(module, PagedAttention) and storage.cache_scales:
            module.cache_scales = nn.Parameter(torch.empty(2, dtype=torch.float32, device="meta"))


def blanks(model: CausalLM) -> list[Tensor]:
    """The parameters of a model that has no memory yet."""
    return list(model.parameters())


def attach(model: CausalLM, memory: list[Tensor]) -> None:
    """Make `memory`, one tensor like each of `blanks`, the model's parameters. Another process may own it."""
    pairs = zip(blanks(model), memory, strict=True)
    replacements = {blank: nn.Parameter(tensor, requires_grad=False) for blank, tensor in pairs}
    for module in model.modules():
        for name, blank in list(module.named_parameters(recurse=False)):
            setattr(module, name, replacements[blank])
    if not memory[0].is_meta:
        model.to(memory[0].device)  # the buffers


def fill_randomly(model: CausalLM, seed: int) -> None:
    generator = torch.Generator(model.embedding.weight.device).manual_seed(seed)
    quantized = [module for module in model.modules() if isinstance(module, Quantized)]
    packed = {parameter for module in quantized for parameter in module.parameters()}
    for parameter in model.parameters():
        if parameter not in packed:
            parameter.normal_(std=DUMMY_STD, generator=generator)
    for weights in quantized:
        weights.randomize(DUMMY_STD, generator)
    for module in model.modules():
        if reset := getattr(module, "reset", None):
            reset()


def pack_for_cpu(model: CausalLM) -> None:
    """The CPU has no product of quantized weights, so those become dense first, a layer at a time."""
    for module in [module for module in model.modules() if isinstance(module, Linear)]:
        module.dequantize(model.embedding.weight.dtype)
        module.pack_for_cpu()
