"""Everything that follows a `$ref` finds the same part of a schema."""

import json

import pytest

from relight.core.grammar import MAX_OPTIONAL_PROPERTIES
from relight.text.formats.tool import MAX_KEYWORDS, Tool
from relight.text.grammar.json_schema.base import UnenforceableError
from relight.text.grammar.json_schema.references import References
from relight.text.grammar.schemas import check_schemas

TOO_WIDE = {"properties": {f"field_{n}": {} for n in range(MAX_OPTIONAL_PROPERTIES + 1)}}
DEFINITIONS = dict.fromkeys(["plain", "a/b", "~1", "a b"], TOO_WIDE) | {"list": [{}, TOO_WIDE], "text": "ab"}


def check(schema):
    check_schemas(json.dumps({"grammars": [{"json_schema": schema}]}))


@pytest.mark.parametrize("name", ["plain", "a~1b", "~01", "a%20b", "list/1"])
def test_every_reader_follows_escapes_and_indices(name):
    reference = {"$ref": f"#/$defs/{name}"}
    root = reference | {"$defs": DEFINITIONS}
    assert Tool("f", root, strict=False).alternatives(reference) == [TOO_WIDE]
    assert References(root).resolve(root) == (TOO_WIDE, "#/$defs/" + name.replace("%20", " "))
    with pytest.raises(ValueError, match="optional properties in a row"):
        check(root)


@pytest.mark.parametrize("name", ["absent", "a/b", "list/2", "list/-1", "list/01", "list/x", "text/0"])
def test_no_reader_follows_a_pointer_that_names_nothing(name):
    reference = {"$ref": f"#/$defs/{name}"}
    root = reference | {"$defs": DEFINITIONS}
    assert Tool("f", root, strict=False).alternatives(reference) == [reference]
    with pytest.raises(UnenforceableError, match="is not a part of this schema"):
        References(root).resolve(root)
    check(root)


@pytest.mark.parametrize("text", ["#anchor", "other.json#/list/0", f"#/list/{MAX_KEYWORDS}"])
def test_a_tool_follows_only_pointers_into_itself_and_within_its_limit(text):
    tool = Tool("f", {"list": [{"type": "string"}] * (MAX_KEYWORDS + 1)}, strict=False)
    assert tool.alternatives({"$ref": text}) == [{"$ref": text}]
