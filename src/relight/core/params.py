"""`SamplingParams`: what a user asks of one request."""

import dataclasses
import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.core.structured import StructuredOutputsParams

DEFAULT_MAX_TOKENS = 16
MAX_SAMPLES = 16384
MAX_BEAMS = 128
MAX_STOP_STRINGS = 64
MAX_STOP_TOKEN_IDS = 1024
MAX_BAD_WORDS = 1024
MAX_PHRASE_CHARS = 1024  # of one stop string or bad word

# Beams are ranked by the model's own probabilities. These fields would change those, and so must keep these values.
NEUTRAL_FOR_BEAMS: dict[str, tuple[object, ...]] = {
    "temperature": (0, 1),
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": (None, {}),
    "allowed_token_ids": (None,),
    "bad_words": ([],),
    "structured_outputs": (None,),
    "thinking_token_budget": (None,),
    "prompt_logprobs": (None,),
}


class RequestOutputKind(enum.Enum):
    """What each output of a stream holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(kw_only=True)
class SamplingParams:
    """How to sample, and when to stop. docs/python-api.md describes each field.

    Values are checked here, so that a mistake is reported where it is made, and again on submission, since the
    object may be changed in between. What depends on the model is checked on submission alone.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = DEFAULT_MAX_TOKENS
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    flat_logprobs: bool = False
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    thinking_token_budget: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None  # the former name, whose value moves to the present one
    truncate_prompt_tokens: int | None = None
    best_of: int | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        self._check_sampling()
        self._check_stopping()
        self._check_output()
        self._check_structure()
        self._check_search()

    @property
    def width(self) -> int:
        """Return the number of sequences that run at once: samples, or beams."""
        return self.best_of or self.n

    def clone(self) -> Self:
        """Return a checked copy that shares nothing with this object."""
        return dataclasses.replace(self)

    def _check_sampling(self) -> None:
        self.n = checks.integer("n", self.n, 1, MAX_SAMPLES)
        self.temperature = checks.number("temperature", self.temperature, 0)
        self.top_p = checks.number("top_p", self.top_p, 0, 1)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.number("repetition_penalty", self.repetition_penalty)
        if self.repetition_penalty <= 0:
            checks.refuse("repetition_penalty", "above 0", self.repetition_penalty)
        if self.seed is not None:
            seed = checks.integer("seed", self.seed, -(2**63), 2**64 - 1)
            self.seed = None if seed == -1 else seed
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                checks.refuse("logit_bias", "a mapping from token id to bias", self.logit_bias)
            biases = [checks.number("logit_bias", bias) for bias in self.logit_bias.values()]
            self.logit_bias = dict(zip(checks.token_ids("logit_bias", list(self.logit_bias)), biases, strict=True))
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = checks.token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                checks.refuse("allowed_token_ids", "a list with at least one id", [])
        if self.truncate_prompt_tokens not in (None, -1):
            self.truncate_prompt_tokens = checks.integer("truncate_prompt_tokens", self.truncate_prompt_tokens, 1)
        self.bad_words = _phrases("bad_words", self.bad_words, MAX_BAD_WORDS)

    def _check_stopping(self) -> None:
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None:
            # Scoring a prompt is the one use for a request that generates nothing.
            minimum = 1 if self.prompt_logprobs is None else 0
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, minimum)
            if self.min_tokens > self.max_tokens:
                checks.refuse("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        self.stop = _phrases("stop", self.stop, MAX_STOP_STRINGS)
        stop_ids = [] if self.stop_token_ids is None else self.stop_token_ids
        self.stop_token_ids = checks.token_ids("stop_token_ids", stop_ids, max_count=MAX_STOP_TOKEN_IDS)
        checks.flag("ignore_eos", self.ignore_eos)
        if self.thinking_token_budget is not None:
            budget = checks.integer("thinking_token_budget", self.thinking_token_budget, -1)
            self.thinking_token_budget = None if budget == -1 else budget
        if self.stop and not self.detokenize:
            raise InvalidRequestError("stop strings are matched on text, so they need detokenize=True", "stop")

    def _check_output(self) -> None:
        if self.logprobs is not None:
            self.logprobs = checks.integer("logprobs", self.logprobs, -1)
        if self.prompt_logprobs is not None:
            self.prompt_logprobs = checks.integer("prompt_logprobs", self.prompt_logprobs, -1)
        checks.flag("flat_logprobs", self.flat_logprobs)
        for name in "include_stop_str_in_output", "detokenize", "skip_special_tokens", "spaces_between_special_tokens":
            checks.flag(name, getattr(self, name))
        if not isinstance(self.output_kind, RequestOutputKind):
            checks.refuse("output_kind", "a RequestOutputKind", self.output_kind)

    def _check_structure(self) -> None:
        if self.guided_decoding is not None:
            if self.structured_outputs is not None:
                checks.refuse("guided_decoding", "left out where structured_outputs is given", self.guided_decoding)
            self.structured_outputs, self.guided_decoding = self.guided_decoding, None
        if self.structured_outputs is not None:
            if not isinstance(self.structured_outputs, StructuredOutputsParams):
                checks.refuse("structured_outputs", "a StructuredOutputsParams", self.structured_outputs)
            self.structured_outputs = dataclasses.replace(self.structured_outputs)

    def _check_search(self) -> None:
        if self.best_of is not None:
            self.best_of = checks.integer("best_of", self.best_of, self.n, MAX_SAMPLES)
        self.length_penalty = checks.number("length_penalty", self.length_penalty, -10, 10)
        if not isinstance(self.early_stopping, bool) and self.early_stopping != "never":
            checks.refuse("early_stopping", 'true, false or "never"', self.early_stopping)
        if not checks.flag("use_beam_search", self.use_beam_search):
            if self.length_penalty != 1 or self.early_stopping:
                name = "early_stopping" if self.early_stopping else "length_penalty"
                raise InvalidRequestError(f"{name} needs use_beam_search", name)
            return
        checks.integer("best_of" if self.best_of else "n", self.width, 1, MAX_BEAMS)
        for name, neutral in NEUTRAL_FOR_BEAMS.items():
            if getattr(self, name) not in neutral:
                raise InvalidRequestError(f"{name} cannot be used with use_beam_search", name)


def _phrases(name: str, value: object, max_count: int) -> list[str]:
    """Check stop strings or bad words, given as None, one string or a list, and return them as a list."""
    if value is None:
        return []
    listed = [value] if isinstance(value, str) else checks.items(name, value, max_count)
    phrases = [checks.text(name, phrase) for phrase in listed]
    for phrase in phrases:
        if not 0 < len(phrase) <= MAX_PHRASE_CHARS:
            checks.refuse(name, f"made of strings with 1 to {MAX_PHRASE_CHARS} characters", phrase)
    return phrases
