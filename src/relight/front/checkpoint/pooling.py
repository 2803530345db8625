"""Decides whether a checkpoint is served as a pooling model, and describes it if so."""

import functools
import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from relight.core import checks
from relight.core.errors import InvalidRequestError, StartupError
from relight.core.model import ModelSpec, SafeLength, length_limit
from relight.core.options import SPLIT_OPTIONS, EngineOptions
from relight.core.pooler import PoolerSpec, Task
from relight.front.checkpoint import hub
from relight.front.checkpoint.classifier import describe_classifier, with_token_ids
from relight.front.checkpoint.config import describe_with
from relight.front.checkpoint.pooler_config import PoolerConfig, read_pooler_config
from relight.front.checkpoint.sentence_transformers import Pipeline, read_pipeline
from relight.models import ENCODERS, FAMILIES
from relight.text.tokenizer import Tokenizer

ARCHITECTURE = re.compile(r"(?P<body>\w+?)(?P<head>LMHeadModel|Model|For[A-Z]\w+)")
GENERATING_HEADS = "ForCausalLM", "LMHeadModel", "ForConditionalGeneration"
CLASSIFYING_HEAD = "ForSequenceClassification"
EMBEDDING_HEADS = "Model", "ForMaskedLM", "ForPreTraining"
# The keys of a config that describe the pooling. They may be overridden, although no family knows them.
POOLING_KEYS = {
    *("classifier_from_token", "is_original_qwen3_reranker", "method", "num_labels", "id2label", "label2id"),
    *("is_matryoshka", "matryoshka_dimensions", "sentence_transformers", "sbert_ce_default_activation_function"),
    "auto_map",
}
CACHE_OPTIONS = "kv_cache_tokens", "kv_cache_memory_bytes", "block_size", "swap_space", "gpu_memory_utilization"
SAMPLING_OPTIONS = "generation_config", "override_generation_config", "max_logprobs"


def describe_pooling(folder: Path, options: EngineOptions) -> ModelSpec | None:
    """Describe the model in `folder` as a pooling model, or return None if it is to generate."""
    file, overrides = folder / hub.CONFIG_FILE, options.hf_overrides or {}
    if not file.is_file():
        return None
    stored = hub.read_json(file)
    config = stored | overrides
    named, architecture, head = _find_architecture(config)
    is_classifier = head == CLASSIFYING_HEAD or "classifier_from_token" in config
    is_pooling = (
        (folder / hub.MODULES_FILE).is_file() or is_classifier or bool(architecture and head in EMBEDDING_HEADS)
    )
    if options.runner == "generate" and architecture in ENCODERS:
        raise StartupError(f"runner cannot be 'generate': {named} is an encoder, which only embeds or classifies")
    is_asked = options.runner == "pooling" or options.convert in ("embed", "classify")
    if options.runner == "generate" or not (is_pooling or is_asked):
        if options.pooler_config:
            raise StartupError("pooler_config is for a pooling model, and this one generates; add --runner pooling")
        return None
    if options.convert == "none" and not is_pooling:
        raise StartupError(f"convert cannot be 'none' with runner 'pooling': {named} is made to generate")
    _refuse_options(options)
    if architecture is None:
        raise StartupError(
            f"{named} cannot be served as a pooling model: the encoders are {', '.join(ENCODERS)}, and a decoder must "
            "be of a family that Relight has its own code for"
        )
    if "AutoModel" in (config.get("auto_map") or ()):
        raise StartupError(
            f"{file} names the checkpoint's own code in auto_map, which may compute other vectors than {named}, and "
            """which a pooling model cannot run; if the two agree, add --hf-overrides '{"auto_map": null}'"""
        )
    family = (FAMILIES | ENCODERS)[architecture]
    spec = describe_with(family, folder, architecture, _for_family(stored), _for_family(overrides))
    own = read_pooler_config(options.pooler_config)
    # Whoever names the classifier's tokens describes the model as vLLM does, which reads no such files for one.
    fetch = functools.partial(hub.fetch_files, options, folder)
    pipeline = None if "classifier_from_token" in overrides else read_pipeline(folder, fetch)
    stored_task: Task = "classify" if (pipeline.is_cross_encoder if pipeline else is_classifier) else "embed"
    task = _choose_task(options, own, stored_task)
    if pipeline is None or task != stored_task:
        pipeline = Pipeline(normalizes=True)
    try:
        if task == "embed":
            pooler = _describe_embedder(spec, config, pipeline)
        elif is_classifier or pipeline.modes or pipeline.label_tokens:
            pooler = describe_classifier(spec, family.load().CLASSIFIER, config, pipeline)
        else:
            raise StartupError(
                f"{named} has no classifier; to make one of the logits of two tokens, add --hf-overrides "
                """'{"classifier_from_token": ["no", "yes"], "method": "from_2_way_softmax"}'"""
            )
        pooler = _apply_config(replace(pooler, text=pipeline.text), own, spec)
    except InvalidRequestError as error:
        raise StartupError(f"cannot serve {options.model} as a pooling model: {error}") from None
    why_no_vision = "it is served as a pooling model, which takes only text"
    return replace(spec, pooler=pooler, tied_head=False, optional_head=False, why_no_vision=why_no_vision)


