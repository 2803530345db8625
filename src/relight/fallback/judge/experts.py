"""Checks that each module of experts computes what `RoutedExperts` would."""

import copy

import torch
from torch import nn
from transformers.integrations.moe import batched_mm_experts_forward

from relight.fallback.experts import RoutedExperts
from relight.fallback.judge.probing import agree, random_like
from relight.fallback.judge.trace import Trace
from relight.fallback.layers import is_as_its_class
from relight.fallback.skeleton import UnfitError
from relight.ops import reference

PROBED_EXPERTS, PROBED_WIDTH = 3, 16


def read_experts(trace: Trace) -> dict[str, int]:
    """Return the paths of the modules that use transformers' experts interface, with the experts that a token takes."""
    found = {}
    for value in trace.flow.values:
        if value.op == "experts":
            if not _agrees_when_shrunken(trace.model.get_submodule(value.module)):
                raise UnfitError(
                    f"its experts compute something that would not be applied, in {trace.place(value.module)}"
                )
            found[value.module] = value.arguments["expert_ids"].tensor.shape[1]
    return found


def _agrees_when_shrunken(module: nn.Module) -> bool:
    if not is_as_its_class(module) or any(next(child.parameters(), None) is not None for child in module.children()):
        return False
    generator, probe = torch.Generator().manual_seed(0), copy.copy(module)
    first = PROBED_WIDTH * (2 if module.has_gate else 1)
    probe._parameters = {}
    for name, _ in module.named_parameters(recurse=False):
        out_features = PROBED_WIDTH if name.startswith("down") else first
        matrix = (PROBED_WIDTH, out_features) if module.is_transposed else (out_features, PROBED_WIDTH)
        shape = (out_features,) if name.endswith("bias") else matrix
        probe._parameters[name] = nn.Parameter(random_like((PROBED_EXPERTS, *shape), generator), requires_grad=False)
    vars(probe)["num_experts"] = PROBED_EXPERTS
    x, weights = random_like((2, PROBED_WIDTH), generator) * 4, random_like((2, 2), generator)
    expert_ids = torch.tensor([[0, 2], [2, 1]])
    try:
        theirs = batched_mm_experts_forward(probe, x, expert_ids, weights)
        ours = RoutedExperts(probe, reference, top_k=2)
        for name, parameter in ours.named_parameters():
            ours.as_stored(parameter).copy_(getattr(probe, name))
        return agree(theirs, ours(x, expert_ids, weights))
    except Exception:  # its parameters are not the usual ones
        return False
