"""`relight serve`."""

import argparse
import logging
from pathlib import Path
from typing import Any, NamedTuple

from relight.cli.config_file import read_flags
from relight.cli.flags import Commands, Parser, add_model, given_model
from relight.core import log_format
from relight.core.declared import declared_options
from relight.core.errors import StartupError
from relight.core.options import EngineOptions
from relight.dropin.flags import add_engine_options, add_flags, given_engine_options, given_flags
from relight.dropin.options import resolve, translate
from relight.dropin.table import ENGINE_OPTIONS, SERVER_FLAGS
from relight.dropin.variables import read_server_variables
from relight.server.options import ServerOptions

logger = logging.getLogger(__name__)


class ServeCommand(NamedTuple):
    model: str
    server: ServerOptions
    engine: dict[str, Any]  # the given options, under Relight's own names
    log_level: str | None
    notices: list[str]  # The front adds those for the engine's variables, once it has started.


def register(commands: Commands) -> None:
    summary = "Serve a model over OpenAI's, Anthropic's and vLLM's HTTP APIs."
    parser = commands.add_parser("serve", help=summary, description=summary, usage="%(prog)s MODEL [options]")
    add_model(parser)
    add_config(parser)
    add_flags(parser, "server", ServerOptions, SERVER_FLAGS)
    add_engine_options(parser)
    # A signal is how a server is meant to end, and a server must go on when nobody reads its log.
    parser.set_defaults(run=run, parser=parser, sigterm_status=0, queues_stderr=True)


def add_config(parser: Parser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="YAML with flags; those on the command line win.")


def with_config(arguments: argparse.Namespace) -> argparse.Namespace:
    """Add the flags of the `--config` file to those that were typed, which win."""
    if not arguments.config:
        return arguments
    merged = vars(read_flags(arguments.config, arguments.parser))
    if arguments.model:
        merged["model_flag"] = None
    typed = {name: value for name, value in vars(arguments).items() if value is not None or name not in merged}
    return argparse.Namespace(**merged | typed)


def read_command(arguments: argparse.Namespace) -> ServeCommand:
    """Check the flags, the config file and the environment. Nothing is loaded or started."""
    arguments = with_config(arguments)
    model = given_model(arguments)
    given = given_flags(arguments, ServerOptions, SERVER_FLAGS) | given_engine_options(arguments)
    options, notices = translate(model, given, ENGINE_OPTIONS | SERVER_FLAGS, (EngineOptions, ServerOptions))
    variables = read_server_variables()
    for_server = {each.name: options.pop(each.name) for each in declared_options(ServerOptions) if each.name in options}
    server = ServerOptions(**variables.defaults | for_server)
    engine = resolve(model, options).options
    _check_adapter_names(engine, server)
    return ServeCommand(model, server, options, engine.log_level, notices + variables.notices)


def _check_adapter_names(engine: EngineOptions, server: ServerOptions) -> None:
    if taken := {each.lora_name for each in engine.lora_requests} & set(server.served_model_name or [engine.model]):
        raise StartupError(f"lora_modules has {min(taken)!r}, which is a name of the model; choose another")


def apply_logging(command: ServeCommand) -> None:
    """Set the log's format and level, and log the notices."""
    if command.server.log_format == "json":
        log_format.use_json()
    if command.log_level:
        logging.getLogger("relight").setLevel(command.log_level)
    for notice in command.notices:
        logger.warning("%s", notice)


def run(arguments: argparse.Namespace) -> None:
    command = read_command(arguments)
    apply_logging(command)

    from relight.server.run import serve

    serve(command.model, command.server, command.engine)
