"""The `guided_*` fields of an HTTP request, which are vLLM's former spelling of `structured_outputs`."""

from typing import Annotated, Any

from pydantic import BaseModel, Field

KINDS = "guided_json", "guided_regex", "guided_choice", "guided_grammar"


class GuidedFields(BaseModel):
    """A base class that adds the `guided_*` fields to a request body."""

    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Field(fail_fast=True)] | None = None  # reports only the first bad item
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def given_guided_fields(self) -> list[str]:
        """List the given `guided_*` fields that ask for structured output."""
        return [name for name in KINDS if getattr(self, name) is not None]

    def guided_settings(self) -> dict[str, Any]:
        """Return the `guided_*` fields as keywords of `StructuredOutputsParams`."""
        names = [*self.given_guided_fields(), "guided_whitespace_pattern"]
        return {name.removeprefix("guided_"): getattr(self, name) for name in names}
