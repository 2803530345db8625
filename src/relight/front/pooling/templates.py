"""Renders a text, or a query and a document, through a template, as sentence-transformers and vLLM do."""

from collections.abc import Sequence
from typing import Any

from relight.core.errors import InvalidRequestError, brief
from relight.core.pooler import TextRules
from relight.front.pooling.bare_tokens import BareTokenizer
from relight.text.tokenizer import Tokenizer

ROLES = {1: ("user",), 2: ("query", "document")}  # by the number of texts
PROBES = "first probe", "second probe"


class Template:
    """A template, with the instruction for its system message. `source` is None for the checkpoint's own."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        bare: BareTokenizer,
        rules: TextRules,
        num_texts: int,
        source: str | None,
        instruction: str | None,
    ) -> None:
        self._hf, self._roles = tokenizer.hf, ROLES[num_texts]
        self._in_parts = rules.content_in_parts and source is None
        self._system = rules.prompt if instruction is None else instruction
        self._variables: dict[str, Any] = rules.template_kwargs | ({"chat_template": source} if source else {})
        if instruction is not None:  # vLLM's templates read it under this name
            self._variables["instruction"] = instruction
        rendered = self.render(PROBES[:num_texts])
        for role, probe in zip(self._roles, PROBES, strict=False):
            if probe not in rendered:
                message = f"the template leaves out the message with the role {role!r}; --chat-template gives another"
                raise InvalidRequestError(message, "chat_template")
        if instruction and instruction.strip() not in rendered:
            raise InvalidRequestError("instruction cannot be used: the template has no place for it", "instruction")
        short, long = bare.encode([self.render([filler] * num_texts) for filler in ("0", "1 2 3 4")])
        # The tokens that follow the last text. The model answers after them, so they outlast any truncation.
        self.num_trailing = _num_shared(short[::-1], long[::-1])
        self.num_leading = _num_shared(short, long)

    def render(self, texts: Sequence[str]) -> str:
        messages = [self._message("system", self._system)] if self._system else []
        messages += map(self._message, self._roles, texts)
        try:
            return str(self._hf.apply_chat_template(messages, tokenize=False, **self._variables))
        except Exception as error:  # a template may raise anything
            raise InvalidRequestError(f"the template cannot be rendered: {brief(error)}", "chat_template") from None

    def _message(self, role: str, text: str) -> dict[str, Any]:
        return {"role": role, "content": [{"type": "text", "text": text}] if self._in_parts else text}


def _num_shared(short: list[int], long: list[int]) -> int:
    """Count the tokens with which both lists start."""
    return next((index for index, (a, b) in enumerate(zip(short, long, strict=False)) if a != b), len(short))