def with_tokenizer(spec: ModelSpec, tokenizer: Tokenizer | None) -> ModelSpec:
    """Settle what a pooling model's tokenizer has a say in: its default length, and its classifier's tokens."""
    if not (pooler := spec.pooler):
        return spec
    if pooler.label_tokens:
        pooler = replace(pooler, label_tokens=with_token_ids(pooler.label_tokens, tokenizer, spec.vocab_size))
    declared = pooler.text.max_tokens or (tokenizer.hf.model_max_length if tokenizer else spec.max_positions)
    max_tokens = int(min(declared, spec.max_positions))
    if max_tokens < length_limit(spec, None):
        source = "its max_seq_length" if pooler.text.max_tokens else "its tokenizer's model_max_length"
        spec = replace(spec, safe_length=SafeLength(max_tokens, f"that is {source}"))
    return replace(spec, pooler=replace(pooler, text=replace(pooler.text, max_tokens=max_tokens)))


def pooling_notices(spec: ModelSpec, options: EngineOptions) -> list[str]:
    """Name the given options that a pooling model has no use for."""
    if not (pooler := spec.pooler):
        return []
    reasons = dict.fromkeys(SAMPLING_OPTIONS, "a pooling model samples nothing")
    if spec.is_encoder:
        reasons |= dict.fromkeys((*CACHE_OPTIONS, "kv_cache_dtype"), "an encoder has no KV cache")
    if pooler.task == "embed" and not pooler.text.uses_template:
        reasons["chat_template"] = "this model embeds a text as it is given"
    defaults = EngineOptions(options.model)
    given = (name for name in reasons if getattr(options, name) != getattr(defaults, name))
    notices = [f"{name} has no effect: {reasons[name]}" for name in given]
    if pooler.label_tokens and not (pooler.text.uses_template or options.chat_template):
        notices.append(
            "a query and a document are joined as they are given, so each request must bring the prompt that this "
            "reranker was trained with, unless --chat-template has it"
        )
    return notices


def _find_architecture(config: dict[str, Any]) -> tuple[str, str | None, str]:
    """Return a config's architecture, the key in `FAMILIES` or `ENCODERS` of its body, and the name of its head."""
    listed = config.get("architectures")
    first = listed[0] if listed and isinstance(listed, list) else listed
    named = str(first or "")
    if not named:
        types = {family.model_type: name for name, family in reversed((FAMILIES | ENCODERS).items())}
        found = types.get(str(config.get("model_type")))
        return found or "this model", found, "Model" if found in ENCODERS else ""
    if not (parts := ARCHITECTURE.fullmatch(named)):
        return named, None, ""
    body, head = parts["body"], parts["head"]
    if f"{body}Model" in ENCODERS and head not in GENERATING_HEADS:
        return named, f"{body}Model", head
    return named, next((body + each for each in (head, *GENERATING_HEADS) if body + each in FAMILIES), None), head


def _for_family(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in POOLING_KEYS}


def _refuse_options(options: EngineOptions) -> None:
    drafting = ["speculative_model"] if options.max_drafts else options.drafting_options
    reasons = dict.fromkeys(drafting, "it generates no tokens, so there are none to draft")
    for name in SPLIT_OPTIONS:
        if getattr(options, name):
            reasons[name] = "it has no decodes to split from its prompts; use data_parallel_size"
    if options.model_impl == "transformers":
        reasons["model_impl 'transformers'"] = "the fallback only generates"
    if reasons:
        name, why = next(iter(reasons.items()))
        raise StartupError(f"{name} cannot be used with a pooling model: {why}")


def _choose_task(options: EngineOptions, own: PoolerConfig, stored_task: Task) -> Task:
    if options.convert in ("auto", "none"):
        return own.task or stored_task
    if own.task not in (None, options.convert):
        raise StartupError(f"convert is {options.convert!r}, but pooler_config has task {own.task!r}; give one of them")
    return "embed" if options.convert == "embed" else "classify"


def _describe_embedder(spec: ModelSpec, config: dict[str, Any], pipeline: Pipeline) -> PoolerSpec:
    """Describe an embedding model. Without the files of sentence-transformers, it pools as it does in vLLM."""
    allowed = None
    if listed := config.get("matryoshka_dimensions"):
        name = "matryoshka_dimensions"
        allowed = tuple(checks.integer(name, each, 1) for each in checks.items(name, listed))
    elif config.get("is_matryoshka") is False:
        allowed = ()
    return PoolerSpec(
        task="embed",
        modes=pipeline.modes or (("cls",) if spec.is_encoder else ("lasttoken",)),
        layers=tuple(pipeline.layers),
        activation="normalize",
        use_activation=pipeline.normalizes,
        dimensions=pipeline.dimensions,
        allowed_dimensions=allowed,
    )


def _apply_config(pooler: PoolerSpec, own: PoolerConfig, spec: ModelSpec) -> PoolerSpec:
    """Apply `--pooler-config`, and check that the layers fit each other."""
    modes = own.modes or pooler.modes
    size = spec.output_size * len(modes)
    for layer in pooler.layers:
        if layer.in_features != size:
            name = layer.folder or "the classifier"
            raise StartupError(f"{name} takes {layer.in_features} features, but what comes before it gives {size}")
        size = layer.out_features
    pooler = replace(
        pooler,
        modes=modes,
        size=size,
        use_activation=pooler.use_activation if own.use_activation is None else own.use_activation,
        dimensions=pooler.dimensions if own.dimensions is None else own.dimensions,
        text=replace(pooler.text, truncates=own.truncate),
    )
    pooler.check_dimensions(pooler.dimensions)
    return pooler
