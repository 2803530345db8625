"""Reads what a config says of a classifier: its labels, its layers and its activation."""

from typing import Any

from msgspec.structs import replace

from relight.core import checks
from relight.core.errors import StartupError
from relight.core.model import ModelSpec
from relight.core.pooler import DenseSpec, LabelTokens, OutputActivation, PoolerSpec
from relight.front.checkpoint.sentence_transformers import Pipeline, activation_name
from relight.text.tokenizer import Tokenizer

MAX_LABELS = 2**20
BY_PROBLEM: dict[str, OutputActivation] = {"regression": "identity", "multi_label_classification": "sigmoid"}
NAMED_ACTIVATIONS: tuple[OutputActivation, ...] = "identity", "sigmoid", "softmax", "tanh"
TWO_WAY, EACH_ALONE = "from_2_way_softmax", "no_post_processing"  # vLLM's names for what is made of the tokens' logits


def describe_classifier(
    spec: ModelSpec, stored_layers: tuple[str, ...], config: dict[str, Any], pipeline: Pipeline
) -> PoolerSpec:
    """Describe a classifier. `stored_layers` are the family's `CLASSIFIER`, and `config` has the user's overrides."""
    width = spec.output_size
    label_tokens, layers = pipeline.label_tokens or _read_label_tokens(config), pipeline.layers
    if label_tokens:
        if spec.is_encoder or spec.config.get("final_logit_softcapping"):
            raise StartupError(f"{spec.architecture} has no plain logits of tokens from which to make a classifier")
        layers = [DenseSpec(in_features=width, out_features=len(label_tokens.tokens), bias=False)]
    elif not pipeline.modes:
        *inner, last = stored_layers
        layers = [
            DenseSpec(in_features=width, out_features=width, bias=True, activation="tanh", stored_as=name)
            for name in inner
        ]
        num_labels = _count_labels(config)
        layers.append(DenseSpec(in_features=width, out_features=num_labels, bias=spec.is_encoder, stored_as=last))
    size = layers[-1].out_features if layers else width * len(pipeline.modes)
    return PoolerSpec(
        task="classify",
        modes=pipeline.modes or (("cls",) if spec.is_encoder else ("lasttoken",)),
        layers=tuple(layers),
        label_tokens=label_tokens,
        activation=_activation(config, pipeline, size),
        labels=_labels(config, label_tokens, size),
    )


def with_token_ids(labels: LabelTokens, tokenizer: Tokenizer | None, vocab_size: int) -> LabelTokens:
    """Replace the names of tokens by their ids."""

    def token_id(token: int | str) -> int:
        found: int | None
        if isinstance(token, int):
            found = token
        elif tokenizer:
            found = tokenizer.hf.get_vocab().get(token)
        else:
            raise StartupError(f"the classifier's token {token!r} needs a tokenizer to be found")
        if found is None or found >= vocab_size:
            raise StartupError(f"the classifier's token {token!r} is not in the model's vocabulary")
        return found

    baseline = None if labels.baseline is None else token_id(labels.baseline)
    return replace(labels, tokens=tuple(map(token_id, labels.tokens)), baseline=baseline)


def _read_label_tokens(config: dict[str, Any]) -> LabelTokens | None:
    name = "classifier_from_token"
    default_method = TWO_WAY if config.get("is_original_qwen3_reranker") else None
    method = config.get("method", default_method)
    if config.get(name) is None and default_method is None:
        return None
    tokens = tuple(checks.text(name, token) for token in checks.items(name, config.get(name), MAX_LABELS))
    if method == TWO_WAY and len(tokens) == 2:
        return LabelTokens(tokens[1:], baseline=tokens[0])
    if method == EACH_ALONE and tokens:
        return LabelTokens(tokens)
    raise StartupError(
        f'{name} needs "method": "{TWO_WAY}" with the tokens for no and yes, or "method": "{EACH_ALONE}" with a token '
        "for each label"
    )


def _count_labels(config: dict[str, Any]) -> int:
    """Count as transformers does, which saves neither key for its default of two labels."""
    listed = len(checks.json_object("id2label", config.get("id2label") or {}))
    return checks.integer("num_labels", config.get("num_labels") or listed or 2, 1, MAX_LABELS)


def _labels(config: dict[str, Any], label_tokens: LabelTokens | None, size: int) -> tuple[str, ...]:
    names = checks.json_object("id2label", config.get("id2label") or {})
    defaults = [f"LABEL_{number}" for number in range(size)]
    if label_tokens:
        names = names if len(names) == size else {}
        defaults = [
            each if isinstance(each, str) else own for each, own in zip(label_tokens.tokens, defaults, strict=True)
        ]
    return tuple(str(names.get(str(number), default)) for number, default in enumerate(defaults))


def _activation(config: dict[str, Any], pipeline: Pipeline, size: int) -> OutputActivation:
    """Take the activation that sentence-transformers has saved, in any of its three places, or go by the labels."""
    own = checks.json_object("sentence_transformers", config.get("sentence_transformers") or {})
    if named := pipeline.activation or own.get("activation_fn") or config.get("sbert_ce_default_activation_function"):
        return activation_name(named, NAMED_ACTIVATIONS, "this classifier")
    return BY_PROBLEM.get(str(config.get("problem_type"))) or ("sigmoid" if size == 1 else "softmax")
