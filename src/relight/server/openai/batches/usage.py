"""Counts the tokens of a batch's finished lines, for OpenAI's `usage`."""

from typing import Self

import msgspec

from relight.core.outputs import RequestOutput
from relight.server.encoding import Json


class Usage(msgspec.Struct):
    """It is a part of a batch in the journal."""

    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0

    @classmethod
    def of_line(cls, outputs: list[RequestOutput], reply: Json) -> Self:
        """Count a line from its outputs, which all routes have. Only a reply of Responses counts its reasoning."""
        return cls(
            input_tokens=sum(len(output.prompt_token_ids) for output in outputs),
            cached_tokens=sum(output.num_cached_tokens for output in outputs),
            output_tokens=sum(len(sample.token_ids) for output in outputs for sample in output.outputs),
            reasoning_tokens=reply.get("usage", {}).get("output_tokens_details", {}).get("reasoning_tokens", 0),
        )

    def add(self, other: Self) -> None:
        self.input_tokens += other.input_tokens
        self.cached_tokens += other.cached_tokens
        self.output_tokens += other.output_tokens
        self.reasoning_tokens += other.reasoning_tokens

    def as_json(self) -> Json:
        return {
            "input_tokens": self.input_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.input_tokens + self.output_tokens,
        }
