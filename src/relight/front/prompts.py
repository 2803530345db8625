"""The forms in which a prompt may be given."""

from typing import NotRequired, TypedDict

from relight.text.chat import Conversation


class TextPrompt(TypedDict):
    prompt: str
    add_special_tokens: NotRequired[bool]  # default: true
    cache_salt: NotRequired[str]  # only prompts with the same salt share cached blocks


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only handed back in the output
    cache_salt: NotRequired[str]


class ChatPrompt(TypedDict):
    conversation: Conversation
    add_special_tokens: NotRequired[bool]  # default: false
    cache_salt: NotRequired[str]


Prompt = str | list[int] | TextPrompt | TokensPrompt | ChatPrompt
