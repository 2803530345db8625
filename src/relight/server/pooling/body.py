"""Declares the request fields that the routes of a pooling model share."""

from typing import Any, ClassVar, Literal

from pydantic import model_validator

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.core.params import MAX_SAMPLES
from relight.core.pooling import PoolingParams
from relight.front.pooling.processor import Use
from relight.front.pooling.prompts import PoolingPrompt, Settings, keeps_end
from relight.server.body import JsonObject, RequestId
from relight.server.field_rules import Refused, agreed_value, harmless, refuse_field
from relight.server.shared_rules import MEDIA_RULES

MAX_INPUTS = MAX_SAMPLES  # texts or documents in a request
NO_CHAT = "a pooling model takes text or token ids, and no conversation"
OLDER_NAMES = "normalize", "activation", "softmax"  # of `use_activation`, in vLLM's earlier releases


class PoolingBody(JsonObject):
    USE: ClassVar[Use]
    RULES: ClassVar = {
        **harmless("user"),
        **MEDIA_RULES,
        "stream": Refused("a pooling model's reply comes whole", (False,)),
        "chat_template": Refused("--chat-template holds for every request"),
        "chat_template_kwargs": Refused("a template gets only the texts and the instruction", ({},)),
        "add_generation_prompt": Refused(NO_CHAT, (False,)),
        "continue_final_message": Refused(NO_CHAT, (False,)),
    }
    stream: ClassVar = False

    model: str = ""
    request_id: RequestId | None = None
    priority: int = 0
    cache_salt: str = ""
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_messages(cls, data: Any) -> Any:
        """Name this field before the one that it stands in for is found missing."""
        if isinstance(data, dict) and data.get("messages") is not None:
            refuse_field(("messages",), f"not supported, because {NO_CHAT}")
        return data

    def names(self) -> dict[str, str]:
        """Map the front's field names to those that the client sent, for use in error messages."""
        return {}

    def pooling_params(self, dimensions: int | None = None) -> PoolingParams:
        use_activation = agreed_value({name: getattr(self, name) for name in ("use_activation", *OLDER_NAMES)})
        return PoolingParams(
            dimensions=dimensions, use_activation=use_activation, truncate_prompt_tokens=self.truncate_prompt_tokens
        )

    def settings(self, key_digest: str) -> Settings:
        """Return how the texts become tokens. API keys share no cached blocks, as with a model that generates."""
        return Settings(
            truncate_to=self.truncate_prompt_tokens,
            keeps_end=keeps_end(self.truncation_side),
            add_special_tokens=self.add_special_tokens,
            cache_salt=key_digest + checks.text("cache_salt", self.cache_salt),
        )


class InputBody(PoolingBody):
    """The body of a route that pools each text by itself."""

    input: str | list[Any]

    def prompts(self, key_digest: str) -> list[PoolingPrompt]:
        if not self.input and not isinstance(self.input, str):
            raise InvalidRequestError("input must have at least one text", "input")
        is_single = isinstance(self.input, str) or isinstance(self.input[0], int)
        listed = [self.input] if is_single else checks.items("input", self.input, MAX_INPUTS)
        settings = self.settings(key_digest)
        return [
            PoolingPrompt((), settings, ids=each)
            if isinstance(each, list)
            else PoolingPrompt((checks.text("input", each),), settings)
            for each in listed
        ]
