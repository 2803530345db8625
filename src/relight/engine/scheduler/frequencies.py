"""Some kinds of RoPE choose their frequencies by a sequence's length, so its tokens alone do not determine its KV."""

from typing import NamedTuple

from relight.core.rope import MAX_POSITIONS, Dynamic, LongRope, Rope


class Frequencies(NamedTuple):
    """Identifies the RoPE frequencies of a sequence.

    Position p is rotated as in a sequence of length max(`length`, p + 1), so only sequences with equal `length` may
    share blocks.
    """

    length: int = 0
    hold_until: int = MAX_POSITIONS  # a sequence that grows past this gets other frequencies, and is computed again


def depend_on_length(rope: Rope | None) -> bool:
    """Say whether this kind of RoPE chooses its frequencies by a sequence's length."""
    return isinstance(rope, Dynamic | LongRope)


def choose_frequencies(rope: Rope | None, prompt_len: int, num_tokens: int) -> Frequencies:
    """Return the frequencies for a sequence of `num_tokens`, of which the first `prompt_len` are its prompt."""
    if isinstance(rope, Dynamic) and prompt_len > rope.native:
        return Frequencies(prompt_len)
    if isinstance(rope, LongRope):
        return Frequencies(rope.native + 1) if num_tokens > rope.native else Frequencies(hold_until=rope.native)
    return Frequencies()
