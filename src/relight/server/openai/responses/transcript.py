"""Collects the chat messages and the tools that a Responses request's items make, one item after another."""

from relight.server.encoding import Json
from relight.server.history import Content, tool_call, tool_result
from relight.server.openai.responses.tool_choice import Namespaces
from relight.server.openai.responses.tools import Origin, Tool
from relight.server.toolbox import Declared, Toolbox


class Transcript:
    """Builds chat messages from items.

    An assistant's adjacent reasoning, text and calls share a message. No item changes an earlier turn.
    """

    def __init__(self, tools: list[Tool]) -> None:
        self.messages: list[Json] = []
        self.origins: dict[str, Origin] = {}  # by the name of each function
        self.namespaces: Namespaces = {}
        self.toolbox = Toolbox(self._register(tools))

    def add_message(self, role: str | None, content: Content) -> None:
        if role == "assistant":
            self._assistant_message(is_call=False)["content"] = content
        else:
            self.messages.append({"role": role, "content": content})

    def add_note(self, text: str) -> None:
        """Tell the model of an event that is neither the user's nor its own."""
        if text:
            self.add_message("developer", text)

    def add_reasoning(self, text: str) -> None:
        if text:
            message = self._assistant_message(is_call=False)
            message.setdefault("thoughts", []).append(text)

    def add_call(self, call_id: object, name: str, arguments: object) -> None:
        calls = self._assistant_message(is_call=True).setdefault("tool_calls", [])
        calls.append(tool_call(call_id, name, arguments))

    def add_result(self, call_id: object, content: Content, name: str = "") -> None:
        result = tool_result(call_id, content)
        self.messages.append(result | {"name": name} if name else result)

    def add_tools(self, tools: list[Tool]) -> str:
        """Make tools callable from here on, and return the text that describes them to the model."""
        return self.toolbox.add([declared.function for declared in self._register(tools)])

    def chat_messages(self) -> list[Json]:
        """Return the messages, with the reasoning of each joined."""
        for message in self.messages:
            if thoughts := message.pop("thoughts", None):
                message["reasoning"] = "\n".join(thoughts)
        return self.messages

    def _register(self, tools: list[Tool]) -> list[Declared]:
        offered = [each for tool in tools for each in tool.offered()]
        for declared, origin in offered:
            name = declared.function["name"]
            self.origins[name] = origin
            if origin.namespace:
                self.namespaces.setdefault(origin.namespace, {})[name] = None
        return [each.declared for each in offered]

    def _assistant_message(self, *, is_call: bool) -> Json:
        """Return the message that the assistant's next item joins. Only a call may follow its text or its calls."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or (not is_call and last.keys() & {"content", "tool_calls"}):
            last = {"role": "assistant"}
            self.messages.append(last)
        return last
