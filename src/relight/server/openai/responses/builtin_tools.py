"""Defines, as functions, the tools that a client runs and whose parameters the protocol fixes.

They are strict, because a call's item has typed fields that the arguments must fill.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from relight.server.encoding import Json

BuiltinType = Literal["shell", "local_shell", "apply_patch"]


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    def item_fields(self) -> Json:
        """Return the fields that hold these arguments in a call's item."""
        return {"action": self.model_dump(exclude_none=True)}


class ShellArguments(Arguments):
    commands: list[str]
    timeout_ms: int | None = None
    max_output_length: int | None = None


class LocalShellArguments(Arguments):
    command: list[str]
    working_directory: str | None = None
    timeout_ms: int | None = None

    def item_fields(self) -> Json:
        return {"action": {"type": "exec", **self.model_dump(exclude_none=True), "env": {}}}


class PatchArguments(Arguments):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str = ""

    def item_fields(self) -> Json:
        return {"operation": self.model_dump(exclude={"diff"} if self.type == "delete_file" else None)}


STRINGS, STRING, INTEGER = {"type": "array", "items": {"type": "string"}}, {"type": "string"}, {"type": "integer"}
ARGUMENTS: dict[str, type[Arguments]] = {
    "shell": ShellArguments,
    "local_shell": LocalShellArguments,
    "apply_patch": PatchArguments,
}
DESCRIPTIONS = {
    "shell": "Runs shell command lines in order, and returns the output and the exit code of each.",
    "local_shell": "Runs one program and returns its output. The command lists the program and then its arguments.",
    "apply_patch": (
        "Creates, updates or deletes one file. For create_file, the diff has each line of the new file after a +. "
        "For update_file, each hunk of the diff starts with a line @@, and its lines start with a space for context, "
        "- to remove or + to add. For delete_file, leave the diff out."
    ),
}
PROPERTIES: dict[str, Json] = {
    "shell": {"commands": STRINGS, "timeout_ms": INTEGER, "max_output_length": INTEGER},
    "local_shell": {"command": STRINGS, "working_directory": STRING, "timeout_ms": INTEGER},
    "apply_patch": {
        "type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
        "path": STRING,
        "diff": STRING,
    },
}


def builtin_function(kind: BuiltinType) -> Json:
    required = [name for name, field in ARGUMENTS[kind].model_fields.items() if field.is_required()]
    parameters = {"type": "object", "properties": PROPERTIES[kind], "required": required, "additionalProperties": False}
    return {"name": kind, "description": DESCRIPTIONS[kind], "parameters": parameters, "strict": True}


def builtin_item_fields(kind: str, arguments: str) -> Json | None:
    """Return the fields of the call's item, or None if the arguments do not fit the tool."""
    try:
        return ARGUMENTS[kind].model_validate_json(arguments).item_fields()
    except ValidationError:
        return None
