"""Checks a prompt and its parameters once, and makes their records. After that, no request can be malformed."""

import copy
import logging
import random
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.core.options import EngineOptions
from relight.core.params import SamplingParams
from relight.core.record import Record, Sampling
from relight.front.adapters.registry import LoadedAdapter
from relight.front.inputs.prompts import Prompt
from relight.front.inputs.thinking import resolve_thinking_budget
from relight.front.inputs.tokenization import PromptTokenizer, TokenizedPrompt
from relight.front.request import Request
from relight.text.grammar.checker import Checker
from relight.text.grammar.source import ANSWER_ALONE, Source

logger = logging.getLogger("relight.requests")

GREEDY_BELOW = 1e-5
# The sampler works in float32. Values past these act no differently, and would overflow it.
SMALLEST, LARGEST = 1e-30, 1e30


class CheckedParams(NamedTuple):
    """One `SamplingParams`, checked once for all the prompts that use it. Their records share its token rules."""

    params: SamplingParams
    sampling: Sampling  # its `max_tokens` is still to be fitted to each prompt
    answer_checks: list[Future[str]]  # the check of `structured_outputs` alone, once a prompt has needed it
    by_end_ids: dict[frozenset[int], Sampling]  # `sampling` with other end tokens, once a prompt has needed those


class PendingRequest(NamedTuple):
    """A request that can be submitted once its grammar has been checked, which happens in another process."""

    request: Request
    grammar_checks: list[Future[str]]  # each may refuse it, and the last gives the grammar

    def result(self) -> Request:
        """Wait for the checks, and return the request with its grammar."""
        with cancelled_on_error([self]):
            grammars = [check.result() for check in self.grammar_checks]
        if grammars:
            self.request.set_grammar(grammars[-1])
        return self.request

    def cancel(self) -> None:
        for check in self.grammar_checks:
            check.cancel()


