"""The classes into which each request field is put, and the walk that makes a request for each field."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field


@dataclass
class Honoured:
    """With `value`, the translated request differs. Both requests also have the fields in `beside`."""

    value: object
    beside: dict = field(default_factory=dict)
    replaces: str | None = None  # This field of the sample cannot stand beside it.


@dataclass
class HonouredByRoute:
    """With `value`, a server's reply differs and has this `status`. It is for fields that a route reads itself."""

    value: object
    beside: dict = field(default_factory=dict)
    status: int = 200


@dataclass
class Harmless:
    """`value` is accepted in silence, and no route sees it, unless the body has it `declared` for another route."""

    value: object
    declared: bool = False


@dataclass
class Refused:
    """`value` is refused by name. Null and the `neutral` values are harmless."""

    value: object
    neutral: tuple = ()


@dataclass
class Noticed:
    """`value` is accepted, and the log says once that it has no effect. Null and the `neutral` values are harmless."""

    value: object
    neutral: tuple = ()


class Tag:
    """The field says which kind of object this is, so an unknown value is refused or reaches the chat template."""


@dataclass
class Shape:
    """An object in a request: a valid `sample` of it, and the class of each of its fields.

    It stands for the SDKs' types whose `type` and `role` are those of the sample, or are among `also`.
    """

    sample: dict
    fields: dict
    also: tuple = ()


class Holds:
    """The field holds an object of one of these shapes, or with `many` a list of them, followed by those in `then`.

    The field needs the fields in `beside`. `vllm` names vLLM's classes for the object. A kind of object that an SDK
    has, and that no shape stands for, must be refused, unless the field is `enumerated`: then
    `tests/server/test_history_items.py` tries each of its kinds with each of their fields.
    """

    def __init__(self, *shapes, many=False, then=(), beside=None, vllm=(), enumerated=False):
        self.shapes = shapes
        self.many = many
        self.then = then
        self.beside = beside or {}
        self.vllm = vllm
        self.enumerated = enumerated


@dataclass
class Place:
    """A position in a route's request. `request` puts an object there, and returns the whole body."""

    route: str
    path: str
    holds: Holds
    request: Callable[[dict], dict]

    def inner(self, shape, name) -> "Place":
        holds = shape.fields[name]

        def request(given):
            return self.request(shape.sample | holds.beside | {name: [given, *holds.then] if holds.many else given})

        return Place(self.route, self.path_of(shape, name), holds, request)

    def path_of(self, shape, name):
        kind = f"<{shape.sample['type']}>" if len(self.holds.shapes) > 1 else ""
        return f"{self.path}{kind}.{name}".removeprefix(".")


@dataclass
class Case:
    """One field of one shape."""

    place: Place
    shape: Shape
    name: str

    def __str__(self):
        return f"{self.place.route} {self.place.path_of(self.shape, self.name)}"

    @property
    def verdict(self):
        return self.shape.fields[self.name]

    def baseline(self):
        """Make the request to which the field is added."""
        return self.place.request(self.shape.sample | getattr(self.verdict, "beside", {}))

    def request(self, value):
        given = self.shape.sample | getattr(self.verdict, "beside", {}) | {self.name: value}
        given.pop(getattr(self.verdict, "replaces", None), None)
        return self.place.request(given)


def cases(place) -> Iterator[Case]:
    for shape in place.holds.shapes:
        for name, verdict in shape.fields.items():
            if isinstance(verdict, Holds):
                yield from cases(place.inner(shape, name))
            else:
                yield Case(place, shape, name)
