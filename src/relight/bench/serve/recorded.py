"""Requests from a file: ShareGPT's conversations, or one prompt a line."""

import logging
import random
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from relight.bench.serve.entries import mended, read_entries
from relight.bench.serve.options import ServeOptions
from relight.bench.serve.request import Request
from relight.core import checks
from relight.core.errors import InvalidRequestError, StartupError
from relight.text.chat import Conversation, render
from relight.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

SHORTEST, LONGEST_PROMPT, LONGEST_TOTAL = 4, 1024, 2048  # tokens; vLLM's bounds, so that results compare


def sharegpt_runs(file: str, options: ServeOptions, tokenizer: Tokenizer) -> Iterator[list[Request]]:
    exchanges = _exchanges(file)
    random.Random(options.seed).shuffle(exchanges)

    def fitting() -> Iterator[Request]:
        for question, answer in exchanges:
            prompt_len = len(tokenizer.encode(prompt := mended(question)))
            output_len = options.sharegpt_output_len or len(tokenizer.encode(mended(answer)))
            long_enough = prompt_len >= SHORTEST and (options.sharegpt_output_len or output_len >= SHORTEST)
            if long_enough and prompt_len <= LONGEST_PROMPT and prompt_len + output_len <= LONGEST_TOTAL:
                yield Request(prompt, output_len)

    yield from _runs(fitting(), file, options)
    raise StartupError(
        f"{file} has no conversation with a prompt of {SHORTEST} to {LONGEST_PROMPT} tokens, "
        f"a reply of at least {SHORTEST}, and at most {LONGEST_TOTAL} in all"
    )


def custom_runs(file: str, options: ServeOptions, tokenizer: Tokenizer | None) -> Iterator[list[Request]]:
    requests = [_custom_request(place, entry, options.custom_output_len) for place, entry in read_entries(file)]
    random.Random(options.seed).shuffle(requests)
    if tokenizer and options.applies_template:
        return _runs((_as_chat(request, tokenizer) for request in requests), file, options)
    return _runs(requests, file, options)


def _runs(requests: Iterable[Request], file: str, options: ServeOptions) -> Iterator[list[Request]]:
    """Each run takes the next requests, and random picks once there are no more. Ends only if there are none."""
    rng, unused, used = random.Random(options.seed), iter(requests), list[Request]()
    while True:
        used += (run := list(islice(unused, options.num_prompts)))
        if not used:
            return
        if missing := options.num_prompts - len(run):
            logger.warning("%s has only %d usable entries, so %d requests are repeats", file, len(used), missing)
        yield run + rng.choices(used, k=missing)


def _exchanges(file: str) -> list[tuple[str, str]]:
    """The first two turns of each conversation that has them."""
    exchanges, malformed = [], []
    for place, entry in read_entries(file):
        match entry:
            case {"conversations": [{"value": str(question)}, {"value": str(answer)}, *_]}:
                exchanges.append((question, answer))
            case {"conversations": [] | [_]}:
                pass  # the published file has thousands of these
            case _:
                malformed.append(place)
    rule = 'expected "conversations", a list of turns with a "value" string'
    if malformed and not exchanges:
        raise StartupError(f"{malformed[0]}: {rule}")
    if not exchanges:
        raise StartupError(f"{file} has no conversation of two turns or more")
    if malformed:
        logger.warning("%s: %s; skipped %d such entries", malformed[0], rule, len(malformed))
    return exchanges


def _custom_request(place: str, entry: Any, output_len: int) -> Request:
    if not isinstance(entry, dict) or not isinstance(prompt := entry.get("prompt"), str) or not prompt:
        raise StartupError(f'{place}: expected an object whose "prompt" is a string that is not empty')
    length = entry.get("output_tokens") if output_len == -1 else output_len
    if (isinstance(length, float) and length.is_integer()) or (isinstance(length, str) and length.isdecimal()):
        length = int(length)  # as pandas and spreadsheets write a whole number
    try:
        return Request(mended(prompt), checks.integer("output_tokens", length, 1))
    except InvalidRequestError as error:
        raise StartupError(f"{place}: {error}") from None


def _as_chat(request: Request, tokenizer: Tokenizer) -> Request:
    if not tokenizer.hf.chat_template:
        raise StartupError("the tokenizer has no chat template; add --skip-chat-template")
    return Request(render(tokenizer, Conversation([{"role": "user", "content": request.prompt}])), request.max_tokens)
