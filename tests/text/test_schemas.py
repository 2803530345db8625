"""Schemas are rewritten into what llguidance enforces, so that every reply satisfies the original."""

import itertools
import json
import re
import time

import pytest

from relight import StructuredOutputsParams
from relight.core.grammar import compile_grammar, problem
from relight.text.grammar.json_schema import formats
from relight.text.grammar.json_schema.rewrite import SchemaError
from relight.text.grammar.schemas import prepare_schema
from relight.text.grammar.source import Source, translate
from tests.support.samplings import vocabulary_of
from tests.support.schemas import closed
from tests.support.walks import Walker
from tests.support.written_schemas import WRITTEN, check_reply

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


@pytest.fixture(scope="module")
def walker(tiny):
    return Walker(vocabulary_of(tiny))


def as_answer(schema):
    return translate(Source(StructuredOutputsParams(json=schema)), frozenset())


def as_tool(schema, **settings):
    return translate(Source(None, f"start: %json {json.dumps(prepare_schema(schema, **settings))}"), frozenset())


def accepted(walker, grammar, values):
    return [value for value in values if walker.accepts(grammar, json.dumps(value, ensure_ascii=False))]


def string(**keywords):
    return STRING | keywords


def set_of(items, **keywords):
    return {"type": "array", "items": items, "uniqueItems": True} | keywords


@pytest.mark.parametrize("count", [5, pytest.param(200, marks=pytest.mark.slow)])
def test_random_replies_to_100_schemas_of_pydantic_and_zod_validate(walker, count):
    assert len(WRITTEN) == 100
    for name, schema in WRITTEN.items():
        print(name)
        for reply in walker.replies(as_answer(schema), count):
            check_reply(reply, schema, name)
        assert not problem(compile_grammar(walker.tokens, as_tool(schema, strict=False)))


@pytest.mark.parametrize("count", [3, pytest.param(300, marks=pytest.mark.slow)])
def test_random_strings_of_each_format_validate(walker, count):
    for name in formats.FORMATS | formats.NARROW_FORMATS:
        for reply in walker.replies(as_answer(string(format=name)), count):
            check_reply(reply, string(format=name))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (string(format="date"), ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29", "0000-01-01"]),
        (string(format="email"), ["jo.o'neil+x@mail.example.co.uk"], ["a@b", "a..b@c.de", "a" * 65 + "@b.cd"]),
        (string(format="uri"), ["https://u@a.bc:80/d?e=%20#f", "mailto:a@b.c", "file:///a"], ["a", "http://a:99999"]),
        (string(format="ipvanynetwork"), ["10.1.128.0/17", "2001:db8::/32"], ["10.0.0.1/8", "2001:db8::/16"]),
        (string(format="regex"), [r"^(\d{3}|[a-z]+)?$"], ["(", "a**"]),
        (string(format="made-up"), ["anything"], [1]),
        (string(pattern="(?i)^[[:alpha:]]b$"), ["aB"], ["1b"]),
        ({"type": "integer", "minimum": 0, "exclusiveMaximum": 2**64}, [0, 2**62], [-1, 2**64]),
        ({"type": "integer", "minimum": 2**60 + 1}, [2**61], [2**60]),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, [0.001, 0.25, 0.5], [0, 0.0, 0.6]),
        ({"type": "number", "minimum": -0.5, "exclusiveMaximum": 0}, [-0.25], [0, -0.0]),
        ({"type": "number", "minimum": 1, "exclusiveMinimum": True}, [1.5], [1]),
        (set_of({"enum": ["a", 1, 1.0, True]}), [[], [True, 1, "a"]], [["a", "a"], [1, 1]]),
        (set_of({"enum": list(range(7))}), [[0, 3, 6], list(range(7))], [[3, 3]]),
        (set_of({"type": "boolean"}, type=["array", "null"]), [None, [True, False]], [[True, True]]),
        (
            {"propertyNames": {"maxLength": 2}, "properties": {"a": INTEGER, "long": {}}},
            [{"a": 1, "bc": 2}],
            [{"long": 1}],
        ),
        ({"oneOf": [closed(a=STRING), closed(b=STRING)]}, [{"a": ""}, {"b": ""}], [{}]),
        (
            {"type": "object", "required": ["k"], "oneOf": [{"properties": {"k": {"const": each}}} for each in (1, 2)]},
            [{"k": 2}],
            [{"k": 3}, {}],
        ),
        (string(**{"not": {"type": "null"}}), ["a"], [None]),
        ({"properties": {"a": {"$ref": "#/$defs/no"}}, "$defs": {"no": {"not": {}}}}, [{}], [{"a": 1}]),
        ({"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": INTEGER, "unused": {"if": {}}}}, [1], ["a"]),
        ({"$id": "urn:a", "items": {"$ref": "#n"}, "$defs": {"a": {"$anchor": "n"} | INTEGER}}, [[1]], [["a"]]),
        ({"type": "array", "items": {"type": "array", "$ref": "#"}}, [[[]]], [[1]]),
        ({"oneOf": [{"const": each} for each in range(1000)]}, [999], [1000]),
        ({"$id": "Node", "type": "array", "items": {"$ref": "Node"}}, [[[], [[]]]], [[1]]),
        ({"oneOf": [INTEGER, {"type": "number"}], "x-guidance": {"coerce_one_of": True}}, [1], ["a"]),
    ],
)
def test_the_usual_values_stay_and_the_wrong_ones_go(walker, schema, good, bad):
    assert accepted(walker, as_answer(schema), good + bad) == good


