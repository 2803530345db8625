"""How a model of transformers' is run, as plain data. The front works this out once, and every engine follows it.

A *path* is a module's or a parameter's name in transformers' model.
"""

import msgspec

from relight.core.errors import StartupError
from relight.core.options import EngineOptions
from relight.core.quantization import Quantization


class AttentionCall(msgspec.Struct, frozen=True):
    """One call of the attention interface. Each has a layer of the cache, whose `LayerSpec` has its heads."""

    scale: float
    cap: float
    fuses_rope: bool = False  # whether the kernel that stores the keys also rotates them and the queries


class FusedNorm(msgspec.Struct, frozen=True):
    kind: str  # an `ops.settings.NormKind`
    eps: float


class FusedMLP(msgspec.Struct, frozen=True):
    """A module that computes down(activation(gate(x)) * up(x)), by the names of its children."""

    gate: str
    up: str
    down: str
    activation: str  # an `ops.settings.Activation`


class LogitStep(msgspec.Struct, frozen=True):
    """What the model does to its logits after the head: a tensor's method, with at most one number."""

    method: str
    operand: float | None = None


class Fallback(msgspec.Struct, frozen=True, kw_only=True):
    transformers_version: str
    stored_config: dict[str, object]  # config.json with the overrides
    runs_remote_code: bool
    attention: tuple[AttentionCall, ...]  # in the order of the calls
    head: str
    logit_steps: tuple[LogitStep, ...]
    linears: tuple[tuple[str, ...], ...]  # the paths in one tuple are siblings with one input, and share a GEMM
    mlps: dict[str, FusedMLP]
    norms: dict[str, FusedNorm]
    experts: dict[str, int]  # for each module of experts, how many of them a token takes
    converts_weights: bool  # whether transformers splits, joins or reorders stored tensors as it loads them
    unused: tuple[str, ...]  # parameters that text never reaches, such as a vision tower's


def check_fallback_options(
    architecture: str, plan: Fallback, quantization: Quantization | None, options: EngineOptions
) -> None:
    """Refuse the options that need a family's own file."""
    for role, own in options.replicas:
        for name in "tensor_parallel_size", "pipeline_parallel_size":
            if (size := getattr(own, name)) > 1:
                raise StartupError(
                    f"{f'{role}_' if options.is_split else ''}{name} {size} cannot be used with {architecture}, "
                    "because a model that runs through transformers cannot be divided among ranks; "
                    "--data-parallel-size runs a copy on each GPU"
                )
    if quantization and (plan.experts or plan.converts_weights):
        obstacle = "it has experts" if plan.experts else "its weights are rearranged as they load"
        raise StartupError(
            f"quantization {quantization.method!r} cannot be used with {architecture}, because it runs through "
            f"transformers and {obstacle}; use a checkpoint in 16 bits, without --quantization"
        )
    has_cache_scales = quantization and (quantization.cache_scales or quantization.may_have_cache_scales)
    if has_cache_scales and options.kv_cache_dtype != "auto":
        raise StartupError(
            f"kv_cache_dtype {options.kv_cache_dtype!r} cannot be used with {architecture}, because it runs through "
            "transformers, where the checkpoint's scales for the cache would not be applied; leave the option out"
        )
