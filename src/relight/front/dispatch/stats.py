"""What the front counts about its requests, for `/metrics` and the statistics log."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from prometheus_client import Histogram, Metric

from relight.core.handover import Arrival
from relight.front.request import Request, Sample

FIRST_TOKEN_SECONDS = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80]
FIRST_TOKEN_SECONDS += [160, 640, 2560]
TOKEN_SECONDS = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80]
REQUEST_SECONDS = [0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680]
STEP_TOKENS: list[float] = [1, *(2**power for power in range(3, 15))]
SMALL_COUNTS = [1, 2, 5, 10, 20]

HISTOGRAMS: dict[str, tuple[Sequence[float], str]] = {
    "time_to_first_token_seconds": (FIRST_TOKEN_SECONDS, "From arrival to the first token."),
    "inter_token_latency_seconds": (TOKEN_SECONDS, "Between two tokens of a sequence."),
    "request_time_per_output_token_seconds": (TOKEN_SECONDS, "A request's mean time between tokens."),
    "e2e_request_latency_seconds": (REQUEST_SECONDS, "From arrival to the end."),
    "request_queue_time_seconds": (REQUEST_SECONDS, "From arrival to the first step."),
    "request_prefill_time_seconds": (REQUEST_SECONDS, "From the first step to the first token."),
    "request_decode_time_seconds": (REQUEST_SECONDS, "From the first token to the end."),
    "request_inference_time_seconds": (REQUEST_SECONDS, "From the first step to the end."),
    "request_params_n": (SMALL_COUNTS, "Outputs of a request."),
    "request_num_preemptions": ([0, *SMALL_COUNTS], "Times that a request's sequences were sent back to wait."),
    "iteration_tokens_total": (STEP_TOKENS, "Tokens computed in a step."),
}
LENGTH_HISTOGRAMS = {
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_prefill_kv_computed_tokens": "Tokens in a prompt that were not found in the cache.",
    "request_generation_tokens": "Tokens in all of a request's outputs.",
    "request_max_num_generation_tokens": "Tokens in a request's longest output.",
    "request_params_max_tokens": "A request's limit on each output.",
}
OWN_HISTOGRAMS = {
    "request_hand_over_wait_seconds": (FIRST_TOKEN_SECONDS, "From the first token to the pull."),
    "request_hand_over_seconds": (FIRST_TOKEN_SECONDS, "From the pull to the arrival of its KV."),
}


class Outcome(NamedTuple):
    """How a request ended, as its reader sees it."""

    request: Request
    finish_reasons: list[str]  # one for each output
    lengths: list[int]
    max_tokens: int


class Snapshot(NamedTuple):
    counts: Counter[str]
    finishes: Counter[str]  # outputs, by their finish reason
    accepted_at: Counter[int]  # drafted tokens that were kept, by their position in the draft
    histograms: dict[str, Metric]  # with no labels


class Stats:
    """The metrics have vLLM's names where it has them. The dispatcher's lock guards all of this."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._finishes = Counter(dict.fromkeys(["stop", "length", "abort", "error"], 0))
        self._accepted_at: Counter[int] = Counter()
        self._histograms: dict[str, Histogram] = {}
        self._length_bounds: list[float] = []
        self._add_histograms("vllm", HISTOGRAMS)
        self._add_histograms("relight", OWN_HISTOGRAMS)

    def fit_to(self, max_model_len: int) -> None:
        """Make the histograms of lengths, with buckets up to this limit. It is settled before the first request."""
        sizes = (first * 10**power for power in itertools.count() for first in (1, 2, 5))
        bounds: list[float] = list(itertools.takewhile(lambda size: size <= max_model_len, sizes))
        if bounds != self._length_bounds:
            self._length_bounds = bounds
            self._add_histograms("vllm", {name: (bounds, meaning) for name, meaning in LENGTH_HISTOGRAMS.items()})

    def snapshot(self) -> Snapshot:
        histograms = {name: family for name, histogram in self._histograms.items() for family in histogram.collect()}
        return Snapshot(self.counts.copy(), self._finishes.copy(), self._accepted_at.copy(), histograms)

    def _add_histograms(self, prefix: str, described: Mapping[str, tuple[Sequence[float], str]]) -> None:
        for name, (bounds, meaning) in described.items():
            self._histograms[name] = Histogram(f"{prefix}:{name}", meaning, registry=None, buckets=bounds)

    def note_step(self, computed: int, sampled: list[Sample], now: float) -> None:
        """Count a step. A sample is listed once for each new token, and tokens of one step share its wait equally."""
        if computed:
            self._histograms["iteration_tokens_total"].observe(computed)
        observe_gap = self._histograms["inter_token_latency_seconds"].observe
        for sample, count in Counter(sampled).items():
            gaps = count if count < len(sample.times) else count - 1  # no gap leads to the first token
            for _ in range(gaps):
                observe_gap((now - sample.times[-1 - gaps]) / gaps)
            if count > 1:  # All but the last were drafted.
                self._accepted_at.update(range(count - 1))
        for request in {sample.request for sample in sampled if sample.request.metrics.first_token_time == now}:
            self.counts.update(prompt_tokens=len(request.prompt_ids), prefix_cache_hits=request.num_cached_tokens)
            self.counts["host_cache_hits"] += request.num_cached_on_host
            self._histograms["time_to_first_token_seconds"].observe(now - request.metrics.arrival_time)

    def note_arrival(self, arrival: Arrival) -> None:
        self.counts.update({"failed_pulls": 1} if arrival.error else {"pulls": 1, "pulled_tokens": arrival.num_tokens})
        self.counts["tokens_to_pull"] += arrival.num_tokens

    def note_finished(self, outcome: Outcome) -> None:
        request, times = outcome.request, outcome.request.metrics
        self._finishes.update(outcome.finish_reasons)
        scheduled, first, end = times.first_scheduled_time, times.first_token_time, times.finished_time
        if scheduled and not first and request.params.prompt_logprobs is not None:  # its prompt was only scored
            self.counts["prompt_tokens"] += 1 + request.num_scored
        if not (scheduled and first and end):
            return
        longest = max(outcome.lengths)
        values = {
            "e2e_request_latency_seconds": end - times.arrival_time,
            "request_queue_time_seconds": scheduled - times.arrival_time,
            "request_prefill_time_seconds": first - scheduled,
            "request_decode_time_seconds": end - first,
            "request_inference_time_seconds": end - scheduled,
            "request_prompt_tokens": len(request.prompt_ids),
            "request_prefill_kv_computed_tokens": len(request.prompt_ids) - request.num_cached_tokens,
            "request_num_preemptions": request.num_preemptions,
            "request_generation_tokens": sum(outcome.lengths),
            "request_max_num_generation_tokens": longest,
            "request_params_max_tokens": outcome.max_tokens,
            "request_params_n": request.params.n,
        }
        if longest > 1:
            values["request_time_per_output_token_seconds"] = (end - first) / (longest - 1)
        for name, value in values.items():
            self._histograms[name].observe(value)
        if times.hand_over_start_time and times.hand_over_end_time:
            self._histograms["request_hand_over_wait_seconds"].observe(times.hand_over_start_time - first)
            self._histograms["request_hand_over_seconds"].observe(times.hand_over_end_time - times.hand_over_start_time)
