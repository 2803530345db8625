"""Decides whether a model is served with its tower. One that cannot be still serves text."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from relight.core.errors import StartupError
from relight.core.images import VisionSpec
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.front.checkpoint.hub import IMAGE_PROCESSOR_FILE, PROCESSOR_FILE, read_json
from relight.models import FAMILIES

if TYPE_CHECKING:  # these import torch, which a command's help does without
    from relight.models.config.family import FamilyConfig
    from relight.models.vision.base import Tower, VisionConfig

logger = logging.getLogger(__name__)


def with_vision(
    spec: ModelSpec, text: "FamilyConfig", config: dict[str, Any], texts: list[dict[str, Any]], options: EngineOptions
) -> ModelSpec:
    """Add the model's `VisionSpec`, or the reason why it has none.

    `config` is the checkpoint's whole config, and `texts` has the text model's stored settings and their overrides.
    """
    tower = FAMILIES[spec.architecture].load().TOWER
    if not tower or not isinstance(config.get("vision_config"), dict):
        return spec
    if not options.max_images:
        return _without(spec, "--language-model-only or --limit-mm-per-prompt turns them off")
    if options.skip_tokenizer_init:
        return _without(spec, "images need a tokenizer, and skip_tokenizer_init loaded none")
    if config.get("language_model_only"):
        return _without(spec, "its config.json sets language_model_only")
    given = _check_options(tower.CONFIG, options.mm_processor_kwargs or {})
    try:
        stored = _read_processor(Path(spec.folder))
        if stored is None:
            return _without(spec, f"its checkpoint has no {IMAGE_PROCESSOR_FILE}")
        vision = tower.CONFIG(config, tower.CONFIG.respell(stored, given))
        if not all(0 <= token < spec.vocab_size for token in (vision.image_token, vision.placeholder)):
            raise ValueError(f"its image tokens are not among the {spec.vocab_size} of its vocabulary")
        mrope_axes = text.mrope_axes(texts)
    except (ValueError, TypeError, AttributeError, msgspec.ValidationError) as error:
        if given:
            raise StartupError(f"cannot use this model's tower with mm_processor_kwargs {given}: {error}") from None
        return _without(spec, f"its tower or its image processor is not supported: {error}")
    found = VisionSpec(
        image_token=vision.image_token,
        placeholder=vision.placeholder,
        max_image_tokens=vision.max_image_tokens,
        config=config,
        processor=vision.processor,
        num_deep_layers=vision.num_deep_layers,
        mrope_axes=mrope_axes,
        bidirectional_layers=text.bidirectional_layers(texts[0] | texts[1]),
    )
    return replace(spec, vision=found)


def check_tower_weights(spec: ModelSpec, files: list[Path]) -> ModelSpec:
    """Leave the tower out if the weight files lack it, have it quantized, or have another one than the config says."""
    if not spec.vision:
        return spec
    from relight.models.loading.stored import tensor_names
    from relight.models.quantized.formats import MARKS

    tower = find_tower(spec)
    names = [name for file in files for name in tensor_names(file) if tower.rename(name)]
    if not names:
        return _without(spec, "its checkpoint has no tensors of a tower")
    if quantized := next((name for name in names if name.rpartition(".")[2] in MARKS), None):
        return _without(spec, f"its tower is quantized ({quantized}), and Relight runs only dense ones")
    try:
        _check_tensors(spec, files)
    except StartupError as error:
        logger.warning("the model is served without its tower, and refuses images: %s", error)
        return _without(spec, "its tower's tensors do not match its config, as the log of the start shows")
    return spec


def find_tower(spec: ModelSpec) -> "type[Tower]":
    tower = FAMILIES[spec.architecture].load().TOWER
    assert tower, "only a family with a tower has a VisionSpec"
    return tower


def _check_tensors(spec: ModelSpec, files: list[Path]) -> None:
    """Refuse a tower as an engine's loader would. The tensors are mapped, and not read."""
    import torch

    from relight.models.loading.stored import Stored
    from relight.ops import reference

    with torch.device("meta"):
        tower = find_tower(spec)(spec, reference)
    stored = Stored(files, tower.rename)
    for name, parameter in tower.named_parameters():
        stored.take(name, parameter.shape)
    stored.check_all_taken()


def _without(spec: ModelSpec, why: str) -> ModelSpec:
    return replace(spec, vision=None, why_no_vision=why)


def _read_processor(folder: Path) -> dict[str, Any] | None:
    """Return the image processor's settings, which transformers saves in a file of their own or in the processor's."""
    if (folder / PROCESSOR_FILE).is_file() and (nested := read_json(folder / PROCESSOR_FILE).get("image_processor")):
        return dict(nested)
    return read_json(folder / IMAGE_PROCESSOR_FILE) if (folder / IMAGE_PROCESSOR_FILE).is_file() else None


def _check_options(kind: "type[VisionConfig]", given: dict[str, Any]) -> dict[str, Any]:
    for key, value in given.items():
        if key not in kind.OPTIONS:
            raise StartupError(f"mm_processor_kwargs has {key!r}; this model takes only {', '.join(kind.OPTIONS)}")
        try:
            msgspec.convert(value, kind.OPTIONS[key])
        except msgspec.ValidationError as error:
            raise StartupError(f"mm_processor_kwargs has a bad {key}: {error}") from None
    return given
