"""`relight serve`."""

import argparse

from relight.cli.flags import Commands, add_model, add_options, given_model, given_options
from relight.core.options import EngineOptions
from relight.server.options import ServerOptions


def register(commands: Commands) -> None:
    summary = "Serve a model over OpenAI's HTTP API."
    parser = commands.add_parser("serve", help=summary, description=summary, usage="%(prog)s MODEL [options]")
    add_model(parser)
    add_options(parser, "server", ServerOptions)
    add_options(parser, "engine", EngineOptions)
    parser.set_defaults(run=run, sigterm_status=0)  # a signal is how a server is meant to end


def run(arguments: argparse.Namespace) -> None:
    from relight.server.run import serve

    server = ServerOptions(**given_options(arguments, ServerOptions))
    serve(given_model(arguments), server, given_options(arguments, EngineOptions))
