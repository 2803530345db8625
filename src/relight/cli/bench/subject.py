"""The flags that every benchmark has: the model that it runs, and the file that its results go to."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from relight.bench.workloads import SHAPES
from relight.cli.flags import Commands, Parser, add_engine_options, add_model, given_engine_options, given_model
from relight.core import foreign, speculative
from relight.core.errors import RelightError
from relight.core.options import EngineOptions


def add_benchmark(kinds: Commands, name: str, summary: str) -> Parser:
    usage = "%(prog)s (MODEL | --shape SHAPE) [options]"
    parser = kinds.add_parser(name, help=summary, description=summary, usage=usage)
    add_model(parser)
    parser.add_argument("--shape", choices=SHAPES, help="A built-in model with random weights, instead of MODEL.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Also write the results to FILE.")
    add_engine_options(parser)
    return parser


@contextmanager
def subject(arguments: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    """The model and its engine options."""
    options = speculative.respell(given_engine_options(arguments))
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        raise RelightError(f"cannot write {arguments.json}: it must be a file in a folder that exists")
    if arguments.shape and (arguments.model or arguments.model_flag):
        raise RelightError("give a model or --shape, not both")
    with ExitStack() as folders:
        if arguments.shape:
            model = folders.enter_context(shape_folder(arguments.shape))
            options = {"load_format": "dummy", "skip_tokenizer_init": True} | options
        else:
            model = given_model(arguments)
        if (draft := str(options.get("speculative_model"))) in SHAPES and not Path(draft).is_dir():
            if options.get("load_format") != "dummy" and not options.get("use_dummy_weights"):
                raise RelightError(f"the draft {draft} has random weights, so it needs --shape or --load-format dummy")
            options["speculative_model"] = folders.enter_context(shape_folder(draft))
        yield model, options


@contextmanager
def shape_folder(shape: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix=f"{shape}-") as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[shape]))
        yield folder


def vocab_size(model: str, options: dict[str, Any]) -> int:
    from relight.front.checkpoint.config import describe_model
    from relight.front.checkpoint.hub import model_folder

    checked = EngineOptions(model, **foreign.translate(options)[0])
    return describe_model(model_folder(checked), checked.hf_overrides).vocab_size


def save(arguments: argparse.Namespace, results: dict[str, Any]) -> None:
    if file := arguments.json:
        try:
            file.write_text(json.dumps({"version": 1} | results, indent=2) + "\n")
        except OSError as error:
            raise RelightError(f"cannot write {file}: {error.strerror}") from None
