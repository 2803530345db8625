"""Validates an object in a request as the class that its `type` names."""

from collections.abc import Callable, Mapping
from typing import Any, get_args

from pydantic import BaseModel, GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from relight.server.encoding import Json
from relight.server.field_rules import refuse_field
from relight.server.once_log import quoted


class ByType:
    """Annotates a model or a union of models, each of which declares `type` as a `Literal`.

    `refused` gives the reason for each type that the protocol has and the server cannot serve. `untyped` names the type
    of an object that has none. Unlike a plain union, this tries one class, so an error or a notice is that class's.
    """

    def __init__(self, refused: Mapping[str, str] | None = None, untyped: Callable[[Json], str] | None = None) -> None:
        self._refused = refused or {}
        self._untyped = untyped

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        models: dict[str, type[BaseModel]] = {
            kind: model
            for model in get_args(union) or [union]
            for kind in get_args(model.model_fields["type"].annotation)
        }

        def validate(data: object, _: object) -> object:
            if not isinstance(data, dict):
                refuse_field((), "Input should be an object")
            kind = data.get("type")
            if kind is None and self._untyped:
                kind = self._untyped(data)
            if not isinstance(kind, str):
                refuse_field(("type",), "Input should be a string that names the object's type")
            if kind in self._refused:
                refuse_field(("type",), f"{quoted(kind)} is not supported, because {self._refused[kind]}")
            if kind not in models:
                refuse_field(("type",), f"{quoted(kind)} is unknown; the types here are {', '.join(models)}")
            return models[kind].model_validate(data)

        return core_schema.no_info_wrap_validator_function(validate, handler(union))
