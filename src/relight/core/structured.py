"""`StructuredOutputsParams`: the form that a reply must have."""

from dataclasses import dataclass
from typing import Any

from relight.core import checks
from relight.core.errors import InvalidRequestError

KINDS = "json", "regex", "choice", "grammar", "json_object", "structural_tag"


@dataclass
class StructuredOutputsParams:
    """Constrains a reply to a JSON schema, a pattern, a list of choices or a grammar.

    Give exactly one of `json`, `regex`, `choice`, `grammar`, `json_object` and `structural_tag`. Whether it compiles is
    checked on submission.
    """

    json: Any = None  # a JSON schema: as a dict, as text, or a pydantic model
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # in Lark or GBNF
    json_object: bool | None = None
    structural_tag: str | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        self.json_object = checks.flag("json_object", self.json_object or False) or None
        if sum(getattr(self, kind) is not None for kind in KINDS) != 1:
            raise InvalidRequestError(
                f"structured_outputs needs exactly one of {', '.join(KINDS)}", "structured_outputs"
            )
        for name in "regex", "grammar", "structural_tag", "whitespace_pattern":
            if (value := getattr(self, name)) is not None:
                checks.text(f"structured_outputs.{name}", value)
        if self.choice is not None:
            name = "structured_outputs.choice"
            self.choice = [checks.text(name, each) for each in checks.items(name, self.choice)]
            if not self.choice:
                checks.refuse(name, "a list with at least one string", [])
        if self.json is not None:
            schema = self.json.model_json_schema() if hasattr(self.json, "model_json_schema") else self.json
            self.json = checks.json_object("structured_outputs.json", schema)
        checks.flag("structured_outputs.disable_any_whitespace", self.disable_any_whitespace)
