import math
import statistics
from itertools import pairwise

import pytest

from relight.bench.client import Reply, Usage
from relight.bench.serve.arrivals import arrival_times
from relight.bench.serve.load import Trace
from relight.bench.serve.messages import Outcome
from relight.bench.serve.metrics import summarize
from relight.bench.serve.options import ServeOptions
from relight.bench.serve.request import Request
from relight.text.tokenizer import Tokenizer


def outcome(sent, times, tokens, error=None, late=0.0, read_lag=0.0, text=""):
    reply = Reply(text, times=[100 + time for time in times], usage=tokens and Usage(10, tokens), error=error)
    return Outcome(0, 100 + sent - late, 100 + sent, reply, [read_lag])


def summary(*outcomes, tokenizer=None, **keywords):
    requests = [Request([1, 2, 3], 9)] * len(outcomes)
    return summarize(requests, Trace(100, 104, list(outcomes)), ServeOptions(**keywords), tokenizer)


def test_the_figures_follow_their_definitions():
    result = summary(
        outcome(0.0, [0.1, 0.2, 0.5], 5),  # in three chunks; meets both limits
        outcome(0.2, [0.5, 1.5], 2),  # misses the limit on TPOT alone
        outcome(1.6, [1.8], 1),  # has no TPOT to miss
        outcome(1.7, [1.75], 7, error="lost"),
        goodput=["ttft:350", "tpot:150"],
        metric_percentiles="0,99.9",
        save_detailed=True,
    )
    expected = {"duration": 4, "completed": 3, "failed": 1, "total_input_tokens": 30, "total_output_tokens": 8}
    expected |= {"request_throughput": 0.75, "output_throughput": 2, "total_token_throughput": 9.5, "total_chunks": 6}
    expected |= {"slo_attainment": 0.5, "request_goodput": 0.5, "max_output_tokens_per_s": 6}
    expected |= {"mean_ttft_ms": 200, "p0_ttft_ms": 100, "p99.9_ttft_ms": 299.8, "max_concurrent_requests": 2}
    expected |= {"mean_tpot_ms": 550, "std_tpot_ms": 450, "median_itl_ms": 300, "median_e2el_ms": 500}
    assert {key: result[key] for key in expected} == pytest.approx(expected)
    assert (result["failures"], result["warnings"]) == ({"lost": 1}, [])
    assert (result["output_lens"], result["errors"]) == ([5, 2, 1, 0], ["", "", "", "lost"])
    assert result["ttfts"] == pytest.approx([0.1, 0.3, 0.2, 0])


def test_only_the_chosen_metrics_are_reported_and_goodput_needs_limits():
    result = summary(outcome(0, [0.1], 1), percentile_metrics="ttft")
    assert [key in result for key in ("p99_ttft_ms", "p99_tpot_ms", "ttfts")] == [True, False, False]
    assert (result["request_goodput"], result["slo_attainment"]) == (None, None)


def test_without_usage_tokens_are_counted_from_the_text_or_else_the_chunks(tiny):
    silent = outcome(0, [0.1, 0.2], None, text="#####")
    for tokenizer, count, source in (Tokenizer(tiny), 5, "their text"), (None, 2, "their chunks"):
        result = summary(silent, tokenizer=tokenizer)
        assert (result["total_input_tokens"], result["total_output_tokens"]) == (3, count)
        assert result["warnings"][0].endswith(source)


@pytest.mark.parametrize(
    ("lag", "times", "warning"),
    [
        ({"late": 0.05}, [0.1, 0.11], "requests left up to 50 ms late"),
        ({"read_lag": 0.02}, [0.1, 0.11], "chunks were read up to 20 ms late"),
        ({"late": 0.05, "read_lag": 0.02}, [2, 3], None),
    ],
)
def test_the_clients_lag_is_a_warning_only_where_it_is_large_beside_the_latency(lag, times, warning):
    warnings = summary(outcome(0, times, 2, **lag))["warnings"]
    assert [each.partition(",")[0] for each in warnings] == ([warning] if warning else [])


@pytest.mark.parametrize("burstiness", [0.25, 1, 4, math.inf])
def test_gaps_have_the_mean_of_the_rate_and_the_spread_of_the_gamma_distribution(burstiness):
    times = arrival_times(10_000, 50, burstiness, seed=0)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert times[-1] == pytest.approx(200)
    assert statistics.stdev(gaps) * 50 == pytest.approx(burstiness**-0.5, rel=0.05, abs=1e-6)


def test_arrivals_follow_the_seed_and_an_infinite_rate_is_all_at_once():
    assert arrival_times(5, 2, 1, seed=1) == arrival_times(5, 2, 1, seed=1) != arrival_times(5, 2, 1, seed=2)
    assert arrival_times(3, math.inf, 1, seed=0) == [0, 0, 0]
