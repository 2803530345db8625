"""Reads the files in which sentence-transformers says what comes before and after a checkpoint's model.

A module or a setting that would change the vectors, and that Relight lacks, refuses the start.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec

from relight.core.errors import StartupError
from relight.core.pooler import DENSE_TENSORS, DenseActivation, DenseSpec, LabelTokens, Mode, TextRules
from relight.front.checkpoint.hub import MODEL_SETTINGS_FILE, MODULES_FILE, TRANSFORMER_FILES

T = TypeVar("T")
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
Width = Annotated[int, msgspec.Meta(ge=1, le=2**20)]
TokenId = Annotated[int, msgspec.Meta(ge=0)]

FOLDER_NAME = re.compile(r"\w[\w.-]*")
WITH_SETTINGS = "Pooling", "Dense", "LogitScore"
# Before version 5.4, each mode had a switch. Their vectors lie in this order.
MODE_SWITCHES: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The name of its class, which has moved between the library's modules; or all of a custom one's name."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _ModelSettings(msgspec.Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: Positive | None = None


class _Modality(msgspec.Struct):
    format: str = "flat"


class _Processing(msgspec.Struct, forbid_unknown_fields=True):
    chat_template: dict[str, Any] = {}


class _Transformer(msgspec.Struct):
    max_seq_length: Positive | None = None
    do_lower_case: bool = False
    modality_config: dict[str, _Modality] = {}
    processing_kwargs: _Processing | None = None


class _Pooling(msgspec.Struct):
    pooling_mode: Mode | Annotated[list[Mode], msgspec.Meta(min_length=1)] | None = None
    include_prompt: bool = True


class _Dense(msgspec.Struct):
    in_features: Width
    out_features: Width
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    use_residual: bool = False


class _LogitScore(msgspec.Struct):
    true_token_id: TokenId
    false_token_id: TokenId | None = None


@dataclass
class Pipeline:
    """What the files say. Without `modes` and `label_tokens`, the model is a classifier with its own head."""

    is_cross_encoder: bool = False
    text: TextRules = field(default_factory=TextRules)
    modes: tuple[Mode, ...] = ()
    layers: list[DenseSpec] = field(default_factory=list)
    normalizes: bool = False
    label_tokens: LabelTokens | None = None
    activation: str | None = None  # a cross-encoder's, as the name of a class
    dimensions: int | None = None


def read_pipeline(folder: Path, fetch: Callable[[list[str]], None]) -> Pipeline | None:
    """Read a folder's modules, if it lists any. `fetch` gets files of folders below it that are still missing."""
    if not (folder / MODULES_FILE).is_file():
        return None
    modules = _read(folder / MODULES_FILE, list[_Module])
    _check_modules(folder / MODULES_FILE, modules)
    fetch([f"{module.path}/config.json" for module in modules if module.kind in WITH_SETTINGS])
    settings = _read_first(folder, [MODEL_SETTINGS_FILE], _ModelSettings)
    pipeline = Pipeline(
        is_cross_encoder=settings.model_type == "CrossEncoder" or not any(each.kind == "Pooling" for each in modules),
        text=_text_rules(folder, settings),
        activation=settings.activation_fn,
        dimensions=settings.truncate_dim,
    )
    for module in modules:
        file = folder / module.path / "config.json"
        match module.kind:
            case "Pooling":
                pipeline.modes = _read_modes(file, has_prompt=bool(pipeline.text.prompt))
            case "Dense":
                pipeline.layers.append(_read_dense(file, normalizes_input=pipeline.normalizes))
                pipeline.normalizes = False
            case "Normalize":
                pipeline.normalizes = True
            case "LogitScore":
                score = _read(file, _LogitScore)
                pipeline.label_tokens = LabelTokens((score.true_token_id,), score.false_token_id)
    return pipeline


def activation_name(class_name: object, known: tuple[T, ...], where: object) -> T:
    """Return which of the `known` activations a class of torch is, given its full name. Nothing is imported."""
    module, _, name = str(class_name).rpartition(".")
    if module.startswith("torch.nn") and name.lower() in known:
        return known[known.index(name.lower())]
    raise StartupError(
        f"cannot use {where}: the activation {class_name!r} is not supported; "
        f"the supported ones are torch's {', '.join(map(str, known))}"
    )


def _check_modules(file: Path, modules: list[_Module]) -> None:
    kinds = " ".join(module.kind for module in modules if module.kind != "Dropout")
    if not re.fullmatch(r"Transformer( LogitScore| Pooling( Dense| Normalize)*)?", kinds):
        raise StartupError(
            f"cannot use {file}: its modules are {kinds.replace(' ', ', ') or 'none'}, and Relight runs a Transformer "
            "that is followed by LogitScore, or by Pooling and then any Dense and Normalize modules"
        )
    for module in modules:
        is_in_place = FOLDER_NAME.fullmatch(module.path) if module.kind in WITH_SETTINGS else True
        if not is_in_place or (module.kind == "Transformer" and module.path not in ("", ".")):
            place = "in a folder directly below it" if module.kind in WITH_SETTINGS else "beside it"
            raise StartupError(f"cannot use {file}: its {module.kind} is in {module.path!r}, and must be {place}")


def _text_rules(folder: Path, settings: _ModelSettings) -> TextRules:
    transformer = _read_first(folder, TRANSFORMER_FILES, _Transformer)
    name, prompts = settings.default_prompt_name, settings.prompts or {}
    if name is not None and name not in prompts:
        raise StartupError(f"cannot use {folder / MODEL_SETTINGS_FILE}: it has no prompt {name!r}, its default")
    messages = transformer.modality_config.get("message")
    return TextRules(
        max_tokens=transformer.max_seq_length,
        lower_case=transformer.do_lower_case,
        prompt="" if name is None else prompts[name] or "",
        uses_template=messages is not None,
        content_in_parts=messages is not None and messages.format == "structured",
        template_kwargs=(transformer.processing_kwargs or _Processing()).chat_template,
    )


def _read_modes(file: Path, *, has_prompt: bool) -> tuple[Mode, ...]:
    pooling = _read(file, _Pooling)
    if isinstance(pooling.pooling_mode, str):
        modes: tuple[Mode, ...] = (pooling.pooling_mode,)
    else:
        switches = _read(file, dict[str, Any])
        switched = [mode for switch, mode in MODE_SWITCHES.items() if switches.get(switch)]
        modes = tuple(pooling.pooling_mode or switched) or ("mean",)
    if has_prompt and not pooling.include_prompt and modes != ("lasttoken",):
        raise StartupError(f"cannot use {file}: include_prompt is false, and Relight pools a default prompt too")
    return modes


def _read_dense(file: Path, *, normalizes_input: bool) -> DenseSpec:
    dense, folder = _read(file, _Dense), file.parent.name
    if dense.use_residual:
        raise StartupError(f"cannot use {file}: use_residual is not supported")
    return DenseSpec(
        in_features=dense.in_features,
        out_features=dense.out_features,
        bias=dense.bias,
        activation=activation_name(dense.activation_function, get_args(DenseActivation), file),
        normalizes_input=normalizes_input,
        stored_as=f"{folder}/{DENSE_TENSORS}",
        folder=folder,
    )


def _read_first(folder: Path, names: list[str], kind: type[T]) -> T:
    """Read the first of these files that the folder has, or else return the defaults."""
    return next((_read(folder / name, kind) for name in names if (folder / name).is_file()), kind())


def _read(file: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=kind)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise StartupError(f"cannot use {file}: {error}") from None
