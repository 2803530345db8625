"""The two forms in which a request's logprobs are kept: a list of dicts, or flat arrays that make a dict on demand."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from relight.core.messages import TokenLogprobs
from relight.core.outputs import Logprob
from relight.text.tokenizer import Tokenizer

FLAT_BYTES_PER_LOGPROB = 8
FLAT_BYTES_PER_POSITION = 12  # besides its logprobs


class FlatLogprobs(Sequence[Any]):
    """Reads like the list of dicts, and takes a twentieth of its memory."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        # Each position has its actual token first, and then the likeliest tokens. Engines compute in float32.
        self._token_ids = array("i")
        self._logprobs = array("f")
        self._starts = array("q", [0])
        self._ranks = array("i")  # of each position's actual token

    def add(self, token: int, token_logprobs: TokenLogprobs | None) -> None:
        if token_logprobs:
            self._token_ids.fromlist([token, *token_logprobs.top_ids])
            self._logprobs.fromlist([token_logprobs.logprob, *token_logprobs.top_logprobs])
        self._starts.append(len(self._token_ids))
        self._ranks.append(token_logprobs.rank if token_logprobs else 0)

    def copy(self) -> "FlatLogprobs":
        twin = FlatLogprobs(self._tokenizer)
        twin._token_ids, twin._logprobs = self._token_ids[:], self._logprobs[:]
        twin._starts, twin._ranks = self._starts[:], self._ranks[:]
        return twin

    def __len__(self) -> int:
        return len(self._ranks)

    def __iter__(self) -> Iterator[Any]:
        return map(self._position, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return list(map(self._position, chosen)) if isinstance(chosen, range) else self._position(chosen)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"FlatLogprobs({list(self)!r})"

    def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
        """Pickle as a plain list, which needs no tokenizer."""
        return list, (list(self),)

    def _position(self, index: int) -> dict[int, Logprob] | None:
        start, end = self._starts[index], self._starts[index + 1]
        if start == end:
            return None
        pairs = zip(self._token_ids[start:end], self._logprobs[start:end], strict=True)
        return _entries(pairs, self._ranks[index], self._tokenizer)


class LogprobsCollector:
    """Gathers the logprobs of a prompt or of a sample, position by position."""

    def __init__(self, tokenizer: Tokenizer | None, *, flat: bool) -> None:
        self._tokenizer = tokenizer
        self._flat = flat
        self.positions = self._empty()

    def add(self, token: int, token_logprobs: TokenLogprobs | None) -> None:
        """Add the next position. A prompt's first has no logprobs, and reads as None."""
        if isinstance(self.positions, FlatLogprobs):
            self.positions.add(token, token_logprobs)
        elif token_logprobs:
            pairs = zip(
                [token, *token_logprobs.top_ids], [token_logprobs.logprob, *token_logprobs.top_logprobs], strict=True
            )
            self.positions.append(_entries(pairs, token_logprobs.rank, self._tokenizer))
        else:
            self.positions.append(None)

    def take(self) -> Sequence[Any]:
        """Return the positions so far, and forget them."""
        taken, self.positions = self.positions, self._empty()
        return taken

    def _empty(self) -> FlatLogprobs | list[Any]:
        return FlatLogprobs(self._tokenizer) if self._flat else []


def _entries(pairs: Iterable[tuple[int, float]], rank: int, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    """Make one position's dict. The first pair is the actual token, which has `rank`; the rest are in rank order."""
    return {
        token: Logprob(logprob, place or rank, tokenizer.token_text(token) if tokenizer else None)
        for place, (token, logprob) in enumerate(pairs)
    }
