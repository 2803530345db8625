"""Shows a custom tool, which takes free text, to the model as a function with one string parameter."""

import json

from relight.server.encoding import Json

PARAMETER = "input"


def custom_function(name: str, description: str | None, syntax: str | None, grammar: str | None) -> Json:
    """Make the function that stands for a custom tool. Its grammar is shown to the model, and not enforced."""
    about = "The tool's whole input, as plain text."
    if grammar:
        about += f" It must match this {syntax or 'given'} grammar:\n{grammar}"
    properties = {PARAMETER: {"type": "string", "description": about}}
    parameters = {"type": "object", "properties": properties, "required": [PARAMETER]}
    return {"name": name, "description": description or "", "parameters": parameters}


def wrap_input(text: object) -> Json:
    """Return the arguments of the function call that stands for a custom tool's call."""
    return {PARAMETER: text}


def unwrap_input(arguments: str) -> str:
    """Return a custom tool's input, from the JSON object that the model wrote as its arguments.

    A model may give the one parameter another name. Whatever else it wrote is passed on whole, for the tool to judge.
    """
    match list(json.loads(arguments).values()):
        case [str(text)]:
            return text
        case _:
            return arguments
