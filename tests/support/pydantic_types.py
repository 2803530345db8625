"""Varied types, for the schemas that pydantic writes of them."""

import datetime
import enum
import ipaddress
import pathlib
import re
import uuid
from collections import deque
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Literal, NamedTuple, NotRequired

import pydantic
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, TypeAdapter, create_model
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict


class Color(enum.Enum):
    RED = "red"
    GREEN = "green"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog", "puppy"]
    name: str


class Circle(BaseModel):
    shape: Literal["circle"] = "circle"  # with a default, the schema does not require the tag
    radius: float = 1


class Square(BaseModel):
    shape: Literal["square"] = "square"
    side: float = 1


class BlackCat(Cat):
    color: Literal["black"]


class WhiteCat(Cat):
    color: Literal["white"]


class Leaf(BaseModel):
    node: Literal["leaf"]


class Branch(BaseModel):
    node: Literal["branch"]
    child: Annotated["Leaf | Branch", Field(discriminator="node", description="What grows from it")]


class Folder(BaseModel):
    name: str
    folders: list["Folder"] = Field([], max_length=2)
    parent: "Folder | None" = None


class Position(NamedTuple):
    line: int
    column: int = 0


class Movie(TypedDict):
    title: str
    year: NotRequired[int]


@dataclass
class Interval:
    start: float
    color: Color = Color.RED


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    not_: bool = Field(alias="not")  # properties that are named like keywords
    pattern: str = Field(deprecated=True, examples=["a"], json_schema_extra={"x-order": 1})
    reference: int = Field(alias="$ref")


class Lookahead(BaseModel):
    model_config = ConfigDict(regex_engine="python-re")
    user: str = Field(pattern=r"^(?!admin$)(?!\.)[a-z.]{1,8}$")


class WithDecimalPatterns(GenerateJsonSchema):
    """Gives a `Decimal` string a pattern. Without one, the schema allows any string."""

    def get_decimal_pattern(self, schema):
        return self.build_decimal_pattern(schema)


def fields(**types):
    return create_model("Fields", **{name: (each, ...) for name, each in types.items()})


def constrained(base, **constraints):
    return Annotated[base, Field(**constraints)]


Cats = constrained(BlackCat | WhiteCat, discriminator="color")

TYPES = {
    "scalars": fields(text=str, count=int, share=float, flag=bool, nothing=None),
    "optional": fields(a=int | None, b=Cat | None, c=list[str] | None),
    "enums": fields(color=Color, level=Level, mixed=Literal["a", 1, True, None], only=Literal["x"]),
    "union": int | str | list[float] | Cat,
    "discriminated_union": constrained(Cat | Dog, discriminator="kind"),
    "tags_with_defaults": list[constrained(Circle | Square, discriminator="shape")],
    "nested_discriminators": constrained(Cats | Dog, discriminator="kind"),
    "recursive_union": Branch,
    "recursion": Folder,
    "dict": dict[str, list[int]],
    "dict_with_enum_keys": dict[Color, int],
    "dict_with_literal_keys": dict[Literal["a", "b"], Cat],
    "dict_with_key_lengths": dict[constrained(str, min_length=1, max_length=3), bool],
    "dict_with_key_pattern": dict[Annotated[str, StringConstraints(pattern=r"^k\d$")], int],
    "dict_with_uuid_keys": dict[uuid.UUID, None],
    "dict_with_date_keys": dict[datetime.date, bool],
    "dict_with_sizes": constrained(dict[str, int], min_length=1, max_length=2),
    "tuples": fields(pair=tuple[int, str], many=tuple[bool, ...], empty=tuple[()], named=Position),
    "set_of_enum": set[Color],
    "set_of_literals": constrained(frozenset[Literal[1, 2, 3, 4]], min_length=2, max_length=3),
    "sets": fields(colors=set[Color], flags=set[bool]),
    "set_with_sizes": constrained(set[constrained(int, ge=1, le=6)], min_length=3),
    "lists": fields(few=constrained(list[int], min_length=1, max_length=3), grid=list[list[bool]], queue=deque[int]),
    "typed_dict_and_dataclass": fields(movie=Movie, interval=Interval),
    "keyword_names": Closed,
    "dates": fields(day=datetime.date, at=datetime.datetime, aware=pydantic.AwareDatetime),
    "times": fields(time=datetime.time, span=datetime.timedelta),
    "uuids": fields(any=uuid.UUID, first=pydantic.UUID1, fourth=pydantic.UUID4),
    "urls": fields(any=pydantic.AnyUrl, long=Annotated[pydantic.AnyUrl, pydantic.UrlConstraints(max_length=2083)]),
    "addresses": fields(v4=ipaddress.IPv4Address, v6=ipaddress.IPv6Address, any=pydantic.IPvAnyAddress),
    "networks": fields(v4=ipaddress.IPv4Network, any=pydantic.IPvAnyNetwork, card=ipaddress.IPv6Interface),
    "other_formats": fields(path=pathlib.Path, secret=pydantic.SecretStr, data=bytes, regex=re.Pattern),
    "encodings": fields(data=pydantic.Base64Bytes, share=Fraction),
    "decimal": Decimal,
    "money": constrained(Decimal, max_digits=6, decimal_places=2),
    "bounded_numbers": fields(a=pydantic.PositiveInt, b=pydantic.NegativeFloat, c=constrained(float, gt=0, lt=0.5)),
    "big_bounds": fields(signed=constrained(int, ge=-(2**63), lt=2**63), unsigned=constrained(int, ge=0, lt=2**128)),
    "multiples": fields(even=constrained(int, multiple_of=2), half=constrained(float, multiple_of=0.5, ge=0, le=50)),
    "patterns": fields(code=constrained(str, pattern=r"^[A-Z]{2}-\d{3}$"), inside=constrained(str, pattern="[:,]")),
    "lookahead": Lookahead,
}
ADAPTERS = {f"pydantic_{name}": TypeAdapter(each) for name, each in TYPES.items()}
SCHEMAS = {name: adapter.json_schema(schema_generator=WithDecimalPatterns) for name, adapter in ADAPTERS.items()}
