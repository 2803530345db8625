"""`relight bench profile`."""

import argparse
from pathlib import Path

from relight.bench.workloads import SHAPES
from relight.cli.bench.subject import subject
from relight.cli.flags import Commands, add_engine_options, add_model
from relight.core import foreign
from relight.core.errors import RelightError
from relight.core.options import EngineOptions


def register(kinds: Commands) -> None:
    summary = "Measure how long steps take on one device, for `relight plan`."
    usage = "%(prog)s (MODEL | --shape SHAPE) --output FILE [options]"
    parser = kinds.add_parser("profile", help=summary, description=summary, usage=usage)
    add_model(parser)
    parser.add_argument("--shape", choices=SHAPES, help="A built-in model with random weights, instead of MODEL.")
    parser.add_argument("--output", dest="json", type=Path, required=True, metavar="FILE", help="The profile, as JSON.")
    add_engine_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relight.bench.profile.file import write_profile
    from relight.bench.profile.run import measure

    with subject(arguments) as (model, options):
        _check(EngineOptions(model, **foreign.translate(options)[0]))
        profile = measure(model, arguments.shape or model, options)
    write_profile(profile, arguments.json)
    engine = profile.engine
    print(f"{profile.model.name}, {engine.types} on {engine.device_name}: {len(profile.probes)} kinds of step")
    print(f"use it with: relight plan --profile {arguments.json}")


def _check(options: EngineOptions) -> None:
    if options.total_ranks > 1:
        raise RelightError("a profile is of one rank, from which the planner derives the rest; leave the sizes at 1")
    if options.most_drafts:
        raise RelightError("the planner does not simulate drafts; leave --speculative-model out")
    if not options.enable_prefix_caching:
        raise RelightError("the profile keeps its contexts in the prefix cache; leave --no-enable-prefix-caching out")
