"""A tool that a model may call, and one call of it."""

import json
import re
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from relight.text.json_pointer import follow_pointer

Schema = dict[str, Any]

PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
MAX_KEYWORDS = 1000  # that are looked at in one parameter's schema, whose references may form a cycle
REFERENCE = re.compile(r'"\$ref": ("#(?:[^"\\]|\\.)*")')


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
        """Split a part of the tool's schema at its references, unions and lists of types.

        A schema that no value satisfies has none.
        """
        pending, found, num_keywords = deque([schema]), list[Schema](), 0
        while pending:
            num_keywords += len(pending) + (len(pending[0]) if isinstance(pending[0], dict) else 0)
            if num_keywords > MAX_KEYWORDS:
                return [schema if isinstance(schema, dict) else {}]
            match pending.popleft():
                case False:
                    continue
                case {"not": True | dict() as excluded} if excluded in (True, {}):
                    continue
                case {"$ref": str(reference), **rest} if (target := self._look_up(reference)) is not None:
                    pending.append(target | rest)
                case {"allOf": [dict(only)], **rest}:
                    pending.append(only | rest)
                case {"anyOf": list(parts), **rest} | {"oneOf": list(parts), **rest}:
                    pending += [rest | part if isinstance(part, dict) else part for part in parts[:MAX_KEYWORDS]]
                case {"type": list(types), **rest}:
                    pending += [rest | {"type": each} for each in types[:MAX_KEYWORDS]]
                case other:
                    found.append(other if isinstance(other, dict) else {})
        return found

    def standalone(self, schema: Schema, max_chars: int) -> Schema:
        """Return a part of the tool's schema with the definitions that it needs, or with about `max_chars` of them."""
        names: dict[str, str] = {}
        parts = [schema]

        def renamed(match: re.Match[str]) -> str:
            if match[1] not in names:
                if (target := self._look_up(json.loads(match[1]))) is None:
                    return match[0]
                names[match[1]] = f'"$ref": "#/$defs/{len(parts)}"'
                parts.append(target)
            return names[match[1]]

        texts = []
        for part in parts:  # which grows
            texts.append(REFERENCE.sub(renamed, json.dumps(part)))
            if (max_chars := max_chars - len(texts[-1])) < 0:
                break
        own, *definitions = map(json.loads, texts)
        return {**own, "$defs": {str(n): each for n, each in enumerate(definitions, 1)}} if definitions else schema

    def _look_up(self, reference: str) -> Schema | None:
        if not reference.startswith("#"):
            return None
        try:
            found = follow_pointer(self.parameters, reference[1:], max_items=MAX_KEYWORDS)
        except LookupError:
            return None
        if not isinstance(found, dict) or len(found) > MAX_KEYWORDS:
            return None
        return {key: value for key, value in found.items() if key not in ("$defs", "definitions")}


def properties_of(schema: Schema) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_of(schema: Schema) -> list[str]:
    required = schema.get("required")
    return [name for name in required if isinstance(name, str)] if isinstance(required, list) else []
