"""Turns a pooling model's prompts into token ids that fit the model, many prompts at a time."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.core.model import ModelSpec
from relight.core.pooler import PoolerSpec
from relight.front.inputs.tokenization import TOKENS_NEAR_A_CUT, PromptTokenizer, Truncation
from relight.front.pooling.bare_tokens import BareTokenizer, Frame
from relight.front.pooling.prompts import PoolingPrompt, Settings
from relight.front.pooling.templates import Template

logger = logging.getLogger(__name__)

CHARS_AT_ONCE = 2**18  # enough for all cores, and few enough for a call's first prompts to run soon


class Tokens(NamedTuple):
    ids: list[int]
    pair_start: int = 0


class PoolingTokenizer:
    """A text that is too long is cut if the checkpoint says where, as sentence-transformers does.

    A lower limit is the operator's or the memory's. Cutting to that would give other vectors than the model's own, so
    there a text is refused, unless its request asks for truncation.
    """

    def __init__(self, spec: ModelSpec, pooler: PoolerSpec, prompts: PromptTokenizer) -> None:
        self._prompts, self._rules, self._max_len = prompts, pooler.text, prompts.max_len
        self._has_token_types = spec.is_encoder and spec.config["type_vocab_size"] > 1
        self._cuts_by_default = pooler.text.truncates and self._max_len >= (pooler.text.max_tokens or 0)
        self._has_logged_a_cut = False
        if prompts.tokenizer:
            self._bare = BareTokenizer(prompts.tokenizer, self._max_len, lower_case=pooler.text.lower_case)

    def encode(self, param: str, prompts: Sequence[PoolingPrompt]) -> Iterator[Tokens]:
        """Yield each prompt's tokens, or raise when the turn of one comes that is refused."""
        templates: dict[tuple[int, str | None, str | None], Template | None] = {}
        for batch in _batches(prompts):
            bare = self._encode_texts(batch)
            for prompt in batch:
                if not prompt.texts:
                    yield Tokens(self._fit_ids(param, prompt))
                    continue
                key = len(prompt.texts), prompt.settings.template, prompt.settings.instruction
                if key not in templates:
                    templates[key] = self._template(param, *key)
                if template := templates[key]:
                    yield Tokens(self._render(param, prompt, template, bare))
                else:
                    yield self._frame(param, prompt, bare)

    def check_template(self, num_texts: int) -> None:
        """Refuse a default template that cannot render prompts of so many texts."""
        if self._prompts.tokenizer:
            self._template("prompt", num_texts, None, None)

    def _template(self, param: str, num_texts: int, source: str | None, instruction: str | None) -> Template | None:
        """Return the template for prompts of so many texts, or None if they only get the tokenizer's special tokens."""
        tokenizer, rules = self._prompts.need_tokenizer(param), self._rules
        if num_texts == 2 or rules.uses_template:
            source = source or self._prompts.chat_template
        if source or rules.uses_template:
            return Template(tokenizer, self._bare, rules, num_texts, source, instruction)
        if instruction:
            raise InvalidRequestError("instruction cannot be used: this model has no template for it", "instruction")
        return None

    def _with_prompt(self, prompt: PoolingPrompt) -> tuple[str, ...]:
        """Return a prompt's texts, the first of them after the checkpoint's own prompt unless a template has that."""
        if not self._rules.prompt or self._rules.uses_template or not prompt.texts:
            return prompt.texts
        return self._rules.prompt + prompt.texts[0], *prompt.texts[1:]

    def _encode_texts(self, batch: Sequence[PoolingPrompt]) -> dict[str, list[int]]:
        """Tokenize each distinct text once, but for those that are far too long."""
        if not self._prompts.tokenizer:
            return {}
        distinct = {text: None for prompt in batch for text in self._with_prompt(prompt)}
        texts = [text for text in distinct if len(text) <= self._bare.whole_chars]
        return dict(zip(texts, self._bare.encode(texts), strict=True))

    def _parts(self, param: str, prompt: PoolingPrompt, bare: dict[str, list[int]]) -> list[list[int]]:
        """Return the tokens of each of a prompt's texts. Of a far too long one, those are more than enough."""
        parts, keeps_end = [], prompt.settings.keeps_end
        for text in self._with_prompt(prompt):
            if (ids := bare.get(text)) is None:
                [ids] = self._bare.encode([self._bare.enough_of(param, text, keeps_end=keeps_end)])
            parts.append(ids)
        return parts

    def _frame(self, param: str, prompt: PoolingPrompt, bare: dict[str, list[int]]) -> Tokens:
        settings, parts = prompt.settings, self._parts(param, prompt, bare)
        if any(prompt.max_tokens):
            caps = zip(parts, prompt.max_tokens, strict=False)
            parts = [_cut(ids, cap, settings) if cap else ids for ids, cap in caps]
        frame = self._bare.frames[len(parts)] if settings.add_special_tokens else Frame()
        length = frame.size + sum(map(len, parts))
        if (allowed := self._allowed(param, prompt, length, frame.size)) < length:
            sizes = _share(list(map(len, parts)), allowed - frame.size)
            parts = [_cut(ids, size, settings) for ids, size in zip(parts, sizes, strict=True)]
        ids = self._finish(param, [*frame.leading, *parts[0], *frame.middle, *(parts[1:] or [[]])[0], *frame.trailing])
        if frame.first_type_in_middle is None or not self._has_token_types:
            return Tokens(ids)
        return Tokens(ids, len(frame.leading) + len(parts[0]) + frame.first_type_in_middle)

    def _render(self, param: str, prompt: PoolingPrompt, template: Template, bare: dict[str, list[int]]) -> list[int]:
        settings, tokenizer, texts = prompt.settings, self._prompts.need_tokenizer(param), []
        parts = zip(self._with_prompt(prompt), self._parts(param, prompt, bare), prompt.max_tokens, strict=False)
        for text, ids, cap in parts:
            size = min(cap or len(ids), self._max_len + TOKENS_NEAR_A_CUT)
            is_whole = size >= len(ids) and text in bare
            texts.append(text if is_whole else tokenizer.decode(_cut(ids, size, settings)))
        [ids] = self._bare.encode([template.render(texts)])
        num_fixed = template.num_leading + template.num_trailing
        if (allowed := self._allowed(param, prompt, len(ids), num_fixed)) < len(ids):
            ids = Truncation(allowed, settings.keeps_end).cut(ids, template.num_leading, template.num_trailing)
        return self._finish(param, ids)

    def _fit_ids(self, param: str, prompt: PoolingPrompt) -> list[int]:
        ids = checks.token_ids(param, prompt.ids, self._prompts.vocab_size)
        return self._finish(param, _cut(ids, self._allowed(param, prompt, len(ids), 0), prompt.settings))

    def _allowed(self, param: str, prompt: PoolingPrompt, length: int, num_fixed: int) -> int:
        """Return how many of a prompt's `length` tokens stay, or refuse it. `num_fixed` of them are not its text's."""
        asked = prompt.settings.truncate_to
        allowed = min(length, self._max_len if asked == -1 else asked or length)
        if allowed > self._max_len and asked is None and prompt.texts and self._cuts_by_default:
            allowed = self._max_len
            if not self._has_logged_a_cut:
                self._has_logged_a_cut = True
                logger.warning(
                    "a text was cut to the model's %d tokens, as sentence-transformers cuts it; "
                    """--pooler-config '{"truncate": false}' refuses such texts (logged once)""",
                    allowed,
                )
        if allowed > self._max_len:  # Clients look for the words "maximum context length".
            count = length if length < self._max_len + TOKENS_NEAR_A_CUT else f"more than {self._max_len}"
            raise InvalidRequestError(
                f"This model's maximum context length is {self._max_len} tokens, and the input has {count}; "
                "shorten it, or set truncate_prompt_tokens to -1",
                param,
                "context_length_exceeded",
            )
        if length > allowed <= num_fixed:
            name = "truncate_prompt_tokens" if asked not in (None, -1) else "max_model_len"
            raise InvalidRequestError(
                f"{name} {allowed} leaves no room for text, beside the {num_fixed} tokens that go around it", name
            )
        return allowed

    def _finish(self, param: str, ids: list[int]) -> list[int]:
        if not ids:
            raise InvalidRequestError(
                f"{param} must have at least one token, and this model's tokenizer adds none", param
            )
        return self._prompts.share_ids(param, ids)


def _batches(prompts: Sequence[PoolingPrompt]) -> Iterator[Sequence[PoolingPrompt]]:
    start = num_chars = 0
    for end, prompt in enumerate(prompts, 1):
        num_chars += sum(map(len, prompt.texts))
        if num_chars >= CHARS_AT_ONCE or end == len(prompts):
            yield prompts[start:end]
            start, num_chars = end, 0


def _cut(ids: list[int], size: int, settings: Settings) -> list[int]:
    return ids[max(len(ids) - size, 0) :] if settings.keeps_end else ids[:size]


def _share(lengths: list[int], room: int) -> list[int]:
    """Divide the room between one or two texts as transformers' `longest_first` does, which cuts the longer first."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
