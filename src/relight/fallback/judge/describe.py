"""Turns a config into a `ModelSpec` for the fallback, or refuses the architecture. No weight is needed for that."""

import contextlib
import itertools
import json
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from relight.core.errors import StartupError, brief
from relight.core.fallback import Fallback
from relight.core.model import ModelSpec
from relight.fallback.judge import fusions
from relight.fallback.judge.attention import read_attention
from relight.fallback.judge.experts import read_experts
from relight.fallback.judge.fingerprints import fingerprints, first_difference
from relight.fallback.judge.head import read_head
from relight.fallback.judge.norms import find_norms
from relight.fallback.judge.settings import check_overrides, with_overrides
from relight.fallback.judge.trace import Trace
from relight.fallback.skeleton import UnfitError, build_skeleton, builtin_class, has_own_code

DTYPE = torch.bfloat16  # in which a model's own casts show
FEW_TOKENS = 11
MANY_TOKENS = 2**24 + 43  # a prime above any step's size, and any length at which a model changes its ways
MAX_POSITIONS = 2**24


def describe_fallback(
    folder: Path, stored: dict[str, Any], overrides: dict[str, Any], trust_remote_code: bool
) -> ModelSpec:
    """Describe the model whose `config.json` has `stored`."""
    named = (stored | overrides).get("architectures") or stored.get("model_type")
    name = ", ".join(map(repr, named)) if isinstance(named, list) else repr(named)
    try:
        with _quietly(), torch.device("cpu"), torch.inference_mode(False), torch.no_grad():
            config = with_overrides(stored, overrides)
            runs_remote_code = _needs_remote_code(config, trust_remote_code)
            model = _build(folder, config, runs_remote_code)
            check_overrides(stored, overrides, model.config)
            return _describe(folder, config, model, runs_remote_code)
    except StartupError:
        raise
    except Exception as error:  # whatever stops the check is a reason not to serve
        why = (
            error if isinstance(error, UnfitError) else f"it cannot be checked ({type(error).__name__}: {brief(error)})"
        )
        raise StartupError(
            f"architecture {name} in {folder / 'config.json'} is not supported through transformers: {why}"
        ) from None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hide transformers' advice about kernels, caches and masks, none of which is used."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _needs_remote_code(config: dict[str, Any], is_trusted: bool) -> bool:
    if builtin_class(config):
        return False
    if not has_own_code(config):
        raise UnfitError(
            f"transformers {transformers.__version__} has no such model that generates text, "
            f"for model_type {config.get('model_type')!r}"
        )
    if not is_trusted:
        raise UnfitError("it needs the checkpoint's own code; read that, and allow it with --trust-remote-code")
    return True


def _build(folder: Path, config: dict[str, Any], runs_remote_code: bool) -> PreTrainedModel:
    try:
        return build_skeleton(str(folder), config, runs_remote_code, DTYPE)
    except UnfitError:
        raise
    except Exception as error:  # transformers' validators have kinds of their own
        cause = " ".join(str(error).split()) or brief(error)
        raise UnfitError(f"it cannot be built from this config ({type(error).__name__}: {cause})") from error


