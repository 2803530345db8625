"""The request fields that completions and chat share."""

import dataclasses
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, StrictInt, model_validator

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.core.params import RequestOutputKind, SamplingParams

MAX_BIAS = 100


class JsonObject(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class StreamOptions(JsonObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(JsonObject):
    """Types are checked here and values at the door. A sampling field that is absent takes the model's default."""

    model_config = ConfigDict(extra="allow")

    # Fields of OpenAI's or vLLM's that would change the reply and are not built, with the values that change nothing.
    # Any other unknown field is ignored, as clients expect.
    UNSUPPORTED: ClassVar[dict[str, tuple[object, ...]]] = {
        "response_format": ({"type": "text"},),
        "structured_outputs": (),
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
        "use_beam_search": (False,),
        "truncate_prompt_tokens": (),
        "return_token_ids": (False,),
        "return_tokens_as_token_ids": (False,),
        "lora_request": (),
    }

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = 1
    best_of: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[StrictInt] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    logit_bias: dict[int, float] = {}
    allowed_token_ids: list[StrictInt] | None = None
    bad_words: list[str] | None = None
    prompt_logprobs: int | None = None
    add_special_tokens: bool | None = None
    cache_salt: str | None = None
    priority: int = 0

    def sampling_params(self, defaults: dict[str, Any], **settled: Any) -> SamplingParams:
        """`settled` has the fields that the two protocols spell or default differently."""
        self._refuse_what_cannot_be_honoured()
        names = {field.name for field in dataclasses.fields(SamplingParams)}
        given = {name: getattr(self, name) for name in names & type(self).model_fields.keys() & self.model_fields_set}
        given["logit_bias"] = {
            token: max(-MAX_BIAS, min(checks.number("logit_bias", bias), MAX_BIAS))
            for token, bias in self.logit_bias.items()
        }
        given["output_kind"] = RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY
        return SamplingParams(**defaults | given | settled)

    def prompt_settings(self) -> dict[str, Any]:
        return {"add_special_tokens": self.add_special_tokens, "cache_salt": self.cache_salt}

    def _refuse_what_cannot_be_honoured(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in self.UNSUPPORTED and value not in self.UNSUPPORTED[name]:
                raise InvalidRequestError(f"{name} is not supported", name)
        if self.best_of not in (None, self.n):
            raise InvalidRequestError("best_of is supported only when it equals n", "best_of")
        if self.stream_options.model_fields_set and not self.stream:
            raise InvalidRequestError("stream_options needs stream to be true", "stream_options")
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
