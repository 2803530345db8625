"""Makes a pooling model's requests, which take the path of any other, and finishes the vectors that they get."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import numpy as np

from relight.core import checks
from relight.core.errors import InvalidRequestError, StartupError, of_entry
from relight.core.model import ModelSpec
from relight.core.options import EngineOptions
from relight.core.params import RequestOutputKind, SamplingParams
from relight.core.pooler import OutputActivation, PoolerSpec
from relight.core.pooling import PoolingParams, Vector
from relight.core.record import Record, Sampling
from relight.front.adapters.registry import LoadedAdapter
from relight.front.inputs.tokenization import PromptTokenizer, digest_salt
from relight.front.pooling.prompts import PoolingPrompt
from relight.front.pooling.tokenization import PoolingTokenizer
from relight.front.request import Request

logger = logging.getLogger("relight.requests")

Use = Literal["generate", "embed", "classify", "score"]
NOTHING = Sampling(max_tokens=0)
NO_TEXT = SamplingParams(detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)
WAYS: dict[Use, str] = {
    "generate": "/v1/chat/completions or LLM.generate",
    "embed": "/v1/embeddings or LLM.embed",
    "classify": "/classify or LLM.classify",
    "score": "/v1/rerank, /score or LLM.score",
}


def require_use(spec: ModelSpec, use: Use) -> None:
    """Refuse a use that the model is not served for, and say what it is served for."""
    pooler = spec.pooler
    uses: list[Use] = [pooler.task] if pooler else ["generate"]
    if pooler and (pooler.task == "embed" or pooler.size == 1):
        uses.append("score")
    if use in uses:
        return
    advice = ""
    if use == "score" and pooler:
        advice = f"; a score needs a classifier with one label, and this one has {pooler.size}"
    elif use == "generate" and not spec.is_encoder:
        advice = "; start it with --runner generate for that"
    elif use in ("embed", "score"):
        advice = "; start it with --convert embed for that"
    served = " and ".join(f"to {each} ({WAYS[each]})" for each in uses)
    raise InvalidRequestError(f"this model does not {use}: it is served {served}{advice}", "model")


class PoolingProcessor:
    """Safe to use from several threads. `salt_for` turns a prompt's own salt into its record's."""

    def __init__(
        self,
        options: EngineOptions,
        spec: ModelSpec,
        pooler: PoolerSpec,
        prompts: PromptTokenizer,
        salt_for: Callable[[bytes], bytes],
    ) -> None:
        self.pooler = pooler
        self._options, self._salt_for = options, salt_for
        self._tokenizer = PoolingTokenizer(spec, pooler, prompts)
        try:
            self._tokenizer.check_template(2 if pooler.task == "classify" and pooler.size == 1 else 1)
        except InvalidRequestError as error:
            raise StartupError(f"cannot serve {options.model} as a pooling model: {error}") from None

    def check_params(self, params: PoolingParams | None, use: Use) -> PoolingParams:
        """Return a checked copy, with the model's own ways where it has None."""
        if not isinstance(params, PoolingParams | None):
            checks.refuse("pooling_params", "a PoolingParams", params)
        params = params.clone() if params else PoolingParams()
        if params.task not in (None, use, self.pooler.task):
            checks.refuse("task", f"{use!r} here", params.task)
        self.pooler.check_dimensions(params.dimensions)
        params.dimensions = params.dimensions or self.pooler.dimensions
        if params.use_activation is None:
            params.use_activation = self.pooler.use_activation
        return params

    def process(
        self,
        param: str,
        prompts: Sequence[PoolingPrompt],
        request_ids: Iterator[str],
        loras: Iterator[LoadedAdapter | None],
        priority: int = 0,
    ) -> Iterator[Request]:
        """Tokenize prompts, and yield a request for each. `param` names them in a refusal."""
        arrival_time, priority = time.time(), checks.integer("priority", priority, -(2**63))
        encoded = self._tokenizer.encode(param, prompts)
        for index, prompt in enumerate(prompts):
            try:
                ids, pair_start = next(encoded)
            except InvalidRequestError as error:
                if error.param != param:  # It is about a setting that all prompts share.
                    raise
                raise of_entry(error, param, index, len(prompts)) from None
            salt = self._salt_for(digest_salt(prompt.settings.cache_salt.encode()))
            lora = next(loras)
            adapter, lora_request = (lora.adapter, lora.request) if lora else (None, None)
            record = Record(
                prompt=ids, pair_start=pair_start, adapter=adapter, sampling=NOTHING, priority=priority, salt=salt
            )
            request = Request(next(request_ids), None, [record], NO_TEXT, lora_request=lora_request)
            request.metrics.arrival_time = arrival_time
            if self._options.enable_log_requests:
                shown = [each[: self._options.max_log_len] for each in prompt.texts or [ids]]
                logger.info("request %r: %s to pool", request.id, " and ".join(map(repr, shown)))
            yield request

    def finish(self, request: Request, params: PoolingParams) -> Vector:
        """Return a finished request's result. An embedding is cut to its dimensions before it is normalized."""
        vector = np.frombuffer(request.pooled, np.float32)[: params.dimensions]
        return activate(vector, self.pooler.activation if params.use_activation else "identity")


def activate(x: Vector, activation: OutputActivation) -> Vector:
    """Apply an activation, and return a new array."""
    match activation:
        case "normalize":
            return x / np.float32(max(np.sqrt(np.square(x, dtype=np.float64).sum()), 1e-12))
        case "sigmoid":
            return np.exp(-np.logaddexp(np.float32(0), -x))
        case "softmax":
            weights: Vector = np.exp(x - x.max())
            return weights / np.float32(weights.sum())
        case "tanh":
            return np.tanh(x)
    return x.copy()
