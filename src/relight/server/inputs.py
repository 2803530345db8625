"""What a request gives the model: prompts to continue, or, in `pooling/inputs.py`, texts to pool."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.core.params import SamplingParams
from relight.front.adapters.registry import LoadedAdapter
from relight.front.async_front import AsyncFront
from relight.front.inputs.processor import PendingRequest
from relight.front.request import Request
from relight.server import reply_size
from relight.server.limiter import RequestLimiter
from relight.server.options import ServerOptions


class RequestContext(NamedTuple):
    """What all prompts of one request share."""

    llm: AsyncFront
    options: ServerOptions
    request_id: str
    priority: int
    lora: LoadedAdapter | None
    key_digest: str


class Inputs(Protocol):
    """All that differs between a request that generates and one that pools. The methods are called in their order."""

    @property
    def prompts(self) -> Sequence[object]: ...

    @property
    def num_samples(self) -> int:
        """The sequences that all prompts will take together."""

    def make_requests(self, context: RequestContext) -> list[PendingRequest]:
        """Check and tokenize the prompts. It runs in a worker thread."""

    def check_size(self, requests: list[Request], options: ServerOptions) -> None:
        """Refuse requests that need more memory than the server allows one reply."""

    def hold_memory(self, requests: list[Request], limiter: RequestLimiter) -> AbstractContextManager[None]:
        """Count the requests against the budgets that all share, for as long as they run."""


@dataclass
class GenerationInputs:
    prompts: list[dict[str, Any]]
    params: SamplingParams
    repeats_prompt: bool = False  # whether each choice of the reply holds the prompt

    @property
    def num_samples(self) -> int:
        return len(self.prompts) * self.params.width

    def make_requests(self, context: RequestContext) -> list[PendingRequest]:
        prompts = [salted(prompt, context.key_digest) for prompt in self.prompts]
        self.params.max_tokens = self._max_tokens(context.llm, context.options)
        self.params.flat_logprobs = True
        return context.llm.prepare(prompts, self.params, context.request_id, context.priority, context.lora)

    def check_size(self, requests: list[Request], options: ServerOptions) -> None:
        size, limit = _image_bytes(requests), options.max_queued_image_bytes
        if size > limit:
            message = f"the images take {size} bytes, and the limit is {limit}; --max-queued-image-bytes raises it"
            raise InvalidRequestError(message, "messages")
        if self.repeats_prompt:
            reply_size.check_repeats(requests)
        reply_size.check_reply_size(requests, options.max_reply_bytes)

    @contextmanager
    def hold_memory(self, requests: list[Request], limiter: RequestLimiter) -> Iterator[None]:
        with (
            limiter.score_bytes.hold(reply_size.score_bytes(requests)),
            limiter.image_bytes.hold(_image_bytes(requests)),
        ):
            yield

    def _max_tokens(self, llm: AsyncFront, options: ServerOptions) -> int:
        max_tokens, cap = self.params.max_tokens, llm.generation_config.max_tokens_cap
        if max_tokens is None:
            max_tokens = reply_size.fitting_max_tokens(
                self.params, llm.engine_info.max_model_len, llm.spec.vocab_size, options.max_reply_bytes
            )
        return max_tokens if cap is None else min(max_tokens, cap)


def salted(prompt: dict[str, Any], key_digest: str) -> Any:
    """Keep API keys from sharing cached blocks, whose hits would tell one key's holder what another has sent."""
    if not key_digest:
        return prompt
    return prompt | {"cache_salt": key_digest + checks.text("cache_salt", prompt.get("cache_salt") or "")}


def _image_bytes(requests: list[Request]) -> int:
    return sum(request.image_bytes for request in requests)
