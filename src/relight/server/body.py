"""Declares the request fields that all protocols share, and translates them into sampling parameters."""

import dataclasses
import functools
import json
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ModelWrapValidatorHandler, StrictInt, create_model, model_validator

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.core.params import RequestOutputKind, SamplingParams
from relight.core.structured import StructuredOutputsParams
from relight.dropin.guided import GuidedFields
from relight.front.pooling.processor import Use
from relight.server.field_rules import Noticed, Refused, Rules, agreed_value, apply_rules, harmless
from relight.server.shared_rules import VLLM_RULES

T = TypeVar("T")
# Validation stops at the first bad item, because describing a million of them would block the event loop.
Items = Annotated[list[T], Field(fail_fast=True)]
RequestId = Annotated[str, Field(max_length=256)]  # Every chunk of a stream repeats the id.

MAX_BIAS = 100
PARAMS_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}
NOT_SHARED = {"n", "best_of", "use_beam_search", "length_penalty", "logprobs", "prompt_logprobs"}  # by all routes
NOT_SHARED |= {"flat_logprobs", "detokenize"}  # which the server sets
ONE_SAMPLE = "this route generates one sample"


class JsonObject(BaseModel):
    """An object in a request, in which a null field counts as absent.

    The fields that a subclass declares are honoured. `RULES` says what happens to the protocol's other fields.
    """

    RULES: ClassVar[Rules] = {}
    PREFIX: ClassVar[str] = ""  # The log puts this before the names of the object's fields.

    @model_validator(mode="wrap")
    @classmethod
    def _check_fields(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, dict):
            return validate(data)
        validated = validate({key: value for key, value in data.items() if value is not None or cls.keeps_null(key)})
        apply_rules(data, _declared_names(cls), cls.RULES, cls.PREFIX)
        return validated

    @classmethod
    def keeps_null(cls, name: str) -> bool:
        """Tell whether null has a meaning of its own in this field."""
        return False


@functools.cache
def _declared_names(owner: type[JsonObject]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in owner.model_fields.items())


class StructuredOutputs(JsonObject):
    model_config = ConfigDict(extra="forbid")

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None
    disable_additional_properties: Literal[False] = Field(False, exclude=True)


class Schema(JsonObject):
    PREFIX: ClassVar = "json_schema."
    RULES: ClassVar = {
        **harmless("name", "strict"),  # A schema is always enforced.
        "description": Noticed("a schema is enforced but not shown to the model, so describe it in the prompt", ("",)),
    }

    value: dict[str, Any] | None = Field(None, alias="schema")


class Format(Schema):
    """A response format. Chat puts the schema inside `json_schema`; the other protocols put it beside `type`."""

    PREFIX: ClassVar = "format."
    RULES: ClassVar = Schema.RULES | {"format": Refused("a structural tag is given as structures and triggers")}

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: Schema | None = None
    structures: list[Any] | None = None
    triggers: list[Any] | None = None

    def settings(self) -> dict[str, Any] | None:
        """Return the arguments of `StructuredOutputsParams`, or None for plain text."""
        if self.type == "structural_tag":
            return {"structural_tag": json.dumps({"structures": self.structures, "triggers": self.triggers})}
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else None
        nested = self.json_schema.value if self.json_schema else None
        try:
            schema = agreed_value({"json_schema.schema": nested, "schema": self.value})
        except InvalidRequestError as error:
            raise InvalidRequestError(f"structured_outputs: {error}", "structured_outputs") from None
        if schema is None:
            raise InvalidRequestError(
                "structured_outputs is of type json_schema, and has no schema", "structured_outputs"
            )
        return {"json": schema}


def _scalar_fields() -> dict[str, Any]:
    """Make an optional field of each number and switch of `SamplingParams` that all routes share."""
    hints = get_type_hints(SamplingParams).items()
    scalars = {name: kind for name, kind in hints if kind in (int, float, bool, int | None)}
    return {name: (kind | None, None) for name, kind in scalars.items() if name not in NOT_SHARED}


if TYPE_CHECKING:
    ScalarFields = JsonObject
