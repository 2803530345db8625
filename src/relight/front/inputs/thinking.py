"""Turns `thinking_token_budget` and a reply's markers into what an engine needs to enforce it."""

from relight.core.errors import InvalidRequestError
from relight.core.record import ThinkingBudget
from relight.front.inputs.tokenization import PromptTokenizer, TokenizedPrompt
from relight.text.chat import NO_RULES, find_reasoning_span
from relight.text.formats.reasoning import ReasoningSpan
from relight.text.tokenizer import Tokenizer

PARAM = "thinking_token_budget"


def resolve_thinking_budget(
    max_tokens: int, prompt: TokenizedPrompt, prompt_tokenizer: PromptTokenizer, *, has_grammar: bool
) -> ThinkingBudget | None:
    """Return the budget for the reply to one prompt, or None if that reply can have no reasoning."""
    tokenizer, conversation = prompt_tokenizer.need_tokenizer(PARAM), prompt.conversation
    if conversation and conversation.rules is not NO_RULES:
        span = conversation.rules.reasoning_span(prompt.text or "")
        if span and has_grammar:  # which lets no call begin before the closer
            span = span._replace(call_bounds=None)
    else:
        span = _find_span(prompt, tokenizer, prompt_tokenizer.chat_template)
        if has_grammar:  # without rules, it shapes the reply from its first token
            return None
    return span and _make_budget(max_tokens, span, prompt.ids, tokenizer, prompt_tokenizer.vocab_size)


def _find_span(prompt: TokenizedPrompt, tokenizer: Tokenizer, default_template: str | None) -> ReasoningSpan | None:
    """Find the markers for a prompt that came with no rules, and refuse the budget if the model has none."""
    conversation = prompt.conversation
    template = (conversation.template if conversation else None) or default_template
    if find_reasoning_span(tokenizer, template, "") is None:
        raise InvalidRequestError(
            f"{PARAM} cannot be enforced: neither this model's chat template nor its special tokens have "
            "markers of reasoning, such as <think> and </think>",
            PARAM,
        )
    text = prompt.text or tokenizer.decode(prompt.ids)
    span = find_reasoning_span(tokenizer, template, text)
    may_continue = conversation is None or conversation.continue_final_message
    if span and may_continue and text.rfind(span.opener) > text.rfind(span.closer):
        return span._replace(has_begun=True)
    return span


def _make_budget(
    max_tokens: int, span: ReasoningSpan, prompt: list[int], tokenizer: Tokenizer, vocab_size: int
) -> ThinkingBudget:
    """Put a span into tokens and bytes. Reasoning that the prompt holds counts against the budget, as in vLLM."""
    opener, closer_ids = span.opener.encode(), _spell(span.closer, tokenizer)
    if max(closer_ids) >= vocab_size or span.closer.encode() not in b"".join(map(tokenizer.token_bytes, closer_ids)):
        raise InvalidRequestError(f"{PARAM} cannot be enforced: this model has no tokens for {span.closer!r}", PARAM)
    num_spent = _count_after(opener, prompt, tokenizer) if span.has_begun else 0
    first_id = _spell(span.opener, tokenizer)[0]
    return ThinkingBudget(
        max_tokens=max(max_tokens - num_spent, 0),
        opener=opener,
        closer=span.closer.encode(),
        call_bounds=span.call_bounds and (span.call_bounds[0].encode(), span.call_bounds[1].encode()),
        closer_ids=tuple(closer_ids),
        has_begun=span.has_begun,
        reopener_id=first_id if first_id in tokenizer.special_ids else None,
    )


def _spell(marker: str, tokenizer: Tokenizer) -> list[int]:
    if marker in tokenizer.added_ids:  # `encode` might put a space before it
        return [tokenizer.added_ids[marker]]
    return tokenizer.encode(marker, add_special_tokens=False)


def _count_after(marker: bytes, prompt: list[int], tokenizer: Tokenizer) -> int:
    """Count the tokens that follow the last `marker` in a prompt, or return 0 if it has none."""
    following: list[bytes] = []  # the bytes of the tokens from here to the end, the last first
    text = b""
    for token in reversed(prompt):
        following.append(tokenizer.token_bytes(token))
        text = following[-1] + text[: len(marker)]
        if marker in text:
            num_bytes = text.rindex(marker) + len(marker)
            while num_bytes > 0:
                num_bytes -= len(following.pop())
            return len(following)
    return 0
