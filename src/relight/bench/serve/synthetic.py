"""Made-up requests. Each run of a sweep has the same lengths and new tokens."""

import math
import random
import re
from collections.abc import Callable, Iterator
from itertools import count

from relight.bench.serve.options import ServeOptions
from relight.bench.serve.request import Request
from relight.bench.workloads import LAST_ID, WORKLOADS, random_ids
from relight.core.errors import StartupError
from relight.text.tokenizer import Tokenizer


def workload_runs(name: str, options: ServeOptions) -> Iterator[list[Request]]:
    workload = WORKLOADS[name]
    outputs = [output for _, output in workload.lengths()]
    for run in count(options.seed + 1):  # offline, run 0 is the warm-up
        yield list(map(Request, workload.prompts(run, options.vocab_size), outputs))


def random_runs(options: ServeOptions, tokenizer: Tokenizer | None) -> Iterator[list[Request]]:
    """With a tokenizer the prompts are text, whose length counts the special tokens that the server will add."""
    lengths = random_lengths(rng := random.Random(options.seed), options)
    words, special = (_words(tokenizer), len(tokenizer.encode(""))) if tokenizer else ([], 0)
    spell: Callable[[list[int]], str | list[int]] = tokenizer.decode if tokenizer else list

    def draw(length: int) -> list[int]:
        return rng.choices(words, k=length) if tokenizer else random_ids(rng, length, options.vocab_size)

    while True:
        prefix = draw(options.random_prefix_len)
        requests = []
        for number, (prompt, output) in enumerate(lengths):
            tokens = draw(prompt) if number % options.random_turns else prefix + draw(max(prompt - special, 1))
            requests.append(Request(spell(tokens), output))
        yield requests


def random_lengths(rng: random.Random, options: ServeOptions) -> list[tuple[int, int]]:
    """Draw the tokens that each request's prompt adds to the prefix or to its chat, and those of its output."""
    prompt, output, ratio = options.random_input_len, options.random_output_len, options.random_range_ratio
    return [(_vary(rng, prompt, ratio), _vary(rng, output, ratio)) for _ in range(options.num_prompts)]


def _vary(rng: random.Random, mean: int, ratio: float) -> int:
    return rng.randint(max(math.floor(mean * (1 - ratio)), 1), math.ceil(mean * (1 + ratio)))


def _words(tokenizer: Tokenizer) -> list[int]:
    """Tokens that are a space and a word. Unlike a row of arbitrary tokens, a row of these survives being text."""
    start = tokenizer.encode("a", add_special_tokens=False)
    words = [
        token
        for token in range(min(len(tokenizer.hf), LAST_ID))
        if re.fullmatch(r" [A-Za-z]+", text := tokenizer.token_text(token))
        and tokenizer.encode("a" + text, add_special_tokens=False) == [*start, token]
    ]
    if len(words) < 2:
        raise StartupError("this tokenizer has no whole words to make text of; send ids with --skip-tokenizer-init")
    return words
