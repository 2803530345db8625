"""Tracks the tools of a conversation in which tools are found, added and removed along the way.

A chat template lists its tools at the top of the prompt, so a change to that list would miss the prefix cache for the
whole conversation. The list therefore holds only the tools that are there from the start. Any other tool is described
to the model at the place in the history where it arrives. A removed tool stays in the list, and the model is told that
it is gone. An empty list takes the first tools that arrive, so that the template explains how to write a call.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.server.chat_request import ChatRequest
from relight.server.encoding import Json
from relight.server.field_rules import notices
from relight.server.history import json_text
from relight.server.once_log import quoted
from relight.server.shared_rules import NO_HOSTED_TOOLS

MAX_TOOL_CHANGES = 2**16  # One item can add or remove a whole namespace, so a body's size does not bound them.


class Declared(NamedTuple):
    """A tool as a function, in the form of a chat tool's `function`."""

    function: Json
    is_deferred: bool = False  # whether the client wants it shown only once a search has found it


def pass_over_hosted_tool(kind: str) -> None:
    notices.warn(f"a tool of type {quoted(kind)} has no effect: {NO_HOSTED_TOOLS}, so the model is not shown it")


def _searches_for_tools(declared: Declared) -> bool:
    """Tell a client's tool search by its name, since Anthropic's protocol declares it like any other tool."""
    name = declared.function["name"].lower()
    return "tool" in name and "search" in name and not declared.is_deferred


class Toolbox:
    """The methods that change the tools return the text that tells the model of the change."""

    def __init__(self, declared: list[Declared]) -> None:
        self._functions: dict[str, Json] = {}
        for function, _ in declared:
            if function["name"] in self._functions:
                checks.refuse("tools", "a list in which no two tools have the same name", function["name"])
            self._functions[function["name"]] = function
        can_search = any(map(_searches_for_tools, declared))
        if not can_search and any(each.is_deferred for each in declared):
            notices.warn("the request field 'tools.defer_loading' has no effect: the client has no tool search")
        self._listed = [function for function, is_deferred in declared if not (is_deferred and can_search)]
        self._described = {function["name"]: function for function in self._listed}
        self._callable = dict.fromkeys(self._functions)  # It is a set that keeps its order.
        self._num_changes = 0

    def add(self, functions: list[Json]) -> str:
        """Make functions callable, with these definitions from here on."""
        if not self._listed:
            # A template teaches the model how to write a call only if it has tools to list.
            self._described = {function["name"]: function for function in functions}
            self._listed = list(self._described.values())
        return "\n".join(map(self._add, functions))

    def add_by_name(self, names: Iterable[str]) -> str:
        """Make declared functions callable. A client may have dropped one since, which must not end its history."""
        lines = []
        for name in names:
            known = self._functions.get(name)
            lines.append(self._add(known) if known else f"The tool {name} is not available.")
        return "\n".join(lines)

    def remove(self, names: Iterable[str]) -> str:
        lines = []
        for name in names:
            self._count_change()
            self._callable.pop(name, None)
            lines.append(f"The tool {name} is no longer available.")
        return "\n".join(lines)

    def remove_all(self) -> str:
        return self.remove(list(self._callable))

    def chat_request(
        self, messages: list[Json], *, named: str | None, allowed: list[str] | None = None, **settings: Any
    ) -> ChatRequest:
        """Make the request, in which the model may call the tools that are available at the end of the history."""
        removed = self._functions.keys() - self._callable.keys()
        if named in removed:
            raise InvalidRequestError(f"tool_choice names {quoted(named)}, which has been removed", "tool_choice")
        if removed:
            allowed = [name for name in (self._functions if allowed is None else allowed) if name not in removed]
        functions = list(self._functions.values())
        return ChatRequest(messages, functions, named=named, allowed=allowed, listed=self._listed, **settings)

    def _add(self, function: Json) -> str:
        self._count_change()
        name = function["name"]
        self._functions[name] = function
        self._callable[name] = None
        if self._described.get(name) == function:
            return f"The tool {name} is available."
        self._described[name] = function
        return f"The tool {name} is available, and is called like the others: {json_text(function)}"

    def _count_change(self) -> None:
        self._num_changes += 1
        if self._num_changes > MAX_TOOL_CHANGES:
            raise InvalidRequestError(f"tools may be added or removed at most {MAX_TOOL_CHANGES} times", "tools")
