"""Defines, as functions, the tools that a client runs and whose parameters Anthropic's protocol fixes."""

from typing import Literal

from relight.server.encoding import Json

BuiltinType = Literal[
    "bash_20241022", "bash_20250124", "memory_20250818",
    "text_editor_20241022", "text_editor_20250124", "text_editor_20250429", "text_editor_20250728",
]  # fmt: skip

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
LINE_RANGE = {"type": "array", "items": INTEGER}
FILE_COMMANDS = (
    "view shows a folder or a file, or the lines from first to last in view_range; create writes file_text; "
    "str_replace replaces the one occurrence of old_str with new_str; insert puts {} after line insert_line"
)


def builtin_function(kind: BuiltinType, name: str) -> Json:
    if kind.startswith("bash"):
        description = "Runs a command in a bash session that keeps its state. restart starts a new session instead."
        return _function(name, description, {"command": STRING, "restart": {"type": "boolean"}}, [])
    commands = ["view", "create", "str_replace", "insert"]
    properties: Json = {"path": STRING, "view_range": LINE_RANGE, "file_text": STRING, "old_str": STRING}
    properties |= {"new_str": STRING, "insert_line": INTEGER}
    if kind == "memory_20250818":
        description = (
            "Keeps notes between conversations, as files under /memories. View that folder before you start a task. "
            f"{FILE_COMMANDS.format('insert_text')}; delete removes path; rename moves old_path to new_path."
        )
        properties |= {"insert_text": STRING, "old_path": STRING, "new_path": STRING}
        return _function(name, description, _with_command([*commands, "delete", "rename"], properties), ["command"])
    inserted = "insert_text" if kind == "text_editor_20250728" else "new_str"
    description = f"Views and edits text files. {FILE_COMMANDS.format(inserted)}"
    if kind in ("text_editor_20241022", "text_editor_20250124"):
        commands.append("undo_edit")
        description += "; undo_edit takes back the last edit of path"
    properties[inserted] = STRING
    return _function(name, f"{description}.", _with_command(commands, properties), ["command", "path"])


def _with_command(commands: list[str], properties: Json) -> Json:
    return {"command": {"type": "string", "enum": commands}} | properties


def _function(name: str, description: str, properties: Json, required: list[str]) -> Json:
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"name": name, "description": description, "parameters": parameters}
