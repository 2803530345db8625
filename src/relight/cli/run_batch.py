"""`relight run-batch`."""

import argparse
import asyncio
import contextlib
import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING

from relight.cli import serve, transfers
from relight.cli.files import check_distinct, check_writable
from relight.cli.flags import Commands, add_model
from relight.core.collector import settle_collector
from relight.core.declared import declared_options
from relight.core.errors import StartupError
from relight.core.flags import count
from relight.dropin.flags import add_engine_options, add_flags
from relight.dropin.table import SERVER_FLAGS
from relight.server.options import REPLY_OPTIONS, ServerOptions

if TYPE_CHECKING:
    from relight.server.offline import OfflineBatch

logger = logging.getLogger(__name__)

# The server's options that apply to a line. All others but the log's format concern HTTP.
LINE_OPTIONS = *REPLY_OPTIONS, "served_model_name", "trust_request_chat_template", "max_body_bytes", "max_reply_bytes"


def register(commands: Commands) -> None:
    summary = "Run a file of requests in OpenAI's batch format. Run again, it goes on where it stopped."
    usage = "%(prog)s -i FILE -o FILE --model MODEL [options]"
    parser = commands.add_parser("run-batch", help=summary, description=summary, usage=usage)
    add_model(parser)
    serve.add_config(parser)
    add = parser.add_argument
    add("-i", "--input-file", metavar="FILE", help="The requests, one on each line: a path, or a URL to GET.")
    add("-o", "--output-file", metavar="FILE", help="The results, in the same order: a path, or a URL to PUT.")
    add("--output-tmp-dir", type=Path, metavar="FOLDER", help="Where the results are written before an upload.")
    add("--state-dir", metavar="FOLDER", help="Folder for the journal. Default: it is FILE.journal, beside the output.")
    add("--max-inflight", type=count, metavar="N", help="Most samples at once. Default: twice --max-num-seqs.")
    add("--enable-metrics", action=argparse.BooleanOptionalAction, help="Serve Prometheus metrics during the run.")
    add("--host", "--url", metavar="HOST", help="Address of the metrics. Default: 127.0.0.1.")
    add("--port", type=int, metavar="N", help="Port of the metrics. Default: 8000.")
    add("--enable-force-include-usage", action=argparse.BooleanOptionalAction, help="Every result has usage anyway.")
    others = {each.name for each in declared_options(ServerOptions)} - {*LINE_OPTIONS, "log_format"}
    add_flags(parser, "requests", ServerOptions, SERVER_FLAGS, without=others)
    add_engine_options(parser)
    parser.set_defaults(run=run, parser=parser)


def run(arguments: argparse.Namespace) -> None:
    command, arguments = serve.read_command(arguments), serve.with_config(arguments)
    _check(arguments)
    serve.apply_logging(command)

    from relight.front.journal.journal import Journal
    from relight.server.offline import OfflineBatch

    (path, is_hidden), batch, is_delivered = _journal_path(arguments), None, False
    check_distinct({"--input-file": arguments.input_file, "--output-file": arguments.output_file, "the journal": path})
    try:
        with Journal(path) as journal:
            batch = OfflineBatch(journal)
            batch.read_input(transfers.read_pieces(arguments.input_file), command.server.max_body_bytes)
            _run_lines(batch, command, arguments)
            _deliver(batch, arguments)
            is_delivered = True
    finally:
        if (batch and not batch.is_bound) or (is_hidden and is_delivered):  # It holds no work that could be lost.
            path.unlink(missing_ok=True)
            if is_hidden:
                with contextlib.suppress(OSError):
                    path.parent.rmdir()
    if not is_hidden:
        logger.info("the journal %s is no longer needed, except to write the same results again", path)


def _check(arguments: argparse.Namespace) -> None:
    """Find what is wrong with the flags, before any work is done."""
    if not arguments.input_file or not arguments.output_file:
        raise StartupError("give the requests with -i, and the file for the results with -o")
    if arguments.max_inflight is not None and arguments.max_inflight < 1:
        raise StartupError(f"--max-inflight must be at least 1, got {arguments.max_inflight}")
    if not transfers.is_url(arguments.output_file):
        check_writable(Path(arguments.output_file).expanduser())
        if arguments.output_tmp_dir:
            logger.warning("--output-tmp-dir has no effect: the output is no URL")
    elif arguments.output_tmp_dir and not arguments.output_tmp_dir.is_dir():
        raise StartupError(f"--output-tmp-dir must be a folder that exists, got {arguments.output_tmp_dir}")
    if not arguments.enable_metrics and (arguments.host, arguments.port) != (None, None):
        logger.warning("--host and --port have no effect without --enable-metrics")


def _journal_path(arguments: argparse.Namespace) -> tuple[Path, bool]:
    """Put the journal beside the output, or for a URL or a device under XDG's folder. Say if it is hidden there."""
    from relight.server.durable.state import JOURNAL_NAME, default_folder, make_private

    output = Path(arguments.output_file).expanduser()
    is_device = output.absolute().is_relative_to("/dev/fd") or output.absolute().parent == Path("/dev")
    if arguments.state_dir:
        folder = Path(arguments.state_dir).expanduser()
    elif transfers.is_url(arguments.output_file):
        folder = default_folder(transfers.shown(arguments.output_file), "batch")
    elif is_device:
        folder = default_folder(transfers.shown(arguments.input_file), "batch")
    else:
        return output.with_name(f"{output.name}.journal"), False
    make_private(folder)
    return folder / JOURNAL_NAME, not arguments.state_dir


def _run_lines(batch: "OfflineBatch", command: serve.ServeCommand, arguments: argparse.Namespace) -> None:
    from relight.cli.batch_progress import BatchProgress
    from relight.dropin.async_llm import AsyncLLM
    from relight.server.limiter import RequestLimiter
    from relight.server.metrics import serving_metrics
    from relight.server.served import ServedModel

    with AsyncLLM(command.model, **command.engine) as llm:
        served = ServedModel(llm, command.server.served_model_name or [command.model], RequestLimiter(command.server))
        batch.bind(served)
        counts = batch.batch
        num_done = counts.output.num_lines + counts.errors.num_lines
        logger.info("%d of %d requests are to be run", counts.num_lines - num_done, counts.num_lines)
        settle_collector()
        began = time.monotonic()
        metrics = serving_metrics(served) if arguments.enable_metrics else contextlib.nullcontext()
        with metrics, BatchProgress(num_done, counts.num_lines) as progress:
            asyncio.run(batch.run(served, arguments.max_inflight, progress.advance))
        seconds, (stats, status) = time.monotonic() - began, llm.stats()
        tokens = status["computed_tokens"], stats.counts["generation_tokens"]
        logger.info("computed %d tokens and generated %d in %.2f s", *tokens, seconds)


def _deliver(batch: "OfflineBatch", arguments: argparse.Namespace) -> None:
    if transfers.is_url(arguments.output_file):
        transfers.upload(arguments.output_file, batch.results(), arguments.output_tmp_dir)
    else:
        transfers.write_file(Path(arguments.output_file).expanduser(), batch.results())
    batch.note_delivered()
    counts = batch.batch
    logger.info("wrote %d results to %s", counts.num_lines, transfers.shown(arguments.output_file))
    if counts.errors.num_lines:
        logger.warning('%d of the requests failed; their results have an "error"', counts.errors.num_lines)