class InputProcessor:
    """Safe to use from several threads."""

    def __init__(
        self,
        options: EngineOptions,
        prompt_tokenizer: PromptTokenizer,
        checker: Checker | None,
        eos_ids: frozenset[int],
    ) -> None:
        self._options = options
        self._prompt_tokenizer = prompt_tokenizer
        self._checker = checker
        self._vocab_size = prompt_tokenizer.vocab_size
        self._eos_ids = eos_ids
        self._lock = threading.Lock()
        self._seeds = random.Random(options.seed)
        self._salt = b""

    def forget_prefixes(self) -> None:
        """Keep later requests from finding any block that an earlier one computed."""
        self._salt = uuid.uuid4().bytes

    def randomize_seeds(self) -> None:
        """Draw later requests' seeds from the system's randomness, in place of the engine's `seed`."""
        self._seeds.seed()

    def salt_for(self, own: bytes) -> bytes:
        """Return the salt of a request's records, given its prompt's `own`."""
        # Without prefix caching its own samples still share blocks, and it finds them again after preemption.
        return self._salt + own if self._options.enable_prefix_caching else uuid.uuid4().bytes

    def check_params(self, params: SamplingParams) -> CheckedParams:
        if not isinstance(params, SamplingParams):
            checks.refuse("sampling_params", "a SamplingParams", params)
        params = params.clone()
        return CheckedParams(params, self._resolve(params, self._eos_ids), [], {})

    def process(
        self, prompt: Prompt, checked: CheckedParams, request_id: str, priority: int, lora: LoadedAdapter | None
    ) -> PendingRequest:
        """Tokenize a prompt, and make one record for each of its samples."""
        arrival_time = time.time()
        tokenized = self._prompt_tokenizer.encode(prompt, checked.params.truncate_prompt_tokens)
        pending = self.process_tokenized(tokenized, checked, request_id, priority, lora)
        pending.request.metrics.arrival_time = arrival_time
        return pending

    def process_tokenized(
        self,
        tokenized: TokenizedPrompt,
        checked: CheckedParams,
        request_id: str,
        priority: int,
        lora: LoadedAdapter | None,
    ) -> PendingRequest:
        """Make one record for each of a prompt's samples. With no seed of its own, it draws the next one."""
        params, priority = checked.params, checks.integer("priority", priority, -(2**63))
        room = self._prompt_tokenizer.max_len - len(tokenized.ids)
        frame = self._frame(tokenized, params)
        sampling = self._with_end_tokens(checked, lora, _shaping_field(tokenized, params))
        sampling = replace(sampling, max_tokens=min(sampling.max_tokens, room))
        if params.thinking_token_budget is not None:
            sampling = self._with_thinking_budget(sampling, params.thinking_token_budget, tokenized, frame)
        with self._lock:
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        first = Record(
            prompt=tokenized.ids,
            images=tokenized.images,
            adapter=lora.adapter if lora else None,
            sampling=sampling,
            seed=seed % 2**64,
            priority=priority,
            salt=self.salt_for(tokenized.salt),
        )
        records = [first] if params.use_beam_search else _samples_of(first, params.width)
        conversation = tokenized.conversation
        before_answer = conversation.rules.before_answer(tokenized.text or "") if conversation else None
        kept = self._keeping_markers(params, tokenized)
        request = Request(request_id, tokenized.text, records, kept, before_answer, lora.request if lora else None)
        grammar_checks = self._check_grammar(frame, tokenized, checked) if frame else []
        if self._options.enable_log_requests:
            shown = (tokenized.text or tokenized.ids)[: self._options.max_log_len]
            logger.info("request %r: %r with %r", request_id, shown, params)
        return PendingRequest(request, grammar_checks)

    def _with_end_tokens(self, checked: CheckedParams, lora: LoadedAdapter | None, shaped_by: str | None) -> Sampling:
        """Settle the tokens that end one reply. A chat fine-tune often has a different one than its base model.

        The result is kept, since records share their token rules only if those are the very same objects.
        """
        end_ids = self._eos_ids if lora is None or lora.eos_id is None else self._eos_ids | {lora.eos_id}
        if shaped_by and (tokenizer := self._prompt_tokenizer.tokenizer):
            if not tokenizer.without_text(self._eos_ids):
                raise InvalidRequestError(
                    f"{shaped_by} needs an end-of-text token that is not ordinary text", shaped_by
                )
            end_ids = tokenizer.without_text(end_ids)  # A newline, for one, may be a part of the answer.
        if end_ids == self._eos_ids:
            return checked.sampling
        if end_ids not in checked.by_end_ids:
            checked.by_end_ids[end_ids] = self._resolve(checked.params, end_ids)
        return checked.by_end_ids[end_ids]

    def _keeping_markers(self, params: SamplingParams, tokenized: TokenizedPrompt) -> SamplingParams:
        """Keep special tokens in the text if the reply's parser needs one of them, such as the start of a call."""
        tokenizer, conversation = self._prompt_tokenizer.tokenizer, tokenized.conversation
        if tokenizer and conversation:
            markers = map(tokenizer.added_ids.get, conversation.rules.markers)
            if not tokenizer.special_ids.isdisjoint(markers):
                params = copy.copy(params)
                params.skip_special_tokens = False
        return params

    def _frame(self, tokenized: TokenizedPrompt, params: SamplingParams) -> str | None:
        """Return the grammar of the whole reply around its answer, or None if the reply is free."""
        has_answer = params.structured_outputs is not None
        if tokenized.conversation is None:
            return ANSWER_ALONE if has_answer else None
        tokenizer = self._prompt_tokenizer.need_tokenizer("messages")
        return tokenized.conversation.rules.frame(tokenized.text or "", tokenizer, has_answer=has_answer)

    def _with_thinking_budget(
        self, sampling: Sampling, max_tokens: int, tokenized: TokenizedPrompt, frame: str | None
    ) -> Sampling:
        budget = resolve_thinking_budget(max_tokens, tokenized, self._prompt_tokenizer, has_grammar=bool(frame))
        if budget and self._checker is None:  # then an engine has no vocabulary either
            param = "thinking_token_budget"
            raise InvalidRequestError(f"{param} needs a fast tokenizer and an end-of-text token to be enforced", param)
        return replace(sampling, thinking_budget=budget)

    def _check_grammar(self, frame: str, tokenized: TokenizedPrompt, checked: CheckedParams) -> list[Future[str]]:
        params = checked.params
        answer, rules = params.structured_outputs, tokenized.conversation and tokenized.conversation.rules
        param = "structured_outputs" if answer else "tools"
        if self._checker is None:
            raise InvalidRequestError(f"{param} needs a fast tokenizer and an end-of-text token to be enforced", param)
        for name in "ignore_eos", "allowed_token_ids", "use_beam_search":
            if getattr(params, name):
                raise InvalidRequestError(f"{name} cannot be used where a grammar shapes the reply", name)
        if frame == ANSWER_ALONE:
            if not checked.answer_checks:
                checked.answer_checks.append(self._checker.submit(Source(answer), param))
            return checked.answer_checks
        if answer and rules and rules.tools:  # the answer is checked alone first, so that a refusal names its field
            return [self._checker.submit(Source(answer), param), self._checker.submit(Source(answer, frame), "tools")]
        return [self._checker.submit(Source(answer, frame), param)]

    def _resolve(self, params: SamplingParams, eos_ids: frozenset[int]) -> Sampling:
        if params.stop:
            self._prompt_tokenizer.need_tokenizer("stop")
        stop_ids = frozenset(checks.token_ids("stop_token_ids", params.stop_token_ids, self._vocab_size))
        bias = params.logit_bias or {}
        checks.token_ids("logit_bias", list(bias), self._vocab_size)
        greedy = params.temperature < GREEDY_BELOW or params.top_p == 0 or params.top_k == 1
        allowed_ids = checks.token_ids("allowed_token_ids", params.allowed_token_ids or [], self._vocab_size)
        sampling = Sampling(
            max_tokens=self._prompt_tokenizer.max_len if params.max_tokens is None else params.max_tokens,
            min_tokens=params.min_tokens,
            temperature=0.0 if greedy else min(params.temperature, LARGEST),
            top_k=0 if greedy or not 0 < params.top_k < self._vocab_size else params.top_k,
            top_p=1.0 if greedy else max(params.top_p, SMALLEST),
            min_p=0.0 if greedy else params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=min(max(params.repetition_penalty, SMALLEST), LARGEST),
            logit_bias={token: min(max(value, -LARGEST), LARGEST) for token, value in bias.items()},
            allowed_ids=tuple(dict.fromkeys(allowed_ids)),
            bad_words=self._spellings(params.bad_words or []),
            stop_ids=stop_ids if params.ignore_eos else stop_ids | eos_ids,
            logprobs=self._num_top_logprobs("logprobs", params.logprobs),
            prompt_logprobs=self._num_top_logprobs("prompt_logprobs", params.prompt_logprobs),
        )
        # A bad word's last token counts even where it is banned only after the others: something must always be left.
        banned = {word[-1] for word in sampling.bad_words} | (sampling.stop_ids if sampling.min_tokens else set())
        if len(banned) >= self._vocab_size:
            param = "bad_words" if sampling.bad_words else "stop_token_ids"
            raise InvalidRequestError(f"{param} would ban every token of the vocabulary", param)
        if sampling.allowed_ids and banned.issuperset(sampling.allowed_ids):
            raise InvalidRequestError(
                "allowed_token_ids must include a token that neither bad_words nor min_tokens can ban",
                "allowed_token_ids",
            )
        return sampling

    def _spellings(self, words: list[str]) -> tuple[tuple[int, ...], ...]:
        """Tokenize each word, at the start of a text and after a space."""
        texts = (prefix + word.lstrip() for word in words for prefix in ("", " "))
        spellings = (
            self._prompt_tokenizer.need_tokenizer("bad_words").encode(text, add_special_tokens=False) for text in texts
        )
        return tuple({tuple(ids): None for ids in spellings if ids and max(ids) < self._vocab_size})

    def _num_top_logprobs(self, name: str, asked: int | None) -> int | None:
        if asked is None:
            return None
        count, cap = self._vocab_size if asked == -1 else asked, self._options.max_logprobs
        if 0 <= cap < count:
            raise InvalidRequestError(
                f"{name} asks for {count} top logprobs, and the limit is {cap}; --max-logprobs raises it", name
            )
        return min(count, self._vocab_size)


@contextmanager
def cancelled_on_error(pending: list[PendingRequest]) -> Iterator[None]:
    """Withdraw the requests' grammar checks if the block raises, so that they delay no other grammar."""
    try:
        yield
    except BaseException:
        for each in pending:
            each.cancel()
        raise


def _shaping_field(tokenized: TokenizedPrompt, params: SamplingParams) -> str | None:
    """Name the field whose grammar decides where the reply ends. There is none if the reply may end in free text."""
    if answer := params.structured_outputs:
        return "structured_outputs" if answer.structural_tag is None else None
    return "tool_choice" if tokenized.conversation and tokenized.conversation.rules.must_call else None


def _samples_of(first: Record, count: int) -> list[Record]:
    """Make a record for each sample. They share the prompt, so the first scores it for all."""
    sampling = first.sampling
    unscored = replace(sampling, prompt_logprobs=None) if sampling.max_tokens else sampling
    return [first, *(replace(first, sampling=unscored, seed=(first.seed + i) % 2**64) for i in range(1, count))]
