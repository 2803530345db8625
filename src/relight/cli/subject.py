"""The model that a benchmark runs or a plan is for: a checkpoint, or a built-in shape."""

import argparse
import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from relight.bench.workloads import SHAPES
from relight.cli.files import add_json, check_writable
from relight.cli.flags import Commands, Parser, add_model, given_model
from relight.core.errors import RelightError
from relight.dropin.flags import add_engine_options, given_engine_options
from relight.dropin.log_level import apply_log_level
from relight.dropin.options import resolve, translate

logger = logging.getLogger(__name__)


def add_command(commands: Commands, name: str, summary: str, required: str = "") -> Parser:
    usage = f"%(prog)s (MODEL | --shape SHAPE) {required}[options]"
    parser = commands.add_parser(name, help=summary, description=summary, usage=usage)
    add_model(parser)
    parser.add_argument("--shape", choices=SHAPES, help="A built-in model with random weights, instead of MODEL.")
    return parser


def add_benchmark(kinds: Commands, name: str, summary: str) -> Parser:
    parser = add_command(kinds, name, summary)
    add_json(parser)
    add_engine_options(parser)
    return parser


def model_or_shape(arguments: argparse.Namespace) -> AbstractContextManager[str]:
    """Provide the model's hub id or folder. The folder of a `--shape` lasts as long as the `with` block."""
    if arguments.shape and (arguments.model or arguments.model_flag):
        raise RelightError("give a model or --shape, not both")
    return shape_folder(arguments.shape) if arguments.shape else nullcontext(given_model(arguments))


@contextmanager
def subject(arguments: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    """Provide a benchmark's model, and its engine options under Relight's own names."""
    check_writable(arguments.json)
    with ExitStack() as folders:
        model = folders.enter_context(model_or_shape(arguments))
        options, notices = translate(model, given_engine_options(arguments))
        for notice in notices:
            logger.warning("%s", notice)
        if arguments.shape:
            options = {"load_format": "dummy", "skip_tokenizer_init": True} | options
        draft = str(options.get("speculative_model"))
        if draft in SHAPES and not Path(draft).is_dir():
            if options.get("load_format") != "dummy":
                raise RelightError(f"the draft {draft} has random weights, so it needs --shape or --load-format dummy")
            options["speculative_model"] = folders.enter_context(shape_folder(draft))
        apply_log_level(resolve(model, options).options)
        yield model, options


@contextmanager
def shape_folder(shape: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix=f"{shape}-") as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[shape]))
        yield folder


def vocab_size(model: str, options: dict[str, Any]) -> int:
    from relight.front.checkpoint.config import describe_served
    from relight.front.checkpoint.hub import model_folder

    checked = resolve(model, options).options
    return describe_served(model_folder(checked), checked).vocab_size
