"""Turns a prompt, in any of its forms, into token ids."""

import contextlib
import hashlib
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.core.images import ImageSpan, Picture
from relight.front.inputs.pictures.expansion import Vision, count_tokens
from relight.text.chat import CheckedConversation, Conversation
from relight.text.parts import picture_sources
from relight.text.pieces import encode_in_pieces
from relight.text.tokenizer import Tokenizer

T = TypeVar("T")

TOKENIZED_AT_ONCE = 2**17  # bytes; a longer text is tokenized in pieces
TOKENS_NEAR_A_CUT = 256  # that the whole text might spell differently
# The most text that is tokenized for one prompt, which takes seconds. A long context allows more.
MAX_TEXT_BYTES, MAX_BYTES_PER_POSITION = 2**21, 16
MEDIA = "multi_modal_data"
PROMPT_KEYS = "prompt", "prompt_token_ids", MEDIA, "add_special_tokens", "cache_salt", "truncation_side"


class TokenizedPrompt(NamedTuple):
    text: str | None
    ids: list[int]
    salt: bytes
    conversation: Conversation | None
    images: tuple[ImageSpan, ...]


class Encoded(NamedTuple):
    text: str | None
    ids: list[int]
    images: tuple[ImageSpan, ...] = ()


class Truncation(NamedTuple):
    max_tokens: int
    keeps_end: bool

    def cut(self, ids: list[int], num_leading: int = 0, num_trailing: int = 0) -> list[int]:
        """Shorten `ids` to `max_tokens`. The special tokens that lead and trail them stay, as far as there is room."""
        num_leading = min(num_leading, self.max_tokens)
        num_trailing = min(num_trailing, self.max_tokens - num_leading)
        head = num_leading if self.keeps_end else self.max_tokens - num_trailing
        return ids[:head] + ids[len(ids) - (self.max_tokens - head) :]


class PromptTokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        chat_template: str | None,
        vocab_size: int,
        max_len: int,
        vision: Vision | None = None,
        why_no_vision: str = "",
    ) -> None:
        self._vision = vision
        self._why_no_vision = why_no_vision
        self.tokenizer = tokenizer
        self.chat_template = chat_template
        self.vocab_size = vocab_size
        self.max_len = max_len
        self._max_text_bytes = max(MAX_TEXT_BYTES, MAX_BYTES_PER_POSITION * max_len)
        self._leading, self._trailing = _added_tokens(tokenizer) if tokenizer else ([], [])
        # Prompts refer to these objects, so that a token takes 8 bytes and not 40.
        self._shared_ids = list(range(vocab_size))

    def need_tokenizer(self, param: str) -> Tokenizer:
        """Return the tokenizer, or refuse the field that needs it."""
        if self.tokenizer is None:
            raise InvalidRequestError(f"{param} needs a tokenizer, and skip_tokenizer_init loaded none", param)
        return self.tokenizer

    def share_ids(self, param: str, ids: list[int]) -> list[int]:
        """Return the tokenizer's ids as the objects that all prompts share, or refuse one that the model lacks."""
        if max(ids, default=0) >= self.vocab_size:
            checks.token_ids(param, ids, self.vocab_size)
        return list(map(self._shared_ids.__getitem__, ids))

    def start(self, prompts: Sequence[object], work: Callable[[], T]) -> Future[T]:
        """Do `work`, which encodes these prompts: at once if they are text, and otherwise in a thread for pictures.

        Pictures may take seconds, and must not take the threads that other requests need.
        """
        if threads := self._threads_for(prompts):
            return threads.submit(work)
        done: Future[T] = Future()
        done.set_result(work())
        return done

    def encode_all(self, prompts: Sequence[object], truncate_to: Sequence[int | None]) -> Generator[TokenizedPrompt]:
        """Yield what `encode` makes of each prompt, in order. To stop early, close it.

        Those with pictures are encoded ahead, several at once. A refusal is raised when its prompt's turn comes.
        """
        started: dict[int, Future[TokenizedPrompt]] = {}
        try:
            for index, prompt in enumerate(prompts):
                try:
                    threads = self._threads_for([prompt])
                except InvalidRequestError:  # `encode` will refuse it too.
                    break
                if threads:
                    started[index] = threads.submit(self.encode, prompt, truncate_to[index])
            for index, prompt in enumerate(prompts):
                yield started[index].result() if index in started else self.encode(prompt, truncate_to[index])
        finally:
            for future in started.values():
                future.cancel()

    def _threads_for(self, prompts: Sequence[object]) -> Executor | None:
        """Return the threads that load these prompts' pictures, or None if they have none."""
        if self._vision is None:
            return None
        sources = [source for prompt in prompts for source in _picture_sources(prompt)]
        return self._vision.loader.threads_for(sources) if sources else None

    def encode(self, prompt: object, truncate_to: int | None = None, *, must_fit: bool = True) -> TokenizedPrompt:
        """Check and tokenize a prompt. With `truncate_to`, only that many tokens stay; -1 is as many as fit."""
        fields = prompt_fields(prompt)
        truncation = self._truncation(truncate_to, fields.get("truncation_side", "left"))
        salt = digest_salt(checks.text("cache_salt", fields.get("cache_salt", "")).encode())
        chat = fields["conversation"] if isinstance(fields.get("conversation"), Conversation) else None
        param = "messages" if chat else "prompt"
        special = checks.flag("add_special_tokens", fields.get("add_special_tokens", chat is None))
        if chat:
            text, ids, images = self._encode_chat(CheckedConversation(chat), special, truncation, must_fit, salt)
        elif sources := _listed_pictures(fields.get(MEDIA)):
            text, ids, images = self._encode_with_media(fields, sources, special, must_fit, salt)
        elif "prompt_token_ids" in fields:
            text, ids, images = self._encode_ids(fields.get("prompt"), fields["prompt_token_ids"], truncation)
        else:
            text, ids, images = self._encode_plain(param, fields.get("prompt"), special, truncation, must_fit)
        if must_fit and not ids:
            raise InvalidRequestError(f"{param} must have at least one token", param)
        if must_fit and len(ids) >= self.max_len:
            self._refuse_length(param, str(len(ids)))
        if truncation and len(ids) > truncation.max_tokens:
            message = f"truncate_prompt_tokens cannot shorten a prompt with images, and this one has {len(ids)} tokens"
            raise InvalidRequestError(message, "truncate_prompt_tokens")
        return TokenizedPrompt(text, list(map(self._shared_ids.__getitem__, ids)), salt, chat, images)

    def _encode_ids(self, text: str | None, given: object, truncation: Truncation | None) -> Encoded:
        ids = checks.token_ids("prompt", given, self.vocab_size)
        if truncation and len(ids) > truncation.max_tokens:
            ids = truncation.cut(ids)
            text = self.tokenizer.decode(ids) if text and self.tokenizer else None
        return Encoded(text, ids)

    def _encode_plain(
        self, param: str, given: object, special: bool, truncation: Truncation | None, fit: bool
    ) -> Encoded:
        text = checks.text(param, given)
        ids = self._tokenize(param, text, special, truncation, fit) if text else []
        if truncation and len(ids) > truncation.max_tokens:
            text, ids = self._truncate(ids, special, truncation)
        return Encoded(text, checks.token_ids(param, ids, self.vocab_size))

    def _encode_chat(
        self, chat: CheckedConversation, special: bool, truncation: Truncation | None, fit: bool, salt: bytes
    ) -> Encoded:
        param = "messages"
        tokenizer = self.need_tokenizer(param)
        if not chat.picture_sources:
            [text] = chat.render(tokenizer, self.chat_template).pieces
            return self._encode_plain(param, text, special, truncation, fit)
        pieces, order = chat.render(tokenizer, self.chat_template, self._need_vision(param).placeholder)
        pictures = self._load_pictures(param, chat.picture_sources, salt)
        return self._encode_around(param, pieces, [pictures[index] for index in order], special, fit)

    def _encode_with_media(
        self, fields: dict[str, Any], sources: list[object], special: bool, fit: bool, salt: bytes
    ) -> Encoded:
        """Encode a text or ids in which the caller has put a placeholder for each picture."""
        vision = self._need_vision(MEDIA)
        if "prompt_token_ids" in fields:
            ids = checks.token_ids("prompt", fields["prompt_token_ids"], self.vocab_size)
            pictures = self._load_pictures(MEDIA, sources, salt)
            ids = vision.expand_ids(MEDIA, ids, pictures)
            return Encoded(fields.get("prompt"), ids, vision.spans(ids, pictures))
        pieces = checks.text("prompt", fields.get("prompt")).split(vision.placeholder)
        vision.check_count(MEDIA, len(pieces) - 1, len(sources))
        return self._encode_around("prompt", pieces, self._load_pictures(MEDIA, sources, salt), special, fit)

    def _encode_around(
        self, param: str, pieces: list[str], pictures: list[Picture], special: bool, fit: bool
    ) -> Encoded:
        """Encode pieces of text with a picture between each two. The prompt's text shows those as placeholders."""
        vision = self._need_vision(param)
        ids = self._encode_plain(param, vision.expand_text(pieces, pictures), special, None, fit).ids
        return Encoded(vision.placeholder.join(pieces), ids, vision.spans_of_text(ids, pieces, pictures))

    def _need_vision(self, param: str) -> Vision:
        if self._vision is None:
            raise InvalidRequestError(f"{param} has an image, and this model takes none: {self._why_no_vision}", param)
        return self._vision

    def _load_pictures(self, param: str, sources: list[object], salt: bytes) -> list[Picture]:
        """Load pictures for as long as they fit the context, which thus bounds their memory."""
        pictures, num_tokens = [], 0
        with contextlib.closing(self._need_vision(param).load(param, sources, salt)) as loaded:
            for picture in loaded:
                pictures.append(picture)
                num_tokens += count_tokens(picture)
                if num_tokens >= self.max_len:
                    self._refuse_length(param, f"at least {num_tokens}")
        return pictures

    def _truncation(self, truncate_to: int | None, side: object) -> Truncation | None:
        if side not in ("left", "right"):
            checks.refuse("truncation_side", '"left" or "right"', side)
        if truncate_to is None:
            return None
        return Truncation(self.max_len - 1 if truncate_to == -1 else truncate_to, keeps_end=side == "left")

    def _tokenize(self, param: str, text: str, special: bool, truncation: Truncation | None, fit: bool) -> list[int]:
        """Tokenize a text. One that has to `fit` and is far too long is judged, or truncated, from one end alone."""
        tokenizer, data = self.need_tokenizer(param), text.encode()
        bos = str(tokenizer.hf.bos_token or "")
        size = max(8 * self.max_len, TOKENIZED_AT_ONCE)
        while fit and size < len(data) and size <= self._max_text_bytes:
            if truncation and not truncation.keeps_end:
                part = data[:size].decode(errors="ignore")
            else:
                part = (bos if text.startswith(bos) else "") + data[-size:].decode(errors="ignore")
            ids = self._encode_text(tokenizer, part, special)
            if len(ids) >= self.max_len + TOKENS_NEAR_A_CUT:
                if not truncation or truncation.max_tokens >= self.max_len:
                    self._refuse_length(param, f"more than {len(ids) - TOKENS_NEAR_A_CUT}")
                return ids
            size *= 2
        if len(data) > self._max_text_bytes:
            sizes = f"its text has {len(data)} bytes, and the limit is {self._max_text_bytes}"
            raise InvalidRequestError(f"the prompt is too long to tokenize: {sizes}", param, "context_length_exceeded")
        return self._encode_text(tokenizer, text, special)

    def _encode_text(self, tokenizer: Tokenizer, text: str, special: bool) -> list[int]:
        if len(text.encode()) <= TOKENIZED_AT_ONCE:
            return tokenizer.encode(text, add_special_tokens=special)
        ids = encode_in_pieces(partial(tokenizer.encode, add_special_tokens=False), text)
        return [*self._leading, *ids, *self._trailing] if special else ids

    def _truncate(self, ids: list[int], special: bool, truncation: Truncation) -> tuple[str, list[int]]:
        """Cut a text's tokens, keeping BOS, which a model needs. Return the text that is left, and its tokens."""
        tokenizer = self.need_tokenizer("prompt")
        num_leading, num_trailing = (len(self._leading), len(self._trailing)) if special else (0, 0)
        starts_with_bos = ids[0] == tokenizer.hf.bos_token_id  # a chat template writes it into the text
        ids = truncation.cut(ids, max(num_leading, starts_with_bos), num_trailing)
        return tokenizer.decode(ids[num_leading : len(ids) - num_trailing]), ids

    def _refuse_length(self, param: str, count: str) -> NoReturn:
        # Clients look for the words "maximum context length", or "prompt is too long".
        origin = "" if param == "prompt" else f", made from {param}"
        raise InvalidRequestError(
            f"This model's maximum context length is {self.max_len} tokens, with the output, "
            f"and the prompt is too long: it has {count} tokens{origin}",
            param,
            "context_length_exceeded",
        )