def test_no_number_outside_its_bounds_is_allowed(walker):
    numbers = [-1.5, -1, -0.25, 0, 0.25, 1, 1.5]
    for (low, high), (lower, upper) in itertools.product(
        itertools.combinations(numbers, 2), [("minimum", "exclusiveMaximum"), ("exclusiveMinimum", "maximum")]
    ):
        inside = [each for each in numbers if low <= each <= high and each != (high if lower == "minimum" else low)]
        assert accepted(walker, as_answer({"type": "number", lower: low, upper: high}), numbers) == inside


@pytest.mark.parametrize(
    ("part", "keyword", "value"),
    [
        (string(pattern=r"^(a)\1$"), "pattern", "b"),
        (string(pattern="("), "pattern", "b"),
        (string(pattern=r"\p{Nonsense}"), "pattern", "b"),
        (string(pattern="^a$", minLength=2), "pattern", "bb"),
        (string(minLength="1"), "minLength", ""),
        ({"type": "str"}, "type", 1),
        ({"type": "object", "required": True}, "required", {}),
        ({"type": "integer", "not": {"const": 2}}, "not", 2),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf", 1),
        ({"oneOf": [closed(k={"const": 1}), closed(k={"enum": [1, 2]})]}, "oneOf", {"k": 1}),
        ({"oneOf": [closed(k={"const": 1}), {"type": "object"}]}, "oneOf", {"k": 1}),
        ({"if": INTEGER, "then": {"minimum": 1}}, "if", 0),
        ({"type": "array", "contains": INTEGER}, "contains", []),
        (set_of(STRING), "uniqueItems", ["a", "b"]),
        ({"type": "number", "multipleOf": 1 / 3}, "multipleOf", 1),
        ({"type": "integer", "minimum": 10**30}, "minimum", 10**31),
        ({"enum": [2**60 + 1]}, "enum", 2**60 + 1),
        ({"type": "object", "minProperties": 2}, "minProperties", {"a": 1, "b": 2}),
        ({"propertyNames": {"not": {"const": "a"}}}, "propertyNames", {"a": 1}),
        ({"patternProperties": {"a": {}, "b": {}}, "additionalProperties": False}, "patternProperties", {"ab": 1}),
        ({"$ref": "other.json"}, r"\$ref", 1),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name_or_passed_over(walker, part, keyword, value):
    schema = closed(x=part, y=INTEGER)
    with pytest.raises(SchemaError, match=rf"^in the tool 'f', `{keyword}` at '#/properties/x': .*[^:]$"):
        as_tool(schema, strict=True, owner="the tool 'f'")
    values = [{"x": value, "y": 1}, {"x": value, "y": "1"}]
    assert accepted(walker, as_tool(schema, strict=False), values) == values[:1]


def test_a_tool_that_is_not_strict_keeps_its_lookahead_and_loses_no_valid_call(walker):
    schema = closed(to=string(pattern=r"^(?!\.)[a-z.]+@[a-z.]+$"), tags=set_of(STRING), size={"maximum": 1e308})
    calls = [{"to": to, "tags": ["a", "b"], "size": 1e30} for to in ("a@b", ".a@b")]
    assert accepted(walker, as_tool(schema, strict=False), calls) == calls[:1]


def test_the_error_of_a_regex_says_what_is_wrong(walker):
    why = problem(
        compile_grammar(walker.tokens, translate(Source(StructuredOutputsParams(regex="(?!a)b")), frozenset()))
    )
    assert re.search(r"look-around.* is not supported$", why)


def test_a_deep_schema_is_prepared_at_once_and_refused_by_the_rewriting():
    schema = {}
    for _ in range(100_000):
        schema = {"items": schema}
    began = time.process_time()
    assert prepare_schema(schema, strict=True)["items"] is schema["items"]
    assert time.process_time() - began < 0.05
    with pytest.raises(SchemaError, match="nested more than 60 deep"):
        as_answer(json.loads('{"items":' * 70 + "{}" + "}" * 70))
