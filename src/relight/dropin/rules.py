"""The rules by which an option of vLLM's or DistServe's is honoured, noticed or refused.

`dropin/table.py` gives each option its rule. A rule gets the option's name as the user spelled it, and its value.
"""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from relight.core import checks
from relight.core.declared import Option
from relight.core.errors import StartupError

DTYPE_SYNONYMS = {"half": "float16", "float": "float32"}


class Rule(Protocol):
    def apply(self, translation: "Translation", name: str, value: Any) -> None: ...


class Row(NamedTuple):
    """One option of the table. Its `type` says how the flag is parsed, and `object` stands for JSON or a shorthand."""

    type: type
    rule: Rule
    default: object = None


class Translation:
    """Collects Relight's own options, and the notices, while the rules are applied."""

    def __init__(self, table: Mapping[str, Row], declared: Iterable[Option]) -> None:
        self.options: dict[str, Any] = {}
        self.declared = {option.name: option for option in declared}
        self.set_by: dict[str, str] = {}  # for each of `options`, the name under which it was given
        self._table = table
        self._without_effect: dict[str, list[str]] = {}  # names, by the reason

    def add(self, option: str, name: str, value: object) -> None:
        """Apply the rule of `option`, which the user gave as `name`. Without a rule, it is Relight's own."""
        row = self._table.get(option)
        (row.rule if row else Sets(option)).apply(self, name, value)

    def set(self, option: str, name: str, value: object) -> None:
        self.options[option], self.set_by[option] = value, name

    def notice(self, name: str, why: str) -> None:
        self._without_effect.setdefault(why, []).append(name)

    @property
    def notices(self) -> list[str]:
        """Return one line for each reason, which names all the options that it concerns."""
        lines = []
        for why, names in self._without_effect.items():
            verdict = "has no effect and is" if len(names) == 1 else "have no effect and are"
            lines.append(f"{listed(names)} {verdict} safe to drop: {why}")
        return lines


