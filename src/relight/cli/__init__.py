"""The `relight` command. A command imports what it needs when it runs, so that `--help` answers at once."""

import logging
import signal
from collections.abc import Sequence

from relight.cli import bench, chat, generate, plan, run_batch, serve
from relight.cli.flags import Parser
from relight.cli.signals import exit_on_signals
from relight.core import log_format, logs
from relight.core.errors import RelightError
from relight.core.version import VERSION

INTERRUPTED = 128 + signal.SIGINT


def build_parser() -> Parser:
    parser = Parser(prog="relight", description="An LLM inference and serving engine.")
    parser.set_defaults(default_log_level=logging.INFO, sigterm_status=128 + signal.SIGTERM, queues_stderr=False)
    parser.add_argument("--version", action="version", version=f"relight {VERSION}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in serve, run_batch, generate, chat, bench, plan:
        command.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if arguments.queues_stderr:
        logs.queue_stderr()
    log_format.use_text()
    logging.getLogger("relight").setLevel(arguments.default_log_level)
    try:
        with exit_on_signals({signal.SIGINT: INTERRUPTED, signal.SIGTERM: arguments.sigterm_status}):
            arguments.run(arguments)
    except RelightError as error:
        log_format.show_fatal_error(error)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0
