"""A plan as a picture."""

from pathlib import Path

from matplotlib.figure import Figure

from relight.planner.caveats import is_extrapolated
from relight.planner.report import describe_limits, name
from relight.planner.scenario import Scenario
from relight.planner.search.run import Plan


def draw(plan: Plan, scenario: Scenario, label: str, file: Path) -> None:
    """Each finalist's attainment against the rate. A cross marks a rate at which the queue kept growing."""
    figure, gpus = Figure(figsize=(8, 5.5), layout="constrained"), scenario.options.gpus
    axes = figure.add_subplot(xlabel="requests a second for each GPU", ylabel="SLO attainment, %", ylim=(0, 102))
    axes.set_title(f"{label}, simulated: {describe_limits(scenario)}", parse_math=False)
    for finalist in plan.ranked:
        outcomes = sorted(finalist.outcomes + finalist.further)
        points = {each: (each.rate / gpus, 100 * each.attainment) for each in outcomes}
        text = name(finalist.layout) + ", extrapolated" * is_extrapolated(finalist, scenario)
        style = "--" if finalist.layout.is_split else "-"
        [line] = axes.plot(*zip(*points.values(), strict=True), linestyle=style, marker=".", label=text)
        for each in outcomes:
            if each.overloaded:
                axes.plot(*points[each], marker="x", color=line.get_color())
    axes.axhline(100 * scenario.options.attainment, color="gray", linestyle=":")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center")
    figure.savefig(file, dpi=120)