def listed(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


@dataclass(frozen=True)
class Satisfied:
    """The option asks for what Relight does anyway."""

    def apply(self, translation: Translation, name: str, value: Any) -> None:
        """Leave the options as they are."""


@dataclass(frozen=True)
class Notice:
    """Any value is accepted, and the log says why it has no effect."""

    why: str

    def apply(self, translation: Translation, name: str, value: Any) -> None:
        translation.notice(name, self.why)


@dataclass(frozen=True)
class Refused:
    """The option asks for something that Relight lacks, unless its value is empty or one of `neutral`."""

    why: str
    neutral: tuple[object, ...] = ()

    def apply(self, translation: Translation, name: str, value: Any) -> None:
        is_empty = isinstance(value, str | list | tuple | set | Mapping) and not value
        if not is_empty and value not in self.neutral:
            raise StartupError(f"{name} cannot be {reprlib.repr(value)}: {self.why}")


@dataclass(frozen=True)
class Sets:
    """The option is another name for Relight's `option`. `convert` gets the name and the value."""

    option: str
    convert: Callable[[str, Any], object] | None = None

    def apply(self, translation: Translation, name: str, value: Any) -> None:
        if self.convert:
            value = self.convert(name, value)
        if self.option in translation.options and (earlier := translation.options[self.option]) != value:
            raise StartupError(
                f"{translation.set_by[self.option]} is {earlier!r}, but {name} is {value!r}; "
                f"it is another name for {self.option}, so give one of them"
            )
        translation.set(self.option, name, value)


@dataclass(frozen=True)
class SameAs:
    """The option is another name for `option`, and follows that one's rule."""

    option: str

    def apply(self, translation: Translation, name: str, value: Any) -> None:
        translation.add(self.option, name, value)


@dataclass(frozen=True)
class Implies:
    """The option gives Relight's `option` this value. A given `auto` or False yields to it, as a default does."""

    option: str
    value: object

    def apply(self, translation: Translation, name: str, value: Any) -> None:
        earlier = translation.options.get(self.option, "auto")
        if DTYPE_SYNONYMS.get(str(earlier), earlier) not in ("auto", False, self.value):
            raise StartupError(
                f"{name} is another way to say {self.option} {self.value!r}, but "
                f"{translation.set_by[self.option]} is {earlier!r}; give one of them"
            )
        translation.set(self.option, name, self.value)


@dataclass(frozen=True)
class Lowers:
    """The option is a second limit on what Relight's `option` limits, so the lower one counts."""

    option: str

    def apply(self, translation: Translation, name: str, value: Any) -> None:
        limit = checks.integer(name, value, 1)
        earlier = checks.integer(self.option, translation.options.get(self.option, limit), 1)
        translation.set(self.option, name, min(earlier, limit))


@dataclass(frozen=True)
class Overrides:
    """The option is this key of `hf_overrides`."""

    key: str

    def apply(self, translation: Translation, name: str, value: Any) -> None:
        overrides = checks.json_object("hf_overrides", translation.options.get("hf_overrides", {}))
        if overrides.setdefault(self.key, value) != value:
            raise StartupError(f"{name} is given both by itself and in hf_overrides, and they differ; give one")
        translation.set("hf_overrides", name, overrides)


@dataclass(frozen=True)
class SetsKey:
    """The option is the one `key` that Relight's JSON `option` has."""

    option: str
    key: str

    def apply(self, translation: Translation, name: str, value: Any) -> None:
        translation.set(self.option, name, {self.key: value})


@dataclass(frozen=True)
class OneOf:
    """Relight's `option` has fewer choices than vLLM's. Any other is refused, with `advice`."""

    option: str
    advice: str

    def apply(self, translation: Translation, name: str, value: Any) -> None:
        choices = translation.declared[self.option].choices
        if value not in choices:
            raise StartupError(
                f"{name} cannot be {reprlib.repr(value)}: Relight has {listed([*choices])}; {self.advice}"
            )
        Sets(self.option).apply(translation, name, value)


@dataclass(frozen=True)
class ByValue:
    """Some values have rules of their own."""

    cases: Mapping[Any, Rule]
    otherwise: Rule

    def apply(self, translation: Translation, name: str, value: Any) -> None:
        matching = (rule for case, rule in self.cases.items() if case == value)  # The value may be unhashable.
        next(matching, self.otherwise).apply(translation, name, value)


@dataclass(frozen=True)
class ByKey:
    """The option is a JSON object, whose keys have rules. Without `otherwise`, a key that has none is a mistake.

    The rules are applied in the order of `keys`. `expand` turns a shorthand into the object that it stands for.
    """

    keys: Mapping[str, Rule]
    otherwise: Rule | None = None
    expand: Callable[[Any], object] | None = None

    def apply(self, translation: Translation, name: str, value: Any) -> None:
        if self.expand:
            value = self.expand(value)
        config = value if isinstance(value, Mapping) else checks.json_object(name, value)
        given = {key: each for key, each in config.items() if each is not None}
        for key, rule in self.keys.items():
            if key in given:
                rule.apply(translation, f"{name}.{key}", given.pop(key))
        for key, each in given.items():
            if self.otherwise is None:
                raise StartupError(f"{name} has {key!r}, which nothing would use")
            self.otherwise.apply(translation, f"{name}.{key}", each)


def noticed(why: str, /, **types: type) -> dict[str, Row]:
    """Make the rows of options that have no effect, from their types."""
    return {name: Row(kind, Notice(why)) for name, kind in types.items()}


def refused(why: str, /, **defaults: object) -> dict[str, Row]:
    """Make the rows of options that can only have vLLM's default. A type stands for a default of None."""
    rows = {}
    for name, default in defaults.items():
        if isinstance(default, type):
            rows[name] = Row(default, Refused(why))
        else:
            rows[name] = Row(type(default), Refused(why, (default,)), default)
    return rows


def each(names: str, rule: Rule) -> dict[str, Rule]:
    """Give one rule to several values, keys or variables, which spaces separate."""
    return dict.fromkeys(names.split(), rule)
