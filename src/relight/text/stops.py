"""Stop strings."""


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
