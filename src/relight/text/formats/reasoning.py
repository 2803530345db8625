"""The markers around a reply's reasoning."""

from typing import NamedTuple


class ReasoningSpan(NamedTuple):
    """The markers around the reasoning of one reply."""

    opener: str
    closer: str
    other_ends: tuple[str, ...]  # such as a call's opener, with which a model may leave its reasoning
    has_begun: bool  # whether the prompt already holds the opener


class ReasoningFormat(NamedTuple):
    opener: str
    closer: str

    def span_after(self, prompt: str, *, continues: bool = False) -> ReasoningSpan | None:
        """Return the span in the reply to `prompt`, or None if the prompt has closed it.

        With `continues`, the prompt ends with a part of the reply.
        """
        if continues:
            is_open = prompt.rfind(self.opener) > prompt.rfind(self.closer)
            return ReasoningSpan(self.opener, self.closer, (), has_begun=True) if is_open else None
        end = prompt.rstrip()
        if end.endswith(self.closer):
            return None
        return ReasoningSpan(self.opener, self.closer, (), has_begun=end.endswith(self.opener))


THINK = ReasoningFormat("<think>", "</think>")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")
GEMMA4_THOUGHT = ReasoningFormat("<|channel>thought", "<channel|>")
HARMONY_ANALYSIS = ReasoningFormat("<|channel|>analysis<|message|>", "<|end|>")
REASONING_FORMATS = THINK, MISTRAL_THINK, GEMMA4_THOUGHT
