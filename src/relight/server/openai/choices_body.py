"""Declares the request fields that completions and chat share."""

from typing import Any, ClassVar

from relight.core.errors import InvalidRequestError
from relight.core.params import SamplingParams
from relight.server.body import Format, JsonObject, RequestId, SamplesBody
from relight.server.field_rules import Refused, harmless
from relight.server.shared_rules import OBFUSCATION


class StreamOptions(JsonObject):
    PREFIX: ClassVar = "stream_options."
    RULES: ClassVar = {"include_obfuscation": OBFUSCATION}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(SamplesBody):
    RULES: ClassVar = SamplesBody.RULES | {
        **harmless("user", "stream_interval"),
        **harmless("return_token_offsets", "routed_experts_prompt_start"),  # They concern data that no reply has.
        "logprob_token_ids": Refused("logprobs are given only for the sampled and the likeliest tokens", ([],)),
        "return_weight_versions": Refused("the weights never change while the server runs", (False,)),
        "repetition_detection": {
            "max_pattern_size": Refused("repetition does not end a reply", (0,)),
            **harmless("min_pattern_size", "min_count"),
        },
    }

    request_id: RequestId | None = None
    stream_options: StreamOptions = StreamOptions()
    response_format: Format | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def formats(self) -> dict[str, Format | None]:
        return {"response_format": self.response_format}

    def sampling_params(self, defaults: dict[str, Any], **settled: Any) -> SamplingParams:
        if self.stream_options.model_fields_set and not self.stream:
            raise InvalidRequestError("stream_options needs stream to be true", "stream_options")
        if self.stream and self.prompt_logprobs:
            raise InvalidRequestError("prompt_logprobs with top logprobs cannot be streamed", "prompt_logprobs")
        return super().sampling_params(defaults, **settled)
