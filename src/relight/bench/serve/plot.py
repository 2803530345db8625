"""A sweep as a picture. Importing this needs matplotlib."""

import math
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from relight.bench.serve.metrics import Result
from relight.bench.serve.options import ServeOptions
from relight.bench.serve.report import describe_limits, shown_statistics

FORMATS = sorted(FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"})  # that one needs TeX
COLUMNS = 3


def draw(results: list[Result], options: ServeOptions, file: Path) -> None:
    """Against the rate on offer: attainment, throughput, and each latency with its limit."""
    results = sorted(results, key=lambda result: float(result["request_rate"]))
    rates = [float(result["request_rate"]) for result in results]
    places = [*range(len(rates))] if math.inf in rates else rates  # infinity has no place on a scale

    def series(key: str, scale: float = 1) -> list[float]:
        return [scale * result[key] for result in results]

    panels: list[tuple[str, dict[str, list[float]], float | None]] = []  # title, lines, limit
    if options.goodput:
        panels.append(("SLO attainment, %", {describe_limits(results[0]): series("slo_attainment", 100)}, None))
    panels.append(("Tokens a second", {"output": series("output_throughput")}, None))
    for metric in options.metrics():
        lines = {statistic: series(f"{statistic}_{metric}_ms") for statistic in shown_statistics(options)}
        panels.append((f"{metric.upper()}, ms", lines, options.limits().get(metric)))

    rows, columns = math.ceil(len(panels) / COLUMNS), min(len(panels), COLUMNS)
    figure = Figure(figsize=(4.5 * columns, 3.4 * rows), layout="constrained")
    figure.suptitle(results[0]["model_id"], parse_math=False)
    for number, (title, lines, limit) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number, title=title, xlabel="requests a second")
        for label, values in lines.items():
            axes.plot(places, values, marker="o", label=label)
        if limit is not None:
            axes.axhline(limit, color="gray", linestyle="--", label="limit")
        axes.set_xticks(places, [f"{rate:g}" for rate in rates])
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(file, dpi=120)
