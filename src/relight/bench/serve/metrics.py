"""From the times of chunks to the figures of a result.

The duration runs from the start of the schedule to the end of the last reply. Throughput counts completed requests.

The *send lag* is how long after it was due a request left the client, and the *read lag* is how long a ready event
waits in a sending process.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from relight.bench.client import Usage
from relight.bench.serve.load import Trace
from relight.bench.serve.messages import Outcome
from relight.bench.serve.options import ServeOptions
from relight.bench.serve.request import Request
from relight.text.tokenizer import Tokenizer

Result = dict[str, Any]

HARMLESS_LAG_MS = 5


@dataclass(frozen=True)
class Timing:
    """One request, in seconds from the start of the run. One that failed has no chunks and no output."""

    sent: float
    chunks: list[float]
    input_len: int
    output_len: int
    cached_len: int

    def latencies(self, metric: str) -> list[float]:
        if not self.chunks:
            return []
        first, last = self.chunks[0], self.chunks[-1]
        if metric == "itl":
            return [later - earlier for earlier, later in pairwise(self.chunks)]
        if metric == "tpot":
            return [(last - first) / (self.output_len - 1)] if self.output_len > 1 else []
        return [(first if metric == "ttft" else last) - self.sent]

    def meets(self, limits: dict[str, float]) -> bool:
        return all(1000 * value <= limit for metric, limit in limits.items() for value in self.latencies(metric))


def summarize(requests: list[Request], trace: Trace, options: ServeOptions, tokenizer: Tokenizer | None) -> Result:
    timings = [_timing(*pair, trace.began, tokenizer) for pair in zip(requests, trace.outcomes, strict=True)]
    completed = [timing for timing in timings if timing.chunks]
    duration, limits = trace.ended - trace.began, options.limits()
    inputs, outputs = sum(t.input_len for t in completed), sum(t.output_len for t in completed)
    good = sum(timing.meets(limits) for timing in completed)
    result: Result = {
        "duration": duration,
        "completed": len(completed),
        "failed": len(timings) - len(completed),
        "failures": dict(Counter(o.reply.error for o in trace.outcomes if o.reply.error).most_common()),
        "total_input_tokens": inputs,
        "total_cached_tokens": sum(timing.cached_len for timing in completed),
        "total_output_tokens": outputs,
        "total_chunks": sum(len(timing.chunks) for timing in completed),
        "request_throughput": len(completed) / duration,
        "slo_ms": limits,
        "slo_attainment": good / len(timings) if limits else None,
        "request_goodput": good / duration if limits else None,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
        "max_output_tokens_per_s": _busiest_second(completed, duration),
        "max_concurrent_requests": _max_at_once(completed),
    }
    for metric in options.metrics():
        result |= _statistics(metric, _latencies(completed, metric), options.percentiles())
    result |= _statistics("send_lag", [outcome.sent - outcome.due for outcome in trace.outcomes], [99])
    result |= _statistics("read_lag", [lag for outcome in trace.outcomes for lag in outcome.read_lags], [99])
    result["warnings"] = _lag_warnings(result, completed)
    if guessed := sum(not (outcome.reply.usage or outcome.reply.error) for outcome in trace.outcomes):
        source = "their text" if tokenizer else "their chunks"
        result["warnings"].append(f"{guessed} replies had no usage, so their tokens were counted from {source}")
    replies = [outcome.reply for outcome in trace.outcomes if not outcome.reply.error]
    if options.random_turns > 1 and options.sends_ids and not all(reply.token_ids for reply in replies):
        result["warnings"].append("the server ignores return_token_ids, so later turns lack the replies; send text")
    return result | _details(timings, trace.outcomes) if options.save_detailed else result


def _timing(request: Request, outcome: Outcome, began: float, tokenizer: Tokenizer | None) -> Timing:
    reply, usage = outcome.reply, outcome.reply.usage or Usage()
    input_len, output_len = usage.prompt_tokens, usage.completion_tokens
    if input_len is None and isinstance(request.prompt, list):
        input_len = len(request.prompt)
    elif input_len is None:
        input_len = len(tokenizer.encode(str(request.prompt))) if tokenizer else 0
    if reply.error:
        return Timing(outcome.sent - began, [], input_len, 0, 0)
    if output_len is None:
        output_len = len(tokenizer.encode(reply.text, add_special_tokens=False)) if tokenizer else len(reply.times)
    cached_len = (usage.prompt_tokens_details.cached_tokens or 0) if usage.prompt_tokens_details else 0
    return Timing(outcome.sent - began, [time - began for time in reply.times], input_len, output_len, cached_len)


def _latencies(timings: list[Timing], metric: str) -> list[float]:
    return [value for timing in timings for value in timing.latencies(metric)]


def _statistics(name: str, seconds: list[float], percentiles: list[float]) -> dict[str, float]:
    """Zeros where there is nothing to measure, as in vLLM's results."""
    values = 1000 * np.array(seconds or [0.0])
    found = {"mean": values.mean(), "median": np.median(values), "std": values.std()}
    found |= {f"p{percentile:g}": np.percentile(values, percentile) for percentile in percentiles}
    return {f"{statistic}_{name}_ms": float(value) for statistic, value in found.items()}


def _busiest_second(completed: list[Timing], duration: float) -> float:
    """A chunk does not say how many tokens it has, so a reply's tokens are shared equally among its chunks."""
    tokens = np.zeros(int(duration) + 1)
    for timing in completed:
        np.add.at(tokens, np.array(timing.chunks, dtype=int), timing.output_len / len(timing.chunks))
    return float(tokens.max())


def _max_at_once(completed: list[Timing]) -> int:
    changes = sorted(change for timing in completed for change in ((timing.sent, 1), (timing.chunks[-1], -1)))
    return max(accumulate(step for _, step in changes), default=0)


def _lag_warnings(result: Result, completed: list[Timing]) -> list[str]:
    """Lag spoils a result once it is large beside the latency that it distorts."""
    warnings = []
    for lag, metric, share, effect in [
        ("send_lag", "ttft", 0.1, "requests left up to {:.0f} ms late, so the arrivals were not as asked"),
        ("read_lag", "itl", 0.5, "chunks were read up to {:.0f} ms late, so the latencies include the client's own"),
    ]:
        typical = _statistics(metric, _latencies(completed, metric), [])[f"median_{metric}_ms"]
        if (late := result[f"p99_{lag}_ms"]) > max(HARMLESS_LAG_MS, share * typical):
            warnings.append(f"{effect.format(late)}; raise --processes, or give the client more cores")
    return warnings


def _details(timings: list[Timing], outcomes: list[Outcome]) -> Result:
    return {
        "input_lens": [timing.input_len for timing in timings],
        "output_lens": [timing.output_len for timing in timings],
        "start_times": [timing.sent for timing in timings],
        "ttfts": [sum(timing.latencies("ttft"), 0.0) for timing in timings],
        "itls": [timing.latencies("itl") for timing in timings],
        "generated_texts": [outcome.reply.text for outcome in outcomes],
        "errors": [outcome.reply.error or "" for outcome in outcomes],
    }
