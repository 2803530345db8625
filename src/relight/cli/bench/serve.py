"""`relight bench serve`."""

import argparse
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from relight.bench.serve.options import ServeOptions
from relight.cli.files import check_distinct, check_writable, keep_earlier, plot_file, replacing, writing
from relight.cli.flags import Commands
from relight.core.declared import option
from relight.core.errors import RelightError, StartupError
from relight.core.flags import add_options, given_options


@dataclass(frozen=True)
class OutputOptions:
    save_result: bool = option(
        False, "Write vLLM's result JSON, a line for each rate. `--result-dir` and `--result-filename` imply it."
    )
    result_dir: str | None = option(
        None, "Folder of the result file, which is made if need be. Default: the current one."
    )
    result_filename: str | None = option(
        None, "Name of the result file. Default: from the backend, rate, model and date."
    )
    plot: str | None = option(None, "Draw the results against the rate in this file, such as `sweep.png`.")


def register(kinds: Commands) -> None:
    summary = "Put load on an OpenAI-compatible server, and measure its latency and throughput."
    parser = kinds.add_parser("serve", help=summary, description=summary, usage="%(prog)s [options]")
    parser.add_argument(
        "--request-rate",
        type=float,
        nargs="+",
        default=[math.inf],
        metavar="RATE",
        help="Requests a second; several rates make a sweep. Default: inf, which is all at once.",
    )
    parser.add_argument(
        "--burstiness",
        type=float,
        default=ServeOptions.burstiness,
        metavar="SHAPE",
        help="Shape of the gaps' gamma distribution: lower is burstier, inf is even. Default: 1, which is Poisson.",
    )
    parser.add_argument("--dataset", metavar="FILE", help="Short for --dataset-name sharegpt --dataset-path FILE.")
    add_options(parser, "benchmark", ServeOptions)
    add_options(parser, "output", OutputOptions)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from relight.bench.serve.report import compare, describe
    from relight.bench.serve.run import sweep

    keywords = _keywords(arguments)
    options, output = ServeOptions.from_keywords(keywords), OutputOptions(**given_options(arguments, OutputOptions))
    saving = output.save_result or output.result_dir or output.result_filename or options.save_detailed
    folder = Path(output.result_dir or "").expanduser()
    if saving:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        check_writable(folder / (output.result_filename or "result.json"))
    plot = plot_file(output.plot) if output.plot else None
    named = folder / output.result_filename if output.result_filename else None
    check_distinct({"--dataset-path": options.dataset_path, "--result-filename": named, "--plot": plot})
    results: list[dict[str, Any]] = []
    is_sweep = len(arguments.request_rate) > 1

    def save() -> None:
        file = named or folder / _default_name(results[0], is_sweep)
        if not named and len(results) == 1:  # a benchmark of another server may have ended in the same second
            keep_earlier(file)
        with replacing(file) as new:
            new.write_text("".join(json.dumps(each) + "\n" for each in results))

    try:
        for result in sweep(arguments.request_rate, **keywords):
            results.append(result)
            try:
                print(describe(result, options), end="\n\n" if is_sweep else "\n", flush=True)
            finally:  # after each, so that neither a closed pipe nor a sweep that is cut short loses any
                if saving:
                    save()
    finally:
        if plot and results:
            from relight.bench.serve.plot import draw

            with replacing(plot) as new:
                draw(results, options, new)
    if is_sweep:
        print(compare(results, options))
    if lost := next((result for result in results if not result["completed"]), None):
        raise RelightError(f"every request failed at rate {lost['request_rate']}: {next(iter(lost['failures']))}")


def _keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    keywords = given_options(arguments, ServeOptions) | {"burstiness": arguments.burstiness}
    if arguments.dataset is None:
        return keywords
    if arguments.dataset_path:
        raise StartupError("give --dataset or --dataset-path, not both")
    return {"dataset_name": "sharegpt", "dataset_path": arguments.dataset} | keywords


def _default_name(result: dict[str, Any], is_sweep: bool) -> str:
    model = re.sub(r"[^\w.-]", "_", Path(result["model_id"]).name)
    concurrency = f"-concurrency{result['max_concurrency']}" if result["max_concurrency"] else ""
    rate, suffix = ("sweep", "jsonl") if is_sweep else (f"{result['request_rate']}qps", "json")
    return f"{result['backend']}-{rate}{concurrency}-{model}-{result['date']}.{suffix}"