def _describe(folder: Path, config: dict[str, Any], model: PreTrainedModel, runs_remote_code: bool) -> ModelSpec:
    trace = Trace(model, _choose_num_tokens(model), judged=True, computes=True)
    text = model.config.get_text_config(decoder=True)
    max_positions = getattr(text, "max_position_embeddings", None)
    if trace.attention and not (isinstance(max_positions, int) and max_positions > 1):
        raise UnfitError("its config has no max_position_embeddings, so its longest sequence is not known")
    max_positions = min(max_positions or 0, MAX_POSITIONS)
    layers, calls = zip(*read_attention(trace, max_positions), strict=True)
    head, logit_steps = read_head(trace)
    experts = read_experts(trace)
    _check_other_passes(trace)

    linears = [path for path in fusions.find_linears(trace, DTYPE) if path != head.module]
    mlps = fusions.find_mlps(trace, linears)
    gates = {f"{path}.{name}" for path, mlp in mlps.items() for name in (mlp.gate, mlp.up)}
    plan = Fallback(
        transformers_version=transformers.__version__,
        stored_config=config,
        runs_remote_code=runs_remote_code,
        attention=calls,
        head=head.module,
        logit_steps=tuple(logit_steps),
        linears=tuple(fusions.group_linears(trace, [path for path in linears if path not in gates])),
        mlps=mlps,
        norms=find_norms(trace, DTYPE),
        experts=experts,
        converts_weights=any(isinstance(each, WeightConverter) for each in get_model_conversion_mapping(model)),
        unused=_find_unused(trace),
    )
    embedding, dtype = model.get_input_embeddings(), config.get("dtype") or config.get("torch_dtype")
    vocab_size = trace.logits.tensor.shape[-1]
    if vocab_size > len(embedding.get_parameter("weight")):
        raise UnfitError("its head scores tokens that its embedding lacks")
    outer_eos = {key: value for key, value in config.items() if key == "eos_token_id" and value is not None}
    return ModelSpec(
        folder=str(folder),
        architecture=type(model).__name__,
        vocab_size=vocab_size,
        hidden_size=head.inputs[0].tensor.shape[-1],
        layers=layers,
        max_positions=max_positions,
        tied_head=model.get_submodule(head.module).weight is embedding.weight,
        stored_dtype=dtype if isinstance(dtype, str) else None,
        rope=None,
        config=json.loads(json.dumps(text.to_dict(), default=str)) | outer_eos,
        fallback=plan,
        why_no_vision="it runs through transformers, where only text is served",
    )


def _choose_num_tokens(model: PreTrainedModel) -> int:
    """Return a small prime that divides none of the model's sizes."""
    sizes = {size for tensor in (*model.parameters(), *model.buffers()) for size in tensor.shape}
    sizes |= {size for module in model.modules() for size in vars(module).values() if type(size) is int and size > 0}
    sizes -= {getattr(module, "layer_idx", None) for module in model.modules()} | {0}
    primes = (n for n in itertools.count(FEW_TOKENS) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return next(prime for prime in primes if all(size % prime for size in sizes))


def _check_other_passes(trace: Trace) -> None:
    """Refuse a model that treats a token differently in a step of another size, or counts positions its own way."""
    model, values = trace.model, trace.flow.values
    own = fingerprints(values, trace.num_tokens)
    for num_tokens in 1, MANY_TOKENS:
        other = Trace(model, num_tokens, judged=num_tokens > 1, computes=False)
        theirs = fingerprints(other.flow.values, num_tokens)
        if theirs[other.logits] != own[trace.logits]:
            differing = first_difference(trace.logits, own, theirs), first_difference(other.logits, theirs, own)
            place = trace.place(max((value.module for value in differing if value), key=len, default=""))
            raise UnfitError(f"what it computes depends on the number of tokens or on earlier passes, in {place}")
    unplaced = Trace(model, trace.num_tokens, judged=False, computes=True, placed=False)
    own, theirs = (fingerprints(each.flow.values, trace.num_tokens, by_content=True) for each in (trace, unplaced))
    if theirs[unplaced.logits] != own[trace.logits]:
        raise UnfitError("by itself it numbers its positions otherwise than from 0 upwards")


def _find_unused(trace: Trace) -> tuple[str, ...]:
    """List the parameters that no operation read, outside the modules whose inside is not traced."""
    values, model = trace.flow.values, trace.model
    used = {id(value.tensor) for value in values if value.op == "parameter"}
    opaque = [model.get_submodule(value.module) for value in values if value.op in ("linear", "experts")]
    used |= {id(each) for module in opaque for each in module.parameters()}
    used |= {id(each) for call in trace.attention for each in call.settings.values()}
    return tuple(path for path, each in model.named_parameters(remove_duplicate=False) if id(each) not in used)
