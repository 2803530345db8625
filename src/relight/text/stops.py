"""Stop strings, and the start of the answer, from which on they apply."""

from relight.text.formats.reasoning import ReasoningSpan


class StopFilter:
    """Passes text through up to the first stop string, holding back only what may yet turn out to start one."""

    def __init__(self, stops: list[str], *, include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str, *, armed: bool = True) -> str:
        """The text that is now safe to show. Unless `armed`, a stop string that ends in `piece` is ordinary text."""
        if not self._stops:
            return piece
        text = self._held + piece
        if armed and (match := self._first_match(text)):
            end, start, self.matched = match
            self._held = ""
            return text[: end if self._include_stop else start]
        safe = next(start for start in range(len(text) + 1) if self._may_start_a_stop(text[start:]))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> tuple[int, int, str] | None:
        """Of the matches that end in the new text, the one that ends first; of two such, the longer."""
        starts = ((text.find(stop, max(len(self._held) - len(stop) + 1, 0)), stop) for stop in self._stops)
        return min(((start + len(stop), start, stop) for start, stop in starts if start >= 0), default=None)

    def _may_start_a_stop(self, tail: str) -> bool:
        return any(len(tail) < len(stop) and stop.startswith(tail) for stop in self._stops)


class AnswerStart:
    """Finds where a reply's answer starts: after its reasoning, if it has any, and the whitespace that follows that."""

    def __init__(self, span: ReasoningSpan) -> None:
        self._span = span
        self._state = "reasoning" if span.has_begun else "undecided"
        self._held = ""  # while it is undecided whether the reply opens with reasoning
        self._end = ""  # of the reasoning so far, in which the closer may have begun

    def split(self, piece: str) -> tuple[str, str]:
        """Return the text that is now known to precede the answer, and the text that belongs to it."""
        opener, start = self._span.opener, 0
        if self._state == "undecided":
            piece, self._held = self._held + piece, ""
            if piece.lstrip().startswith(opener):
                self._state = "reasoning"
            elif opener.startswith(piece.lstrip()):
                self._held = piece
                return "", ""
            else:
                self._state = "answer"
        if self._state == "reasoning":
            text = self._end + piece
            closers = self._span.closer, self._span.other_closer
            if not (closer := next((each for each in closers if each and each in text), None)):
                self._end = text[-max(map(len, closers)) :]
                return piece, ""
            self._state, start = "space", text.index(closer) + len(closer) - len(self._end)
        if self._state == "space":
            start = len(piece) - len(piece[start:].lstrip())
            self._state = "answer" if piece[start:] else "space"
        return piece[:start], piece[start:]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
