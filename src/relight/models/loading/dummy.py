"""Random weights. Every rank draws those of the whole model, a tensor at a time, and keeps its shard of them."""

import statistics

import torch
from torch import Tensor, nn

from relight.core.quantization import Scheme
from relight.models.base import CausalLM
from relight.models.layers.embedding import Embedding, IndexTable
from relight.models.layers.linear import Linear
from relight.models.layers.norm import Norm
from relight.models.layers.per_feature import PerFeatureModule
from relight.models.quantized.parameters import Fp4Parameters, Fp8Parameters, IntParameters, Quantized, output_chunks
from relight.models.vision.layers import BoundedDense
from relight.models.weights import materialize
from relight.ops.weights import FP4_VALUES, FP8_MAX, pack_codes, to_fp8

STD = 0.02
FP4_SPREAD = statistics.pstdev(FP4_VALUES, mu=0)  # of codes that are all equally likely


def fill_randomly(model: CausalLM, whole: CausalLM, seed: int) -> None:
    """Fill `model` with its shard of the random weights of `whole`, the undivided model, which needs no memory.

    Tensors are drawn in the order of the modules, so reordering a family's attributes changes what a seed gives.
    """
    generator = torch.Generator(model.device).manual_seed(seed)
    _fill_dense(model, whole, generator)
    kept = {path: module for path, module in model.named_modules() if isinstance(module, Linear)}
    for path, module in whole.named_modules():
        if isinstance(module, Linear) and module.quantized is not None:
            out_features, in_features = sum(module.stored_out_features), module.stored_in_features
            _fill_quantized(kept.get(path), module.quantized.scheme, out_features, in_features, generator)
    for module in model.modules():
        if isinstance(module, Norm | BoundedDense):
            module.reset()
        elif isinstance(module, PerFeatureModule):
            module.shape_random(STD)
        elif isinstance(module, IndexTable):
            torch.arange(len(module.indices), out=module.indices)


def _fill_dense(model: CausalLM, whole: CausalLM, generator: torch.Generator) -> None:
    blanks = dict(whole.named_parameters(remove_duplicate=False))
    parts = {
        blanks[name]: (module, parameter)
        for path, module in model.named_modules()
        for name, parameter in module.named_parameters(prefix=path, recurse=False)
        if name in blanks and parameter.numel()
    }
    packed = {each for module in whole.modules() if isinstance(module, Quantized) for each in module.parameters()}
    for blank in whole.parameters():
        if blank in packed or not blank.is_floating_point():
            continue
        module, part = parts.get(blank, (None, None))
        if part is not None and part.shape == blank.shape:
            part.normal_(std=STD, generator=generator)
            continue
        drawn = materialize(blank, generator.device).normal_(std=STD, generator=generator)
        if part is not None:
            part.copy_(_kept(module, drawn))


def _kept(module: nn.Module | None, drawn: Tensor) -> Tensor:
    """Return the part of an undivided weight or bias that `module` keeps."""
    if isinstance(module, Embedding):
        return drawn[module.rows.start : module.rows.stop]
    if isinstance(module, PerFeatureModule):
        return module.kept_rows(drawn)
    assert isinstance(module, Linear)
    if drawn.dim() == 2:
        drawn = drawn[:, module.kept_inputs.start : module.kept_inputs.stop]
    return drawn[module.output_indices()]


def _fill_quantized(
    layer: Linear | None, scheme: Scheme, out_features: int, in_features: int, generator: torch.Generator
) -> None:
    """Draw one quantized matrix, and give `layer` its part. `layer` is None if it belongs to another stage."""
    outputs = layer.output_indices() if layer else torch.arange(0)
    for run in output_chunks(out_features, in_features):
        drawn, spread = _draw(scheme, (run.stop - run.start, in_features), generator)
        places = ((outputs >= run.start) & (outputs < run.stop)).nonzero().flatten()
        if layer and len(places):
            own = drawn[outputs[places] - run.start, layer.kept_inputs.start : layer.kept_inputs.stop]
            _put(layer.quantized, places, own, STD / spread)
    if scheme.reordered:
        order = torch.randperm(in_features, generator=generator, device=generator.device)
        if layer:
            layer.put_order(slice(None), order)


def _draw(scheme: Scheme, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, float]:
    """Draw codes or FP8 values that fill the scheme's range, and return them with the spread of what they stand for."""
    if scheme.is_fp4:
        return torch.randint(16, shape, dtype=torch.uint8, device=generator.device, generator=generator), FP4_SPREAD
    middle = 2 ** (scheme.bits - 1)
    mean, spread = (0.0, FP8_MAX / 4) if scheme.is_fp8 else (middle + 0.5, middle / 3)
    return torch.empty(shape, device=generator.device).normal_(mean, spread, generator=generator), spread


def _put(weights: Quantized | None, places: Tensor, drawn: Tensor, scale: float) -> None:
    """Store `drawn` as the codes or FP8 values of the output features at `places`, all with one `scale`."""
    if isinstance(weights, IntParameters):
        bits = weights.scheme.bits
        weights.codes[:, places] = pack_codes(drawn.clamp_(1, 2**bits - 1).byte(), bits)  # the conversion truncates
        weights.scale_zeros[..., 0], weights.scale_zeros[..., 1] = scale, 2 ** (bits - 1)
    elif isinstance(weights, Fp8Parameters):
        weights.put(places, to_fp8(drawn), drawn.new_tensor(scale))
    elif isinstance(weights, Fp4Parameters):
        ones = weights.channel_scales.new_ones(len(drawn), -(-drawn.shape[1] // weights.group))
        weights.put(places, drawn, ones, scale)
