"""The markers around a reply's reasoning."""

from typing import NamedTuple


class ReasoningSpan(NamedTuple):
    """The markers around the reasoning of one reply."""

    opener: str
    closer: str
    has_begun: bool  # whether the prompt already holds the opener
    call_bounds: tuple[str, str] | None = None  # of a call, which a model may make without closing its reasoning
    other_closer: str = ""


class ReasoningFormat(NamedTuple):
    opener: str
    closer: str

    def span_after(self, prompt: str, continued: str | None = None) -> ReasoningSpan | None:
        """Return the span in the reply to `prompt`, or None if the prompt has closed it.

        `continued` is the beginning of the reply, if the prompt ends with that.
        """
        if continued is not None:
            own = prompt[-(len(continued) + len(self.opener) + 2) :]  # The template may have put an opener before it.
            is_open = own.rfind(self.opener) > own.rfind(self.closer)
            return ReasoningSpan(self.opener, self.closer, has_begun=True) if is_open else None
        end = prompt.rstrip()
        if end.endswith(self.closer):
            return None
        return ReasoningSpan(self.opener, self.closer, has_begun=end.endswith(self.opener))


THINK = ReasoningFormat("<think>", "</think>")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")
GEMMA4_THOUGHT = ReasoningFormat("<|channel>thought", "<channel|>")
HARMONY_ANALYSIS = ReasoningFormat("<|channel|>analysis<|message|>", "<|end|>")
REASONING_FORMATS = THINK, MISTRAL_THINK, GEMMA4_THOUGHT
