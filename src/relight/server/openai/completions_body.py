"""Declares the body of `POST /v1/completions`."""

from typing import Any, ClassVar

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.core.params import DEFAULT_MAX_TOKENS, MAX_SAMPLES
from relight.server.field_rules import Refused
from relight.server.openai.choices_body import ChoicesBody

MAX_PROMPTS = 1024


class CompletionBody(ChoicesBody):
    RULES: ClassVar = ChoicesBody.RULES | {
        "suffix": Refused("fill-in-the-middle needs the model's own markers in the prompt", ("",)),
        "prompt_embeds": Refused("a prompt is text or token ids", ([],)),
    }

    prompt: str | list[Any]
    max_tokens: int = DEFAULT_MAX_TOKENS
    logprobs: int | None = None
    echo: bool = False

    def names(self) -> dict[str, str]:
        """Blame `logprobs` for the prompt's logprobs, if only `echo` asks for those."""
        return super().names() | ({"prompt_logprobs": "logprobs"} if self.prompt_logprobs is None else {})

    def prompts(self) -> list[Any]:
        """Return the request's prompts in the form that the input processor takes."""
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        listed = [self.prompt] if single else checks.items("prompt", self.prompt, MAX_PROMPTS)
        if len(listed) * (self.best_of or self.n) > MAX_SAMPLES:
            name = "best_of" if self.best_of else "n"
            raise InvalidRequestError(f"{name} times the number of prompts may be at most {MAX_SAMPLES}", name)
        settings = self.prompt_settings()
        return [{"prompt" if isinstance(each, str) else "prompt_token_ids": each} | settings for each in listed]
