"""A tool that a model may call, and one call of it."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

Schema = dict[str, Any]

PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
# These keywords say nothing about which values are valid.
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$defs", "definitions"}
MAX_ALTERNATIVES = 256  # that are looked at in one parameter's schema, whose references may form a cycle


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object

    @property
    def values(self) -> dict[str, Any]:
        values: dict[str, Any] = json.loads(self.arguments)
        return values


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool

    @cached_property
    def schema(self) -> Schema:
        """The schema of the arguments. A plain list of parameters is taken to be complete, so none is made up."""
        schema, declared = self.parameters | {"type": "object"}, self.parameters.get("properties")
        if schema.keys() <= PLAIN_KEYWORDS and isinstance(declared, dict):
            required = schema.get("required", [])
            if isinstance(required, list) and all(isinstance(name, str) and name in declared for name in required):
                return schema | {"additionalProperties": False}
        return schema

    def alternatives(self, schema: object) -> list[Schema]:
        """Split a part of the tool's schema at its references, unions and lists of types."""
        pending, found = [schema], list[Schema]()
        for _ in range(MAX_ALTERNATIVES):
            if not pending:
                return found
            match pending.pop(0):
                case {"$ref": str(reference), **rest} if reference.startswith("#"):
                    pending.append(self._look_up(reference) | rest)
                case {"allOf": [dict(only)], **rest}:
                    pending.append(only | rest)
                case {"anyOf": list(parts), **rest} | {"oneOf": list(parts), **rest}:
                    pending += [rest | part if isinstance(part, dict) else rest for part in parts]
                case {"type": list(types), **rest}:
                    pending += [rest | {"type": each} for each in types]
                case other:
                    found.append(other if isinstance(other, dict) else {})
        return [schema if isinstance(schema, dict) else {}]

    def standalone(self, schema: Schema) -> Schema:
        """Return a part of the tool's schema as a schema of its own, in which its references still resolve."""
        if '"$ref"' not in json.dumps(schema):
            return schema
        moved = json.dumps([schema, self.parameters]).replace('"$ref": "#', '"$ref": "#/$defs/tool')
        part, whole = json.loads(moved)
        return {**part, "$defs": {"tool": whole}}

    def _look_up(self, reference: str) -> Schema:
        found: object = self.parameters
        for name in reference.split("/")[1:]:
            found = found.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return {key: value for key, value in found.items() if key != "$defs"} if isinstance(found, dict) else {}


def properties_of(schema: Schema) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_of(schema: Schema) -> list[str]:
    required = schema.get("required")
    return [name for name in required if isinstance(name, str)] if isinstance(required, list) else []
