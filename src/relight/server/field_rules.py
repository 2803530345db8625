"""Decides what happens to a request field that its body does not read.

Each field that OpenAI, Anthropic or vLLM defines has a rule, so that none is ignored by accident. A field with no rule
is unknown, and is logged once. docs/request-fields.md lists the rules for users.
"""

import json
import logging
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias, TypeVar

from pydantic import ValidationError
from pydantic_core import PydanticCustomError

from relight.core.errors import InvalidRequestError
from relight.server.once_log import OnceLog, quoted

T = TypeVar("T")

logger = logging.getLogger(__name__)

# The logs are separate, so that a flood of unknown names cannot hide a notice.
unknown_fields = OnceLog(logger, "unknown request fields")
notices = OnceLog(logger, "notices about request fields")


@dataclass(frozen=True)
class Harmless:
    """The field cannot change a reply of this server, so it is accepted with any value."""


@dataclass(frozen=True)
class Refused:
    """The field would change the reply and is not built, so only the `neutral` values are accepted."""

    reason: str
    neutral: tuple[object, ...] = ()


@dataclass(frozen=True)
class Noticed:
    """The field is not built, but clients send it by default, so it is accepted and its `consequence` is logged."""

    consequence: str
    neutral: tuple[object, ...] = ()


# A field that holds an object may have a rule for each of that object's fields.
Rules: TypeAlias = "dict[str, Harmless | Refused | Noticed | Rules]"
Location: TypeAlias = tuple[str | int, ...]


def harmless(*names: str) -> Rules:
    return dict.fromkeys(names, Harmless())


def apply_rules(
    given: Mapping[str, Any], read: Container[str], rules: Rules, prefix: str, location: Location = ()
) -> None:
    """Refuse, log or pass over each field of an object that is not among those that are `read`.

    `prefix` names the object in the log. `location` is its path from the value that pydantic is validating.
    """
    for name, value in given.items():
        if value is None or name in read:
            continue
        match rules.get(name):
            case None if not unknown_fields.is_full:
                unknown_fields.warn(f"the request field {quoted(prefix + name)} is unknown to its route, and not read")
            case Noticed(consequence, neutral) if value not in neutral:
                notices.warn(f"the request field '{prefix}{name}' has no effect: {consequence}")
            case Refused(reason, neutral) if value not in neutral:
                alternative = f", or set it to {json.dumps(neutral[0])}" if neutral else ""
                refuse_field((*location, name), f"not supported, because {reason}; leave it out{alternative}")
            case dict(inner_rules):
                if not isinstance(value, dict):
                    refuse_field((*location, name), "Input should be an object")
                apply_rules(value, (), inner_rules, f"{prefix}{name}.", (*location, name))


def agreed_value(spellings: Mapping[str, T | None]) -> T | None:
    """Return the value of a field that has several names, and refuse a request in which those differ."""
    given = [(name, value) for name, value in spellings.items() if value is not None]
    if not given:
        return None
    (name, value), *others = given
    for other, other_value in others:
        if other_value != value:
            raise InvalidRequestError(f"{other} is another name for {name}, and they differ; give one", other)
    return value


def refuse_field(location: Location, message: str) -> NoReturn:
    """Raise an error to which pydantic prepends the path of the value that it is validating."""
    problem = PydanticCustomError("refused_field", "{message}", {"message": message})
    raise ValidationError.from_exception_data("request", [{"type": problem, "loc": location, "input": None}])
