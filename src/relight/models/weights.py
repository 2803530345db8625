"""Builds a model without memory, settles its parameters' shapes and types, and attaches memory to them.

The `loading` package then fills that memory.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from relight.core.model import ModelSpec
from relight.core.quantization import Storage
from relight.core.shard import Shard
from relight.models import ENCODERS, FAMILIES, HEADS
from relight.models.base import CausalLM
from relight.models.layers.attention import PagedAttention
from relight.models.layers.embedding import IndexTable
from relight.models.layers.experts import Experts
from relight.models.layers.linear import Linear
from relight.models.layers.packing import can_pack
from relight.models.layers.paired import PairedLinear
from relight.models.layers.per_feature import PerFeatureModule
from relight.models.parallel.pipeline import keep_stage
from relight.models.parallel.tensor import divide_layers, fit_to_schemes
from relight.models.parallel.vocabulary import divide_vocabulary
from relight.models.pooler import STORED_HEADS, Pooler
from relight.ops import Ops
from relight.ops.collectives import ProcessGroups


def build(spec: ModelSpec, ops: Ops, shard: Shard | None = None, groups: ProcessGroups | None = None) -> CausalLM:
    """Build the model on the meta device, and reduce it to `shard` if one is given.

    A draft head's shard is given the `groups` of its target's.
    """
    with torch.device("meta"):
        model = (HEADS if spec.as_head else FAMILIES | ENCODERS)[spec.architecture].load()(spec, ops)
        if spec.pooler:
            model.set_pooler(Pooler(spec.pooler))
        if spec.vision and model.TOWER:  # last, so that a seed gives the language model the same dummy weights
            model.tower = model.TOWER(spec, ops)
    if shard:
        model.shard, model.groups = shard, groups or ProcessGroups(shard.tensor_size)
    if model.shard.num_stages > 1:
        keep_stage(model)
    if model.shard.tensor_size > 1:
        divide_layers(model)
        if model.embedding.num_embeddings:  # a draft head may use its target's vocabulary
            divide_vocabulary(model)
    if spec.tied_head and model.shard.num_stages == 1:
        model.lm_head.weight = model.embedding.weight
    return model.eval()


def rename(model: CausalLM, stored: str) -> str | None:
    """Return the name that the undivided `model` or its tower has for a stored tensor, or None if it is not used."""
    if model.pooler:
        if in_pooler := model.pooler.rename(stored):
            return f"pooler.{in_pooler}"
        name = model.rename(stored)
        if name and name.startswith("lm_head.") and model.pooler.spec.label_tokens:
            return name
        return None if name and name.startswith(STORED_HEADS) else name
    in_tower = model.tower.rename(stored) if model.tower else None
    return f"tower.{in_tower}" if in_tower else model.rename(stored)


def count(module: nn.Module | None) -> int:
    """Count the parameters of a model or a tower. Call it before `settle`, which packs quantized ones."""
    return 0 if module is None else sum(parameter.numel() for parameter in module.parameters())


def list_experts(model: CausalLM) -> list[Experts]:
    return [module for module in model.modules() if isinstance(module, Experts)]


def count_active(model: CausalLM, size: Callable[[Tensor], int]) -> int:
    """Sum the `size` of what one token uses: not the experts that it passes by, the layers' tables or a tower."""
    table_entries = model.spec.vocab_size * sum(layer.embedding_size for layer in model.spec.layers)
    idle = table_entries * size(model.embedding.weight.new_empty(()))
    idle += sum(map(size, model.tower.parameters())) if model.tower else 0
    for experts in list_experts(model):
        idle += sum(map(size, experts.parameters())) // experts.num_experts * (experts.num_experts - experts.top_k)
    return sum(map(size, model.parameters())) - idle


def settle(model: CausalLM, storage: Storage, dtype: torch.dtype) -> None:
    """Give the parameters their final shapes and types."""
    for path, module in list(model.named_modules()):
        if isinstance(module, PairedLinear) and storage.schemes.get(path) == storage.schemes.get(f"{path}.second"):
            module.join()
    _set_types(model, dtype)
    linears = ((path, module) for path, module in model.named_modules() if isinstance(module, Linear))
    schemes = {linear: storage.schemes[path] for path, linear in linears if path in storage.schemes}
    if model.shard.tensor_size > 1:
        fit_to_schemes(model, schemes)
    for linear, scheme in schemes.items():
        linear.quantize(scheme)
    for module in model.modules():
        if isinstance(module, PagedAttention) and storage.cache_scales:
            module.cache_scales = nn.Parameter(torch.empty(2, dtype=torch.float32, device="meta"))


def _set_types(model: CausalLM, dtype: torch.dtype) -> None:
    owners = (module for module in model.modules() if isinstance(module, PerFeatureModule) and module.KEEPS_FLOAT32)
    types: dict[Tensor, torch.dtype] = {blank: torch.float32 for each in owners for blank in each.parameters(False)}
    types |= {module.indices: torch.int64 for module in model.modules() if isinstance(module, IndexTable)}
    attach(model, [torch.empty(blank.shape, dtype=types.get(blank, dtype), device="meta") for blank in blanks(model)])


def blanks(model: CausalLM) -> list[Tensor]:
    """List the parameters of a model that has no memory yet, in the order that `attach` expects."""
    return list(model.parameters())


def materialize(blank: Tensor, device: torch.device) -> Tensor:
    """Allocate a tensor like `blank` on `device`.

    `torch.empty_like` would import SymPy for a meta tensor, which adds half a second to the start.
    """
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


def count_bytes_to_pack(model: CausalLM) -> int:
    """Count the bytes of the parameters that `pack_for_cpu` replaces."""
    linears = (module for module in model.modules() if isinstance(module, Linear))
    replaced = (each for each in linears if each.quantized or (can_pack(model.dtype) and each.PACKS_FOR_CPU))
    return sum(parameter.nbytes for linear in replaced for parameter in linear.parameters())


def pack_for_cpu(model: CausalLM) -> None:
    """Lay out each linear layer for the CPU, which has no quantized GEMM, so quantized weights become dense first."""
    for module in [module for module in model.modules() if isinstance(module, Linear)]:
        module.dequantize(model.dtype)
        if module.PACKS_FOR_CPU:
            module.pack_for_cpu()
