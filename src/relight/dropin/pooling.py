"""What `LLM` and `AsyncLLM` share for pooling models: vLLM's arguments, and its outputs."""

from collections.abc import Mapping
from typing import Any

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.core.model import ModelSpec
from relight.core.pooler import Task
from relight.core.pooling import PoolingOutput, PoolingParams, PoolingRequestOutput, Vector
from relight.front.pooling.prompts import Settings, keeps_end
from relight.front.request import Request

Kind = tuple[type[PoolingRequestOutput[Any]], type[PoolingOutput]]  # of an output, and of its `outputs`

KWARGS = "tokenization_kwargs"
TEXT_KEYS = "truncate_prompt_tokens", "truncation_side", "add_special_tokens"
PAIR_KEYS = "max_tokens_per_query", "max_tokens_per_doc"


def read_kwargs(given: object, known: tuple[str, ...], truncate_prompt_tokens: int | None = None) -> dict[str, Any]:
    """Return `tokenization_kwargs`, with the argument that older releases of vLLM have beside them."""
    if not isinstance(given, Mapping | None):
        checks.refuse(KWARGS, "a dict", given)
    kwargs = {key: value for key, value in (given or {}).items() if value is not None}
    for key in kwargs.keys() - set(known):
        raise InvalidRequestError(f"{KWARGS} has {key!r}, and the supported keys are {', '.join(known)}", KWARGS)
    return kwargs if truncate_prompt_tokens is None else kwargs | {"truncate_prompt_tokens": truncate_prompt_tokens}


def make_settings(params: PoolingParams, kwargs: dict[str, Any]) -> Settings:
    asked = PoolingParams(truncate_prompt_tokens=kwargs.get("truncate_prompt_tokens")).truncate_prompt_tokens
    return Settings(
        truncate_to=asked or params.truncate_prompt_tokens,
        keeps_end=keeps_end(kwargs.get("truncation_side")),
        add_special_tokens=checks.flag("add_special_tokens", kwargs.get("add_special_tokens", True)),
    )


def use_of_encode(spec: ModelSpec, pooling_task: str | None) -> Task:
    """Return what a call of `encode` asks for, which by default is what the model does."""
    if pooling_task not in (None, "embed", "classify"):
        checks.refuse("pooling_task", '"embed" or "classify"', pooling_task)
    if pooling_task is None:
        return spec.pooler.task if spec.pooler else "embed"
    return "embed" if pooling_task == "embed" else "classify"


def make_output(kind: Kind, vector: Vector, requests: list[Request]) -> Any:
    """Wrap the result that follows from one finished request, or from a query's and a document's."""
    last = requests[-1]
    ids = last.prompt_ids if len(requests) == 1 else requests[0].prompt_ids + last.prompt_ids
    num_cached = sum(request.num_cached_tokens for request in requests)
    whole, part = kind
    return whole(last.id, part(vector), ids, num_cached, last.metrics)
