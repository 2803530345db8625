"""Words a function call that the model made as the item of the tool for which the function stands."""

import json
from typing import NamedTuple

from relight.server.encoding import Json
from relight.server.openai.custom_tools import unwrap_input
from relight.server.openai.responses.builtin_tools import ARGUMENTS, builtin_item_fields
from relight.server.openai.responses.tools import Origin


class CallItem(NamedTuple):
    id_prefix: str
    fields: Json  # all but the ids and the status
    streamed_field: str | None = None  # It is empty when the item is added, and events then give its text.
    event: str | None = None


def call_item(origin: Origin, arguments: str) -> CallItem:
    """Make the item of a call whose arguments are a whole JSON object."""
    name = {"name": origin.name} | ({"namespace": origin.namespace} if origin.namespace else {})
    if origin.type == "custom":
        fields = {"type": "custom_tool_call", **name, "input": unwrap_input(arguments)}
        return CallItem("ctc", fields, "input", "custom_tool_call_input")
    if origin.type == "tool_search":
        return CallItem("tsc", {"type": "tool_search_call", "execution": "client", "arguments": json.loads(arguments)})
    if origin.type in ARGUMENTS and (typed := builtin_item_fields(origin.type, arguments)):
        return CallItem("tc", {"type": f"{origin.type}_call", **typed})
    fields = {"type": "function_call", **name, "arguments": arguments}
    return CallItem("fc", fields, "arguments", "function_call_arguments")