def _added_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Find the special tokens that the tokenizer puts before a text, and those that it puts after."""
    bare, full = (tokenizer.encode("a", add_special_tokens=special) for special in (False, True))
    start = next((start for start in range(len(full)) if full[start : start + len(bare)] == bare), 0)
    return full[:start], full[start + len(bare) :]


def digest_salt(salt: bytes) -> bytes:
    """Shorten a salt of any length, since every record carries it."""
    return hashlib.sha256(salt).digest() if salt else b""


def prompt_fields(prompt: object) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, list):
        return {"prompt_token_ids": prompt}
    if not isinstance(prompt, Mapping):
        checks.refuse("prompt", 'a string, {"prompt": text} or {"prompt_token_ids": ids}', prompt)
    fields = {key: value for key, value in prompt.items() if value is not None}
    for key in fields.keys() - {*PROMPT_KEYS, "conversation"}:
        checks.refuse("prompt", f"a dict whose keys are among {', '.join(PROMPT_KEYS)}", key)
    return fields


def _listed_pictures(media: object) -> list[object]:
    """Return the pictures in a prompt's `multi_modal_data`."""
    if media is None:
        return []
    if not isinstance(media, Mapping):
        checks.refuse(MEDIA, 'a dict such as {"image": picture}', media)
    for kind, given in media.items():
        if kind != "image" and given is not None:
            raise InvalidRequestError(f"{MEDIA} has {kind!r}, and only images are supported", MEDIA)
    given = media.get("image")
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def _picture_sources(prompt: object) -> list[object]:
    if not isinstance(prompt, Mapping):
        return []
    if isinstance(chat := prompt.get("conversation"), Conversation):
        return picture_sources(chat.messages)
    return _listed_pictures(prompt.get(MEDIA))
