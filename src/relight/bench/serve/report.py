"""Results as text."""

from relight.bench.acceptance import describe_acceptance
from relight.bench.serve.metrics import Result
from relight.bench.serve.options import ServeOptions

MAX_FAILURES_SHOWN = 3


def describe(result: Result, options: ServeOptions) -> str:
    rate = "all at once" if result["request_rate"] == "inf" else f"at {result['request_rate']:g} a second"
    facts = [
        ("completed", f"{result['completed']:,}, {result['request_throughput']:,.2f} a second"),
        ("failed", f"{result['failed']:,}"),
        *(("", f"{count} x {error}") for error, count in list(result["failures"].items())[:MAX_FAILURES_SHOWN]),
        ("input tokens", f"{result['total_input_tokens']:,}, of which {result['total_cached_tokens']:,} cached"),
        ("output tokens", f"{result['total_output_tokens']:,} in {result['total_chunks']:,} chunks"),
        ("output tokens/s", f"{result['output_throughput']:,.1f}, peak {result['max_output_tokens_per_s']:,.0f}"),
        ("total tokens/s", f"{result['total_token_throughput']:,.1f}"),
        ("most in flight", f"{result['max_concurrent_requests']:,}"),
        ("client lag, p99", f"{result['p99_send_lag_ms']:.1f} ms sending, {result['p99_read_lag_ms']:.1f} ms reading"),
    ]
    if accepted := describe_acceptance(result):
        facts.append(("acceptance", accepted))
    if result["slo_ms"]:
        facts.append(("SLO attainment", f"{result['slo_attainment']:.1%} within {describe_limits(result)}"))
        facts.append(("goodput", f"{result['request_goodput']:,.2f} a second"))
    statistics = ["mean", *shown_statistics(options)]
    latencies = [["ms", *statistics]] + [
        [metric.upper(), *(f"{result[f'{statistic}_{metric}_ms']:,.2f}" for statistic in statistics)]
        for metric in options.metrics()
    ]
    title = f"{result['num_prompts']:,} requests {rate}, in {result['duration']:,.2f} s"
    return "\n".join([title, *(f"  {name:<17} {value}" for name, value in facts), table(latencies)])


def compare(results: list[Result], options: ServeOptions) -> str:
    """A sweep, with a row for each rate."""
    columns = [
        ("rate", "request_rate", "g"),
        ("failed", "failed", ",.0f"),
        ("requests/s", "request_throughput", ",.2f"),
        ("output tokens/s", "output_throughput", ",.1f"),
    ]
    if options.goodput:
        columns += [("attainment", "slo_attainment", ".1%"), ("goodput", "request_goodput", ",.2f")]
    highest = shown_statistics(options)[-1]
    columns += [(f"{highest} {metric.upper()} ms", f"{highest}_{metric}_ms", ",.1f") for metric in options.metrics()]
    rows = [[format(float(result[key]), style) for _, key, style in columns] for result in results]
    return table([[title for title, _, _ in columns], *rows])


def describe_limits(result: Result) -> str:
    return ", ".join(f"{metric.upper()} {limit:g} ms" for metric, limit in result["slo_ms"].items())


def shown_statistics(options: ServeOptions) -> list[str]:
    return ["median", *(f"p{percentile:g}" for percentile in options.percentiles())]


def table(rows: list[list[str]], left: int = 0) -> str:
    """The first `left` columns are aligned to the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    styles = [f"{'<' if index < left else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join("".join(f"  {cell:{style}}" for cell, style in zip(row, styles, strict=True)) for row in rows)
