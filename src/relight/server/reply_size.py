"""Bounds the memory that one request's outputs can take. It is decided before the request is accepted.

Each token that `max_tokens` allows counts in each sample, at an estimate for ordinary text. A position with k top
logprobs counts 20 + 8k bytes more, in the prompt too.
"""

from relight.core.errors import InvalidRequestError
from relight.core.params import SamplingParams
from relight.front.outputs.logprobs import FLAT_BYTES_PER_LOGPROB, FLAT_BYTES_PER_POSITION
from relight.front.request import Request

BYTES_PER_TOKEN = 80  # its id, time, logprob and text, and their copies in the last output
MAX_REPEATED = 2**22


def fitting_max_tokens(params: SamplingParams, max_len: int, vocab_size: int, max_bytes: int) -> int:
    """Choose `max_tokens` for a request that gives none: the rest of the context, or as much of it as can be held."""
    generated, scored = (vocab_size if asked == -1 else asked for asked in (params.logprobs, params.prompt_logprobs))
    room = max_bytes - min(max_len * _logprob_bytes(scored), max_bytes // 2)
    affordable = room // (params.width * (BYTES_PER_TOKEN + _logprob_bytes(generated)))
    return max(min(affordable, max_len), params.min_tokens, 1)


def score_bytes(requests: list[Request]) -> int:
    """Measure the memory that the prompts' logprobs will take."""
    return sum(
        len(each.prompt_ids) * _logprob_bytes(each.samples[0].record.sampling.prompt_logprobs) for each in requests
    )


def check_reply_size(requests: list[Request], max_bytes: int) -> None:
    """Refuse requests whose outputs could take more than `max_bytes` together."""
    samplings = [request.samples[0].record.sampling for request in requests]
    num_tokens = requests[0].params.width * sum(sampling.max_tokens for sampling in samplings)
    generated, scored = num_tokens * (BYTES_PER_TOKEN + _logprob_bytes(samplings[0].logprobs)), score_bytes(requests)
    if generated + scored <= max_bytes:
        return
    if scored > generated:
        param, cause = "prompt_logprobs", f"for {sum(len(each.prompt_ids) for each in requests)} prompt tokens"
    else:
        param, cause = "max_tokens", f"allows {num_tokens} tokens in all samples together, which"
    raise InvalidRequestError(
        f"{param} {cause} would take {(generated + scored) / 2**20:.0f} MiB, and the limit is {max_bytes / 2**20:.0f} "
        "MiB; split the request, or raise --max-reply-bytes",
        param,
    )


def check_repeats(requests: list[Request]) -> None:
    """Refuse a reply that repeats long prompts for many choices."""
    top_logprobs = requests[0].samples[0].record.sampling.prompt_logprobs or 0
    size = (requests[0].params.n - 1) * (1 + top_logprobs) * sum(len(each.prompt_ids) for each in requests)
    if size > MAX_REPEATED:
        raise InvalidRequestError(
            f"n would have the reply repeat {size} prompt tokens and top logprobs, and the limit is {MAX_REPEATED}", "n"
        )


def _logprob_bytes(num_top_logprobs: int | None) -> int:
    if num_top_logprobs is None:
        return 0
    return FLAT_BYTES_PER_POSITION + FLAT_BYTES_PER_LOGPROB * (1 + num_top_logprobs)
