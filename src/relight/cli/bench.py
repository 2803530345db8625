"""`relight bench`."""

import argparse
import dataclasses
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from relight.bench.workloads import SHAPES, WORKLOADS
from relight.cli.flags import Commands, add_model, add_options, given_model, given_options
from relight.core import checks
from relight.core.errors import RelightError
from relight.core.options import EngineOptions

if TYPE_CHECKING:
    from relight.bench.offline import Measurement


def register(commands: Commands) -> None:
    kinds = commands.add_parser("bench", help="Measure speed.").add_subparsers(metavar="KIND", required=True)
    summary = "Time workloads through LLM.generate."
    usage = "%(prog)s (MODEL | --shape SHAPE) [options]"
    parser = kinds.add_parser("offline", help=summary, description=summary, usage=usage)
    add_model(parser)
    parser.add_argument("--shape", choices=SHAPES, help="A built-in model with random weights, instead of MODEL.")
    parser.add_argument("--workload", choices=WORKLOADS, nargs="+", default=["single"], help="Default: single.")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="Report the median of N runs. Default: 3.")
    parser.add_argument("--vs", choices=["transformers"], help="Also run this peer, on the same device and type.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Also write the results to FILE.")
    add_options(parser, "engine", EngineOptions)
    parser.set_defaults(run=run_offline)


def run_offline(arguments: argparse.Namespace) -> None:
    from relight.bench.offline import measure

    runs, options = checks.integer("--runs", arguments.runs, 1, 1000), given_options(arguments, EngineOptions)
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        raise RelightError(f"cannot write {arguments.json}: it must be a file in a folder that exists")
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.shape:
            model = given_model(arguments)
        elif arguments.model or arguments.model_flag:
            raise RelightError("give a model or --shape, not both")
        else:
            model, options = folder, {"load_format": "dummy", "skip_tokenizer_init": True} | options
            Path(folder, "config.json").write_text(json.dumps(SHAPES[arguments.shape]))
        results = []
        for result in measure(model, arguments.shape or model, arguments.workload, runs, arguments.vs, options):
            print(_report(result), flush=True)
            results.append(dataclasses.asdict(result))
            if arguments.json:  # after each, so that a peer that fails later loses nothing
                _write(arguments.json, json.dumps({"version": 1, "results": results}, indent=2) + "\n")


def _write(file: Path, text: str) -> None:
    try:
        file.write_text(text)
    except OSError as error:
        raise RelightError(f"cannot write {file}: {error.strerror}") from None


def _report(result: "Measurement") -> str:
    def shown(figure: float) -> str:
        return f"{figure:,.{3 if result.unit == 'seconds' else 1}f} {result.unit}"

    lines = [
        f"{result.model}, {result.workload}: {result.dtype} on {result.device}, median of {len(result.seconds)}",
        f"  relight       {shown(result.figure)}",
        f"  limit         {shown(result.limit)}, of which this is {result.share_of_limit:.0%}",
        f"  peak memory   {result.peak_memory_bytes / 2**30:.2f} GiB",
    ]
    if result.peer_figure:
        lines.append(f"  {result.peer:<13} {shown(result.peer_figure)}; relight is {result.speedup:.2f}x as fast")
    return "\n".join(lines)
