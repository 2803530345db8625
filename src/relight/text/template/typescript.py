"""Declares functions in the TypeScript-like notation that gpt-oss was trained on, as `openai-harmony` spells it.

A schema comes from a client, so a keyword whose value has the wrong type counts as absent.
"""

import json
from typing import Any, TypeVar

T = TypeVar("T")
SCALARS = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean"}


def declare_functions(functions: list[Any]) -> str:
    """Return the namespace `functions`. Each of them has the form of a chat tool's `function`."""
    declarations = []
    for function in functions:
        lines = (_get(function, "description", str) or "").replace("\r\n", "\n").split("\n")
        comment = "".join(f"// {line}\n" for line in (lines if lines[-1] else lines[:-1]))
        parameters = function.get("parameters")
        argument = "" if parameters is None else f"_: {_type(parameters, '')}"
        declarations.append(f"{comment}type {function['name']} = ({argument}) => any;\n\n")
    return f"namespace functions {{\n\n{''.join(declarations)}}} // namespace functions"


def _get(schema: object, keyword: str, kind: type[T]) -> T | None:
    value = schema.get(keyword) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else None


def _strings(schema: object, keyword: str) -> list[str]:
    return [each for each in _get(schema, keyword, list) or () if isinstance(each, str)]


def _type(schema: Any, indent: str) -> str:
    if (variants := _get(schema, "oneOf", list)) is not None:
        return "".join(_variant(each, indent, _get(each, "description", str), quotes_enums=True) for each in variants)
    if names := _strings(schema, "type"):
        return " | ".join("number" if name == "integer" else name for name in names)
    kind = _get(schema, "type", str) or ""
    if kind == "object":
        return _object(schema, indent)
    if kind == "array":
        return f"{_type(schema['items'], indent)}[]" if "items" in schema else "Array<any>"
    if kind == "string" and (choices := _strings(schema, "enum")):
        return " | ".join(f'"{choice}"' for choice in choices)
    return SCALARS.get(kind, "any")


def _nullable_type(schema: object, indent: str) -> str:
    text = _type(schema, indent)
    return f"{text} | null" if _get(schema, "nullable", bool) and "null" not in text else text


def _object(schema: object, indent: str) -> str:
    required, properties = set(_strings(schema, "required")), _get(schema, "properties", dict) or {}
    members = [_member(name + "?" * (name not in required), each, indent) for name, each in properties.items()]
    return f"{_comments(indent, _get(schema, 'description', str))}{{\n{''.join(members)}{indent}}}"


def _member(name: str, schema: Any, indent: str) -> str:
    """Declare one property, below its comments."""
    title, description = _get(schema, "title", str), _get(schema, "description", str)
    heading = "" if title is None else f"{_comments(indent, title)}{indent}//\n"
    examples = ""
    if _get(schema, "examples", list):
        examples = _comments(indent, "Examples:", *(f'- "{example}"' for example in _strings(schema, "examples")))
    default, variants = _default(schema), _get(schema, "oneOf", list)
    if variants is None:
        line = f"{indent}{name}: {_nullable_type(schema, indent + '    ')},{f' // {default}' if default else ''}\n"
        return heading + _comments(indent, description) + examples + line
    notes = [_get(variant, "description", str) for variant in variants]
    above = None if notes[:1] == [description] else description
    notes = [
        None if note == description or (index == 0 and above is not None) else note for index, note in enumerate(notes)
    ]
    union = "".join(_variant(variant, indent, note) for variant, note in zip(variants, notes, strict=True))
    return f"{heading}{examples}{_comments(indent, above, default)}{indent}{name}:{union}\n{indent},\n"


def _variant(schema: object, indent: str, note: str | None, *, quotes_enums: bool = False) -> str:
    """Write one alternative of a union, on a line of its own."""
    remarks = [remark for remark in (note, _default(schema, quotes_enums=quotes_enums)) if remark is not None]
    return f"\n{indent} | {_nullable_type(schema, indent + '   ')}{' // ' * bool(remarks)}{' '.join(remarks)}"


def _default(schema: object, *, quotes_enums: bool = False) -> str | None:
    if not isinstance(schema, dict) or "default" not in schema:
        return None
    value, is_enum = schema["default"], bool(_get(schema, "enum", list))
    if not isinstance(value, str) or (is_enum and quotes_enums):
        return f"default: {json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"
    return f"default: {value}" if is_enum else f'default: "{value}"'


def _comments(indent: str, *texts: str | None) -> str:
    return "".join(f"{indent}// {text}\n" for text in texts if text is not None)
