"""The forms in which a prompt may be given."""

from typing import Any, Literal, NotRequired, TypedDict

from relight.text.chat import Conversation


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[dict[str, Any]]  # "image": a picture or a list, one for each placeholder
    add_special_tokens: NotRequired[bool]  # default: true
    cache_salt: NotRequired[str]  # only prompts with the same salt share cached blocks
    truncation_side: NotRequired[Literal["left", "right"]]  # which end `truncate_prompt_tokens` cuts; default: left


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only handed back in the output
    multi_modal_data: NotRequired[dict[str, Any]]
    cache_salt: NotRequired[str]
    truncation_side: NotRequired[Literal["left", "right"]]


class ChatPrompt(TypedDict):
    conversation: Conversation
    add_special_tokens: NotRequired[bool]  # default: false
    cache_salt: NotRequired[str]
    truncation_side: NotRequired[Literal["left", "right"]]


Prompt = str | list[int] | TextPrompt | TokensPrompt | ChatPrompt
