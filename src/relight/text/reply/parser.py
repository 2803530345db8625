"""Splits a reply into reasoning, text and tool calls as it comes. How the text is cut up makes no difference."""

from relight.text.formats.base import ReplyFormat
from relight.text.formats.reader import Kind, Piece, Reader

__all__ = ["Kind", "Piece", "ReplyParser"]


class ReplyParser:
    """Turns a reply's text into pieces.

    A call is given only once it is whole, since a client would run one that was cut off. Otherwise it stays text.
    """

    def __init__(self, form: ReplyFormat, reader: Reader, *, parallel: bool = True) -> None:
        self.num_calls = 0
        self._reader = reader
        self._reading = form.read_reply(reader)
        self._parallel = parallel
        self._calls_at_last_text: int | None = None

    def push(self, text: str, *, last: bool = False) -> list[Piece]:
        reader = self._reader
        reader.text += text
        reader.has_ended = last
        next(self._reading, None)
        found, reader.pieces = reader.pieces, []
        pieces = []
        for kind, part in found:
            self.num_calls += kind == "call"
            if kind == "text":
                follows_a_call = self._calls_at_last_text not in (None, self.num_calls)
                pieces.append(Piece(kind, f"\n{part}" if follows_a_call else part))  # or two texts would run together
                self._calls_at_last_text = self.num_calls
            elif kind == "reasoning" or self._parallel or self.num_calls <= 1:
                pieces.append(Piece(kind, part))
        return pieces
