"""`relight bench profile`."""

import argparse
from pathlib import Path

from relight.cli.files import replacing
from relight.cli.flags import Commands
from relight.cli.subject import add_command, subject
from relight.core.errors import RelightError
from relight.core.options import EngineOptions
from relight.dropin.flags import add_engine_options
from relight.dropin.options import resolve


def register(kinds: Commands) -> None:
    summary = "Measure how long steps take on one device, for `relight plan`."
    parser = add_command(kinds, "profile", summary, "--output FILE ")
    parser.add_argument("--output", dest="json", type=Path, required=True, metavar="FILE", help="The profile, as JSON.")
    parser.add_argument("--quick", action="store_true", help="Save time, with fewer timings and less settling.")
    add_engine_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relight.bench.profile.file import write_profile
    from relight.bench.profile.run import measure

    with subject(arguments) as (model, options):
        _check(resolve(model, options).options)
        profile = measure(model, arguments.shape or model, options, quick=arguments.quick)
    with replacing(arguments.json) as new:
        write_profile(profile, new)
    engine = profile.engine
    print(f"{profile.model.name}, {engine.types} on {engine.device_name}: {len(profile.probes)} kinds of step")
    print(f"use it with: relight plan --profile {arguments.json}")


def _check(options: EngineOptions) -> None:
    if options.total_ranks > 1:
        raise RelightError("a profile is of one rank, from which the planner derives the rest; leave the sizes at 1")
    if options.max_drafts or options.drafting_options:
        raise RelightError("the planner does not simulate drafts; leave --speculative-model and its options out")
    if not options.enable_prefix_caching:
        raise RelightError("the profile keeps its contexts in the prefix cache; leave --no-enable-prefix-caching out")
