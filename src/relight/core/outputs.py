"""What a request returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from relight.core.lora import LoRARequest


@dataclass(slots=True)
class Logprob:
    """A token's log-probability under the model, before temperature and penalties. Rank 1 is the likeliest."""

    logprob: float
    rank: int
    decoded_token: str | None = None


@dataclass(slots=True)
class CompletionOutput:
    """One sample of a request."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float
    logprobs: Sequence[dict[int, Logprob]] | None  # per token: itself first, then the top logprobs, likeliest first
    finish_reason: str | None = None  # "stop", "length", "abort" or "error"
    stop_reason: int | str | None = None  # the stop id or stop string; for "error", what went wrong

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestMetrics:
    """When things happened to a request, in seconds since the epoch."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    finished_time: float | None = None
    token_times: Sequence[float] = field(default=(), repr=False)  # of the first output's tokens, once it is finished
    hand_over_start_time: float | None = None  # with split serving: when a decode engine first had room to pull its KV
    hand_over_end_time: float | None = None


@dataclass(slots=True)
class RequestOutput:
    """A request's prompt and its samples, in the form that `SamplingParams.output_kind` asks for."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: Sequence[dict[int, Logprob] | None] | None  # entry 0 is None: nothing predicts the first token
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics
    num_cached_tokens: int
    lora_request: LoRARequest | None = None
