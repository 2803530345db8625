"""Gives a model its weights in separate moves: build it without memory, settle their types, give it memory, fill that.

Filling is in `loading`.
"""

import torch
from torch import Tensor, nn

from relight.core.model import ModelSpec
from relight.core.quantization import Storage
from relight.core.shard import Shard
from relight.models import FAMILIES
from relight.models.base import CausalLM
from relight.models.layers.attention import PagedAttention
from relight.models.layers.experts import Experts
from relight.models.layers.linear import Linear
from relight.models.parallel.pipeline import keep_stage
from relight.models.parallel.tensor import divide_layers, fit_to_schemes
from relight.models.parallel.vocabulary import divide_vocabulary
from relight.ops import Ops
from relight.ops.collectives import ProcessGroups


def build(spec: ModelSpec, ops: Ops, shard: Shard | None = None) -> CausalLM:
    with torch.device("meta"):
        model = FAMILIES[spec.architecture].load()(spec, ops)
    if shard:
        model.shard, model.groups = shard, ProcessGroups(shard.tensor_size)
    if model.shard.num_stages > 1:
        keep_stage(model)
    if model.shard.tensor_size > 1:
        divide_layers(model)
        divide_vocabulary(model)
    if spec.tied_head and model.shard.num_stages == 1:
        model.lm_head.weight = model.embedding.weight
    return model.eval()


def count(model: CausalLM) -> int:
    """Of a model as it is built."""
    return sum(parameter.numel() for parameter in model.parameters())


def count_active(model: CausalLM) -> int:
    """Without the experts that a token is not routed to."""
    mixtures = (module for module in model.modules() if isinstance(module, Experts))
    idle = (
        each.numel() // mix.num_experts * (mix.num_experts - mix.top_k) for mix in mixtures for each in mix.parameters()
    )
    return count(model) - sum(idle)


def settle(model: CausalLM, storage: Storage, dtype: torch.dtype) -> None:
    """Give the parameters their final shapes and types."""
    attach(model, [torch.empty(blank.shape, dtype=dtype, device="meta") for blank in blanks(model)])
    linears = ((path, module) for path, module in model.named_modules() if isinstance(module, Linear))
    schemes = {linear: storage.schemes[path] for path, linear in linears if path in storage.schemes}
    if model.shard.tensor_size > 1:
        fit_to_schemes(model, schemes)
    for linear, scheme in schemes.items():
        linear.quantize(scheme)
    for module in model.modules():
        if isinstance(module, PagedAttention) and storage.cache_scales:
            module.cache_scales = nn.Parameter(torch.empty(2, dtype=torch.float32, device="meta"))


def blanks(model: CausalLM) -> list[Tensor]:
    """The parameters of a model that has no memory yet."""
    return list(model.parameters())


def materialize(blank: Tensor, device: torch.device) -> Tensor:
    """`torch.empty_like` would import SymPy for a meta tensor, which adds half a second to the start."""
    return torch.empty(blank.shape, dtype=blank.dtype, device=device)


def attach(model: CausalLM, memory: list[Tensor]) -> None:
    """Make `memory`, one tensor like each of `blanks`, the model's parameters. Another process may own it."""
    pairs = zip(blanks(model), memory, strict=True)
    replacements = {blank: nn.Parameter(tensor, requires_grad=False) for blank, tensor in pairs}
    for module in model.modules():
        for name, blank in list(module.named_parameters(recurse=False)):
            setattr(module, name, replacements[blank])
    if not memory[0].is_meta:
        model.to(memory[0].device)  # the buffers


def pack_for_cpu(model: CausalLM) -> None:
    """The CPU has no product of quantized weights, so those become dense first, a layer at a time."""
    for module in [module for module in model.modules() if isinstance(module, Linear)]:
        module.dequantize(model.embedding.weight.dtype)
        module.pack_for_cpu()
