"""A pooling model's prompts, checked and in one form, whichever API they came by."""

from typing import NamedTuple

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.front.inputs.tokenization import MEDIA, prompt_fields


class Settings(NamedTuple):
    """How prompts become tokens. Those of a call usually share one object."""

    truncate_to: int | None = None  # tokens; -1 is as many as fit
    keeps_end: bool = False  # of a text that is cut
    add_special_tokens: bool = True
    cache_salt: str = ""
    instruction: str | None = None  # for a template, in place of the checkpoint's prompt
    template: str | None = None  # for pairs, in place of the server's or the checkpoint's


class PoolingPrompt(NamedTuple):
    texts: tuple[str, ...]  # one, or a query and a document; none if there are `ids`
    settings: Settings
    max_tokens: tuple[int, ...] = (0, 0)  # to which each text is cut by itself, unless that is 0
    ids: object = None  # not yet checked


def keeps_end(truncation_side: object) -> bool:
    if truncation_side not in (None, "left", "right"):
        checks.refuse("truncation_side", '"left" or "right"', truncation_side)
    return truncation_side == "left"


def read_prompt(param: str, prompt: object, settings: Settings) -> PoolingPrompt:
    """Check a prompt in any of the forms of `LLM.generate`, but a conversation. Its own keys override `settings`."""
    if isinstance(prompt, str):
        return PoolingPrompt((checks.text(param, prompt),), settings)
    fields = prompt_fields(prompt)
    for key in fields.keys() & {MEDIA, "conversation"}:
        raise InvalidRequestError(f"{key} cannot be used with a pooling model, which takes text or token ids", key)
    settings = settings._replace(
        keeps_end=keeps_end(fields["truncation_side"]) if "truncation_side" in fields else settings.keeps_end,
        add_special_tokens=checks.flag(
            "add_special_tokens", fields.get("add_special_tokens", settings.add_special_tokens)
        ),
        cache_salt=checks.text("cache_salt", fields.get("cache_salt", settings.cache_salt)),
    )
    if "prompt_token_ids" in fields:
        return PoolingPrompt((), settings, ids=fields["prompt_token_ids"])
    return PoolingPrompt((checks.text(param, fields.get("prompt")),), settings)
