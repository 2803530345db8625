"""The logprobs of one generated token, as chat and Responses give them."""

from collections.abc import Callable

from relight.core import checks
from relight.core.outputs import Logprob
from relight.server.encoding import Json
from relight.server.openai.envelope import floored
from relight.text.tokenizer import Tokenizer


def checked_top_logprobs(count: int, max_logprobs: int) -> int:
    """Check the field `top_logprobs`. The input processor checks -1, which asks for the whole vocabulary."""
    return checks.integer("top_logprobs", count, -1, *(() if max_logprobs < 0 else (max_logprobs,)))


def describe_token(
    entries: dict[int, Logprob], num_top_logprobs: int, tokenizer: Tokenizer, token_name: Callable[[int], str]
) -> Json:
    """Describe a position, whose first entry is the token that was generated."""
    described = [
        {"token": token_name(token), "logprob": floored(entry.logprob), "bytes": list(tokenizer.token_bytes(token))}
        for token, entry in entries.items()
    ]
    return described[0] | {"top_logprobs": described if num_top_logprobs < 0 else described[:num_top_logprobs]}
