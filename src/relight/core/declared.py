"""An option is declared once, as a field. Its flag, its checks and its row in the docs follow from that."""

import dataclasses
import types
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from relight.core import checks
from relight.core.errors import InvalidRequestError, StartupError


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def option(default: Any, help: str, *, minimum: int = 1) -> Any:
    """Declare a dataclass field that is also a flag.

    `help` is shown by itself in `--help`, so it must not refer to the option before or after it. `minimum` is the
    smallest value of an integer option; that of a float is always 0.
    """
    return dataclasses.field(default=default, metadata={"help": help, "minimum": minimum})


@dataclass(frozen=True)
class Option:
    """One field of an options class, as the command line, the checks and the docs see it."""

    name: str
    type: type
    choices: tuple[Any, ...]
    default: Any
    help: str
    minimum: int

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    def checked(self, value: object) -> object:
        """Return `value` as a plain Python value, or raise an `InvalidRequestError` if this option cannot have it."""
        if value is None and self.default is None:
            return None
        if self.choices:
            if type(value) is not self.type or value not in self.choices:
                checks.refuse(self.name, "one of " + ", ".join(map(str, self.choices)), value)
        elif self.type is int:
            return checks.integer(self.name, value, self.minimum)
        elif self.type is float:
            return checks.number(self.name, value, 0)
        elif self.type is bool:
            return checks.flag(self.name, value)
        elif self.type is str:
            return checks.text(self.name, value)
        elif self.type is list:
            return [checks.text(self.name, item) for item in checks.items(self.name, value)]
        elif self.type is dict:
            return checks.json_object(self.name, value)
        return value


def declared_options(owner: type) -> Iterator[Option]:
    """Yield the fields of the dataclass `owner` that were declared with `option`."""
    for field in dataclasses.fields(owner):
        if not field.metadata:
            continue
        kind: Any = field.type
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            kind = typing.get_args(kind)[0]
        choices = typing.get_args(kind) if typing.get_origin(kind) is Literal else ()
        kind = type(choices[0]) if choices else typing.get_origin(kind) or kind
        yield Option(field.name, kind, choices, field.default, **field.metadata)


def check_options(options: object) -> None:
    """Refuse a bad value of any declared option, and make the others plain Python values."""
    try:
        for declared in declared_options(type(options)):
            object.__setattr__(options, declared.name, declared.checked(getattr(options, declared.name)))
    except InvalidRequestError as error:
        raise StartupError(str(error)) from None
