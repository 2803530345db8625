"""What surrounds the choices of a reply or a chunk: its id, the model's name, and usage."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar

from relight.core.outputs import CompletionOutput, Logprob, RequestOutput
from relight.server.encoding import Json
from relight.server.openai.choices_body import ChoicesBody
from relight.server.replies import COMMENT, DATA_EVENTS
from relight.server.served import ServedModel

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def floored(logprob: float) -> float:
    return max(logprob, LOWEST_LOGPROB)


def floored_positions(positions: Iterable[dict[int, Logprob] | None]) -> Iterator[dict[int, Logprob] | None]:
    for entries in positions:
        yield entries and {token: Logprob(floored(e.logprob), e.rank, e.decoded_token) for token, e in entries.items()}


class Envelope:
    PREFIX: ClassVar[str]  # of the id
    KINDS: ClassVar[tuple[str, str]]  # the `object` of a plain reply, and of a chunk
    framing = DATA_EVENTS

    def __init__(self, body: ChoicesBody, served: ServedModel) -> None:
        self.id = served.reply_id(f"{self.PREFIX}-", body.request_id)
        self._body = body
        as_ids = served.options.return_tokens_as_token_ids
        if "return_tokens_as_token_ids" in body.model_fields_set:
            as_ids = body.return_tokens_as_token_ids
        tokenizer = None if as_ids else served.llm.tokenizer
        self.token_name: Callable[[int], str] = tokenizer.token_text if tokenizer else "token_id:{}".format
        forced, asked = served.options.enable_force_include_usage, body.stream_options
        self._usage_at_the_end = forced or asked.include_usage
        self._usage_throughout = forced or (asked.include_usage and asked.continuous_usage_stats)
        name = served.name_for(body.model)
        self._head = {"id": self.id, "object": self.KINDS[body.stream], "created": int(time.time()), "model": name}
        self._prompts: dict[int, tuple[int, int]] = {}  # tokens, and how many were cached
        self._generated: Counter[tuple[int, int]] = Counter()  # by prompt and sample

    def count(self, index: int, output: RequestOutput) -> None:
        self._prompts[index] = len(output.prompt_token_ids), output.num_cached_tokens
        for sample in output.outputs:
            self._generated[index, sample.index] += len(sample.token_ids)

    def wrap(self, choices: Iterable[Json]) -> Json:
        prompt, cached = map(sum, zip(*self._prompts.values(), strict=True))
        return self._head | {"choices": choices, "usage": _usage(prompt, cached, self._generated.total())}

    def chunk(self, index: int, sample: int, choice: Json) -> Json:
        chunk = self._head | {"choices": [choice]}
        if self._usage_throughout:
            chunk["usage"] = _usage(*self._prompts[index], self._generated[index, sample])
        return chunk

    def choice(self, number: int, sample: CompletionOutput) -> Json:
        ending = {"finish_reason": sample.finish_reason, "stop_reason": sample.stop_reason}
        choice = {"index": number, "logprobs": None, **ending}
        return choice | {"token_ids": sample.token_ids} if self._body.return_token_ids else choice

    def about_prompt(self, output: RequestOutput) -> Json:
        """Make the fields that vLLM adds about the prompt."""
        about: Json = {"prompt_token_ids": output.prompt_token_ids} if self._body.return_token_ids else {}
        if self._body.prompt_logprobs is None or output.prompt_logprobs is None:
            return about if self._body.stream else about | {"prompt_logprobs": None}
        return about | {"prompt_logprobs": floored_positions(output.prompt_logprobs)}

    def last_chunks(self) -> Iterator[Json]:
        if self._usage_at_the_end:
            yield self.wrap([])

    def keep_alive(self) -> list[bytes]:
        return [COMMENT]

    def failure(self, body: Json) -> list[Json]:
        return [body]


def _usage(prompt: int, cached: int, generated: int) -> Json:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
