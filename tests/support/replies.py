"""Awkward tool calls, and what a parser makes of a reply however it is cut."""

import json

from relight.text.formats import REPLY_FORMATS
from relight.text.formats.tool import Tool

STRING = {"type": "string", "description": "Any text."}
PLACE = {"type": "object", "properties": {"name": STRING, "tags": {"type": "array", "items": STRING}}}
PROPERTIES = {
    "text": STRING,
    "code": STRING,
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "force": {"type": "boolean"},
    "place": PLACE,
    "places": {"type": "array", "items": PLACE},
}
FUNCTIONS = [
    {"name": "edit_file", "description": "Edit a file.", "parameters": {"type": "object", "properties": PROPERTIES}},
    {"name": "edit", "description": "Open the editor.", "parameters": {"type": "object", "properties": {}}},
]
TOOLS = tuple(Tool(each["name"], each["parameters"], strict=False) for each in FUNCTIONS)
MARKERS = sorted({marker for form in REPLY_FORMATS for marker in form.markers} | {"</parameter>", "</function>"})
AWKWARD = [
    "007",
    "3",
    "1e5",
    "true",
    "null",
    '"quoted"',
    '{"a": 1}',
    "two\nlines\n",
    "\n  indented",
    "a\\b",
    "Zürich 🦊",
    "",
    " ",
]


def awkward_arguments(rng, markers=MARKERS):
    def text():
        return rng.choice([rng.choice(AWKWARD), f"it's {rng.choice(markers)} here", rng.choice(markers)])

    def place():
        return {"name": text(), "tags": [text() for _ in range(rng.randrange(3))]}

    values = {
        "text": text(),
        "code": rng.choice(AWKWARD),
        "note": rng.choice([None, "12"]),
        "count": rng.randint(-9, 9),
    }
    values |= {"ratio": 0.25, "force": rng.random() < 0.5, "place": place(), "places": [place(), {}]}
    return {name: value for name, value in values.items() if name == "text" or rng.random() < 0.7}


def pieces_of(parser, parts):
    """Return a reply's pieces, with those of one kind joined where they are adjacent."""
    joined = []
    for kind, text in [piece for part in parts for piece in parser.push(part)] + parser.push("", last=True):
        if joined and kind in ("reasoning", "text") and joined[-1][0] == kind:
            text = joined.pop()[1] + text
        joined.append((kind, text))
    return joined


def parse(rules, reply, rng, prompt=""):
    """Return a reply's reasoning, text and calls, which must be the same whole and cut at random places."""
    cuts = sorted(rng.sample(range(len(reply) + 1), rng.randint(0, len(reply))))
    whole = pieces_of(rules.parser(prompt), [reply])
    assert (
        pieces_of(rules.parser(prompt), [reply[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]) == whole
    )
    reasoning, text, names, arguments = (
        [text for kind, text in whole if kind == each] for each in ("reasoning", "text", "call", "arguments")
    )
    return "".join(reasoning), "".join(text), list(zip(names, map(json.loads, arguments), strict=True))
