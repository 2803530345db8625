"""`relight plan`."""

import argparse
import contextlib
import importlib.util
from pathlib import Path

from relight.bench.workloads import SHAPES
from relight.cli.bench.serve import prepare_file, prepare_plot, writing
from relight.cli.bench.subject import save, shape_folder
from relight.cli.flags import Commands, add_model, add_options, given_model, given_options
from relight.core.errors import RelightError
from relight.planner.options import PlanOptions, WorkloadOptions

EXTRA = "simpy", "matplotlib"


def register(commands: Commands) -> None:
    summary = "Find the layout with the best goodput, colocated or split, by simulation."
    usage = "%(prog)s (MODEL | --shape SHAPE) --gpus N --ttft-ms MS --tpot-ms MS [options]"
    parser = commands.add_parser("plan", help=summary, description=summary, usage=usage)
    add_model(parser)
    parser.add_argument("--shape", choices=SHAPES, help="A built-in model, instead of MODEL.")
    parser.add_argument("--plot", default="plan.png", metavar="FILE", help="The attainment plot. Default: plan.png.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Also write the results to FILE.")
    add_options(parser, "cluster and limits", PlanOptions)
    add_options(parser, "workload, as for `relight bench serve`", WorkloadOptions)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if missing := [name for name in EXTRA if not importlib.util.find_spec(name)]:
        raise RelightError(f"`relight plan` needs {' and '.join(missing)}; install with: pip install 'relight[plan]'")
    options = PlanOptions.from_keywords(given_options(arguments, PlanOptions))
    if arguments.shape and (arguments.model or arguments.model_flag):
        raise RelightError("give a model or --shape, not both")
    if arguments.shape and options.hf_token:
        raise RelightError("--hf-token has no effect with --shape")
    label = arguments.shape or given_model(arguments)
    plot = prepare_plot(arguments.plot)
    if arguments.json:
        prepare_file(arguments.json)

    from relight.planner import report
    from relight.planner.inputs import read_scenario
    from relight.planner.plot import draw
    from relight.planner.progress import progress
    from relight.planner.search.run import Search
    from relight.planner.search.workers import workers

    with shape_folder(label) if arguments.shape else contextlib.nullcontext(label) as folder:
        scenario = read_scenario(folder, options, given_options(arguments, WorkloadOptions))
    with workers() as executor, progress() as show:
        plan = Search(scenario, executor, show).run()
    if not plan.ranked:
        raise RelightError(report.why_none(plan, scenario))
    model = "MODEL" if arguments.shape else label
    print(report.describe(plan, scenario, label, model), flush=True)
    save(arguments, report.as_json(plan, scenario, model))
    with writing(plot):
        draw(plan, scenario, label, plot)
    print(f"\nThe attainment plot is in {plot}.")