else:
    ScalarFields = create_model("ScalarFields", __base__=JsonObject, **_scalar_fields())


class SamplingBody(ScalarFields, GuidedFields):
    """The fields of every route that generates.

    Types are checked here, and values by `SamplingParams` and the input processor. A sampling field that is absent
    takes the model's default.
    """

    # A rule applies only where its field is not declared, and `SamplesBody` declares these three.
    RULES: ClassVar = VLLM_RULES | {
        "n": Refused(ONE_SAMPLE, (1,)),
        "best_of": Refused(ONE_SAMPLE, (1,)),
        "use_beam_search": Refused(ONE_SAMPLE, (False,)),
    }
    USE: ClassVar[Use] = "generate"
    # Maps the input processor's name for a field to this protocol's name for it.
    NAMES: ClassVar[dict[str, str]] = {}

    model: str = ""
    stream: bool = False
    max_tokens: int | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[StrictInt] | None = None
    logit_bias: dict[int, float] = Field({})
    allowed_token_ids: Items[StrictInt] | None = None
    bad_words: Items[str] | None = None
    thinking_token_budget: StrictInt | None = None
    truncation_side: Literal["left", "right"] | None = None
    structured_outputs: StructuredOutputs | None = None
    add_special_tokens: bool | None = None
    cache_salt: str | None = None
    priority: int = 0

    def formats(self) -> dict[str, Format | None]:
        """Return the protocol's own response formats, by the name of the field that holds each."""
        return {}

    def names(self) -> dict[str, str]:
        """Map the input processor's field names to those that the client sent, for use in error messages."""
        shaping = self._shaping_fields()
        if not shaping or shaping[0] == "structured_outputs":
            return self.NAMES
        return self.NAMES | {"structured_outputs": shaping[0]}

    def sampling_params(self, defaults: dict[str, Any], **settled: Any) -> SamplingParams:
        """Build the sampling parameters from the model's `defaults` and the fields that the request gives.

        `settled` overrides both. It holds the fields whose name or default differs between the protocols.
        """
        names = PARAMS_FIELDS & type(self).model_fields.keys() & self.model_fields_set
        given = {name: getattr(self, name) for name in names}
        given["logit_bias"] = {
            token: max(-MAX_BIAS, min(checks.number("logit_bias", bias), MAX_BIAS))
            for token, bias in self.logit_bias.items()
        }
        given["structured_outputs"] = self._structured_outputs()
        given["output_kind"] = RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY
        return SamplingParams(**({} if given.get("use_beam_search") else defaults) | given | settled)

    def prompt_settings(self) -> dict[str, Any]:
        """Return the keys that go beside the text or the token ids in each prompt."""
        settings = {"add_special_tokens": self.add_special_tokens, "cache_salt": self.cache_salt}
        if self.truncation_side is not None:
            settings["truncation_side"] = self.truncation_side
        return settings

    def _shaping_fields(self) -> list[str]:
        """List the given fields that ask for structured output."""
        own = [name for name, given in self.formats().items() if given and given.type != "text"]
        if self.structured_outputs is not None:
            own.append("structured_outputs")
        return own + self.given_guided_fields()

    def _structured_outputs(self) -> StructuredOutputsParams | None:
        name, *others = self._shaping_fields() or [""]
        if others:
            raise InvalidRequestError(f"{name} and {others[0]} both shape the reply; give one of them", name)
        settings: dict[str, Any] = {}
        if form := self.formats().get(name):
            settings = form.settings() or {}
        elif self.structured_outputs:
            settings = self.structured_outputs.model_dump(by_alias=True, exclude_none=True)
        patterns = {
            "structured_outputs.whitespace_pattern": settings.get("whitespace_pattern"),
            "guided_whitespace_pattern": self.guided_whitespace_pattern,
        }
        settings["whitespace_pattern"] = agreed_value(patterns)
        return StructuredOutputsParams(**self.guided_settings() | settings) if name else None


class SamplesBody(SamplingBody):
    """Adds the fields of the routes whose reply may hold several samples."""

    n: int = 1
    best_of: int | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
