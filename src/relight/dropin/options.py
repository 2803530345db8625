"""Translates options in any spelling into Relight's own, by the rules of `dropin/table.py`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from relight.core.checkpoint import PICKLE, SAFETENSORS, file_names
from relight.core.declared import declared_options
from relight.core.errors import InvalidRequestError, StartupError
from relight.core.options import MTP, NGRAM, EngineOptions
from relight.dropin.rules import Row, Translation
from relight.dropin.table import ENGINE_OPTIONS, KEYWORDS
from relight.dropin.variables import read_engine_variables

KEYWORD_TABLE = ENGINE_OPTIONS | KEYWORDS


class Translated(NamedTuple):
    options: dict[str, Any]  # Relight's own, not yet checked
    notices: list[str]


class Resolved(NamedTuple):
    options: EngineOptions
    notices: list[str]


def refuse_unknown(owner: str, names: Iterable[str]) -> None:
    """Raise a `TypeError` for keywords that are no option in any spelling. `owner` names the class in the message."""
    known = {option.name for option in declared_options(EngineOptions)} | set(KEYWORD_TABLE)
    if unknown := set(names) - known:
        raise TypeError(f"{owner} has no option {', '.join(map(repr, sorted(unknown)))}")


def resolve(model: str, given: Mapping[str, Any]) -> Resolved:
    """Check keywords in any spelling, and vLLM's variables, and return the options as the engine takes them."""
    options, notices = translate(model, given)
    variables = read_engine_variables(model)
    return Resolved(EngineOptions(model, **variables.defaults | options), notices + variables.notices)


def translate(
    model: str,
    given: Mapping[str, Any],
    table: Mapping[str, Row] = KEYWORD_TABLE,
    owners: Iterable[type] = (EngineOptions,),
) -> Translated:
    """Turn the given options into those that `owners` declare. None stands for a default.

    Two spellings that disagree are refused, and so is an option that asks for something which Relight lacks.
    """
    translation = Translation(table, [option for owner in owners for option in declared_options(owner)])
    own_first = sorted(given, key=lambda name: name not in translation.declared)  # Some rules amend what those say.
    try:
        for name in own_first:
            if given[name] is not None:
                translation.add(name, name, given[name])
    except InvalidRequestError as error:
        raise StartupError(str(error)) from None
    options = translation.options
    if (method := options.pop("spec_method", None)) is not None:
        options["speculative_model"] = _drafter(method, options.get("speculative_model"), model)
        # vLLM's default method, "draft_model", leaves the kind to the drafter's config.
        if method != "draft_model" and options["speculative_model"] not in (NGRAM, MTP):
            options["spec_method"] = method
    if "mistral" in (given.get("load_format"), given.get("config_format")):
        _check_hugging_face_files(Path(model).expanduser())
    return Translated(options, translation.notices)


def _drafter(method: str, model: object, target: str) -> object:
    """Return the value of `speculative_model` that a speculative method and its model stand for."""
    if method == MTP and model in (None, MTP, str(target)):  # any other model is Gemma 4's assistant
        return MTP
    if method != NGRAM and model in (None, NGRAM, MTP):
        raise StartupError(f"the speculative method {method!r} needs a model: a hub id or a folder")
    if method == NGRAM and model not in (None, NGRAM):
        raise StartupError(f"the speculative method {NGRAM!r} uses no model, but {model!r} is given; leave one out")
    return NGRAM if model is None else model


def _check_hugging_face_files(folder: Path) -> None:
    """Refuse a folder that has the model in Mistral's format alone."""
    if not (folder / "params.json").is_file():
        return
    weights = [name for kind in (SAFETENSORS, PICKLE) for name in file_names(folder, kind)]
    if not (folder / "config.json").is_file() or not any((folder / name).is_file() for name in weights):
        raise StartupError(
            f"Mistral's own format (params.json and consolidated.safetensors) is not supported, and {folder} lacks "
            f"Hugging Face's config.json or {SAFETENSORS}; download those too"
        )
