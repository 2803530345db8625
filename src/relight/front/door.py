"""The door: a prompt and its parameters are checked once, here, and become records. Past it none can be malformed."""

import random
import threading
import uuid
from collections.abc import Mapping
from typing import Any, NoReturn

import msgspec

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.core.options import EngineOptions
from relight.core.params import SamplingParams
from relight.core.record import Record, Sampling
from relight.front.prompts import Prompt
from relight.front.request import Request
from relight.text.chat import Conversation, render
from relight.text.tokenizer import Tokenizer

GREEDY_BELOW = 1e-5
# The sampler works in float32. Values past these act no differently, and would overflow it.
SMALLEST, LARGEST = 1e-30, 1e30
ALWAYS_TOKENIZED = 2**17  # characters
TOKENS_NEAR_A_CUT = 256  # that the whole text might spell differently
PROMPT_KEYS = {"prompt", "prompt_token_ids", "conversation", "add_special_tokens", "cache_salt"}


class Door:
    """Safe to use from several threads."""

    def __init__(
        self,
        options: EngineOptions,
        tokenizer: Tokenizer | None,
        *,
        chat_template: str | None,
        vocab_size: int,
        max_model_len: int,
        eos_ids: frozenset[int],
    ) -> None:
        self._options = options
        self._tokenizer = tokenizer
        self._chat_template = chat_template
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._eos_ids = frozenset(token for token in eos_ids if token < vocab_size)
        self._lock = threading.Lock()
        self._seeds = random.Random(options.seed)

    def admit(self, prompt: Prompt, params: SamplingParams, request_id: str, priority: int = 0) -> Request:
        if not isinstance(params, SamplingParams):
            checks.refuse("sampling_params", "a SamplingParams", params)
        params = params.clone()
        priority = checks.integer("priority", priority, -(2**63))
        fields = _prompt_fields(prompt)
        text, ids = self._tokenize(fields)
        sampling = self._resolve(params, len(ids))
        salt = checks.text("cache_salt", fields.get("cache_salt", "")).encode()
        if not self._options.enable_prefix_caching:
            salt = uuid.uuid4().bytes  # its own samples still share blocks, and it finds them again after preemption
        # The samples share the prompt, so the first scores it for all.
        unscored = msgspec.structs.replace(sampling, prompt_logprobs=None) if sampling.max_tokens else sampling
        with self._lock:
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        first = Record(prompt=ids, sampling=sampling, seed=seed % 2**64, priority=priority, salt=salt)
        others = (
            msgspec.structs.replace(first, sampling=unscored, seed=(seed + i) % 2**64) for i in range(1, params.n)
        )
        records = [first, *others]
        return Request(request_id, text, records, params, self._tokenizer if params.detokenize else None)

    def _need_tokenizer(self, param: str) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidRequestError(
                f"{param} is text, but skip_tokenizer_init loaded no tokenizer; use token ids", param
            )
        return self._tokenizer

    def _tokenize(self, fields: dict[str, Any]) -> tuple[str | None, list[int]]:
        param, text, chat = "prompt", fields.get("prompt"), fields.get("conversation")
        if isinstance(chat, Conversation):
            param, text = "messages", render(self._need_tokenizer("messages"), chat, self._chat_template)
        if (given := fields.get("prompt_token_ids")) is None:
            special = checks.flag("add_special_tokens", fields.get("add_special_tokens", chat is None))
            text = checks.text(param, text)
            self._refuse_if_far_too_long(param, text)
            given = self._need_tokenizer(param).encode(text, add_special_tokens=special) if text else []
        ids = checks.token_ids(param, given, self._vocab_size)
        if not ids:
            raise InvalidRequestError(f"{param} must have at least one token", param)
        if len(ids) >= self._max_model_len:
            self._refuse_length(param, str(len(ids)))
        return text, ids

    def _refuse_if_far_too_long(self, param: str, text: str) -> None:
        """Tokenizing megabytes is slow, so a huge text is judged by its beginning."""
        chars = max(8 * self._max_model_len, ALWAYS_TOKENIZED)
        while chars < len(text):
            count = len(self._need_tokenizer(param).encode(text[:chars])) - TOKENS_NEAR_A_CUT
            if count >= self._max_model_len:
                self._refuse_length(param, f"more than {count}")
            chars *= 2

    def _refuse_length(self, param: str, count: str) -> NoReturn:
        raise InvalidRequestError(
            f"This model's maximum context length is {self._max_model_len} tokens, with the output, "
            f"but the prompt has {count} tokens; shorten it",
            param,
            "context_length_exceeded",
        )

    def _resolve(self, params: SamplingParams, prompt_len: int) -> Sampling:
        if params.stop:
            self._need_tokenizer("stop")
        room = self._max_model_len - prompt_len
        stop_ids = frozenset(checks.token_ids("stop_token_ids", params.stop_token_ids, self._vocab_size))
        bias = params.logit_bias or {}
        checks.token_ids("logit_bias", list(bias), self._vocab_size)
        greedy = params.temperature < GREEDY_BELOW or params.top_p == 0 or params.top_k == 1
        sampling = Sampling(
            max_tokens=room if params.max_tokens is None else min(params.max_tokens, room),
            min_tokens=params.min_tokens,
            temperature=0.0 if greedy else min(params.temperature, LARGEST),
            top_k=0 if greedy or not 0 < params.top_k < self._vocab_size else params.top_k,
            top_p=1.0 if greedy else max(params.top_p, SMALLEST),
            min_p=0.0 if greedy else params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=min(max(params.repetition_penalty, SMALLEST), LARGEST),
            logit_bias={token: min(max(value, -LARGEST), LARGEST) for token, value in bias.items()},
            allowed_ids=tuple(checks.token_ids("allowed_token_ids", params.allowed_token_ids or [], self._vocab_size)),
            bad_words=self._spellings(params.bad_words or []),
            stop_ids=stop_ids if params.ignore_eos else stop_ids | self._eos_ids,
            logprobs=self._alternatives("logprobs", params.logprobs),
            prompt_logprobs=self._alternatives("prompt_logprobs", params.prompt_logprobs),
        )
        # A bad word's last token counts even where it is banned only after the others: something must always be left.
        banned = {word[-1] for word in sampling.bad_words} | (sampling.stop_ids if sampling.min_tokens else set())
        if sampling.allowed_ids and banned.issuperset(sampling.allowed_ids):
            raise InvalidRequestError(
                "allowed_token_ids must include a token that neither bad_words nor min_tokens can ban",
                "allowed_token_ids",
            )
        return sampling

    def _spellings(self, words: list[str]) -> tuple[tuple[int, ...], ...]:
        """Each word's tokens, at the start of a text and after a space."""
        texts = (prefix + word.lstrip() for word in words for prefix in ("", " "))
        spellings = (self._need_tokenizer("bad_words").encode(text, add_special_tokens=False) for text in texts)
        return tuple({tuple(ids): None for ids in spellings if ids and max(ids) < self._vocab_size})

    def _alternatives(self, name: str, asked: int | None) -> int | None:
        if asked is None:
            return None
        count, cap = self._vocab_size if asked == -1 else asked, self._options.max_logprobs
        if 0 <= cap < count:
            raise InvalidRequestError(
                f"{name} asks for {count} alternatives, and the limit is {cap}; --max-logprobs raises it", name
            )
        return min(count, self._vocab_size)


def _prompt_fields(prompt: object) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, list):
        return {"prompt_token_ids": prompt}
    if not isinstance(prompt, Mapping):
        checks.refuse("prompt", 'a string, {"prompt": text} or {"prompt_token_ids": ids}', prompt)
    fields = {key: value for key, value in prompt.items() if value is not None}
    for key in fields.keys() - PROMPT_KEYS:
        checks.refuse("prompt", 'a dict of "prompt", "prompt_token_ids", "add_special_tokens" and "cache_salt"', key)
    return fields
