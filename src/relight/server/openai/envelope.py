"""What surrounds the choices of a reply or a chunk: its id, the model's name, and usage."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator

from relight.core.outputs import Logprob, RequestOutput
from relight.server.openai.body import GenerationBody
from relight.server.replies import Json

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def floored(logprob: float) -> float:
    return max(logprob, LOWEST_LOGPROB)


def prompt_logprobs(body: GenerationBody, output: RequestOutput) -> list[dict[int, Logprob] | None] | None:
    """vLLM's extra field."""
    if body.prompt_logprobs is None or output.prompt_logprobs is None:
        return None
    return [
        entries and {token: Logprob(floored(e.logprob), e.rank, e.decoded_token) for token, e in entries.items()}
        for entries in output.prompt_logprobs
    ]


class Envelope:
    def __init__(self, body: GenerationBody, model: str, request_id: str | None, prefix: str, kinds: tuple[str, str]):
        """`kinds` has the `object` of a plain reply and of a chunk."""
        self._options = body.stream_options
        self.id = f"{prefix}-{request_id or uuid.uuid4().hex}"
        self._head = {
            "id": self.id,
            "object": kinds[body.stream],
            "created": int(time.time()),
            "model": model,
        }
        self._prompts: dict[int, tuple[int, int]] = {}  # tokens, and how many were cached
        self._generated: Counter[tuple[int, int]] = Counter()  # by prompt and sample

    def count(self, index: int, output: RequestOutput) -> None:
        self._prompts[index] = len(output.prompt_token_ids), output.num_cached_tokens
        for sample in output.outputs:
            self._generated[index, sample.index] += len(sample.token_ids)

    def whole(self, choices: list[Json]) -> Json:
        return self._head | {"choices": choices, "usage": self._total_usage()}

    def chunk(self, index: int, sample: int, choice: Json) -> Json:
        chunk = self._head | {"choices": [choice]}
        if self._options.include_usage and self._options.continuous_usage_stats:
            chunk["usage"] = _usage(*self._prompts[index], self._generated[index, sample])
        return chunk

    def last_chunks(self) -> Iterator[Json]:
        if self._options.include_usage:
            yield self.whole([])

    def _total_usage(self) -> Json:
        prompt, cached = map(sum, zip(*self._prompts.values(), strict=True))
        return _usage(prompt, cached, self._generated.total())


def _usage(prompt: int, cached: int, generated: int) -> Json:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
