"""The format that a tokenizer declares in its `response_template`, which transformers parses."""

from typing import Any

from relight.text.formats.hermes import Hermes
from relight.text.formats.json_values import checked_arguments, dumps
from relight.text.formats.reader import Piece, Reader, Reading


class ResponseTemplateFormat(Hermes):
    """Parses a reply once it has ended, for a chat template whose calls no other format knows."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.markers = tuple(tokenizer.all_special_tokens)

    def read_reply(self, reader: Reader) -> Reading[None]:
        while not reader.has_ended:
            yield
        try:
            reader.pieces += self._parse(reader)
        except Exception:  # The template is the checkpoint's, and its parser may raise anything.
            reader.emit("text", reader.text)

    def _parse(self, reader: Reader) -> list[Piece]:
        tools = [{"name": tool.name, "parameters": tool.parameters} for tool in reader.tools.values()]
        message = self._tokenizer.parse_response(reader.text, prefix=reader.prompt, tools=tools)
        reasoning = message.get("reasoning_content") or message.get("thinking") or ""
        content = message.get("content") or ""  # A template's default for a field may be null.
        pieces = [Piece("reasoning", reasoning.strip()), Piece("text", content.strip())]
        for call in message.get("tool_calls", ()):
            function = call["function"]
            pieces += [
                Piece("call", function["name"]),
                Piece("arguments", checked_arguments(dumps(function["arguments"]))),
            ]
        return [piece for piece in pieces if piece.text]
