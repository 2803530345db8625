"""Takes a command line through the parsing and the checks of `relight serve`, with nothing started."""

import functools
import shlex
from typing import NamedTuple

from relight.cli import build_parser
from relight.cli.serve import read_command
from relight.core.options import EngineOptions
from relight.dropin.options import resolve
from relight.server.options import ServerOptions

parser = functools.cache(build_parser)


class Checked(NamedTuple):
    engine: EngineOptions
    server: ServerOptions
    notices: list[str]


def checked(flags="", model="m"):
    words = shlex.split(flags) if isinstance(flags, str) else flags
    command = read_command(parser().parse_args(["serve", str(model), *words]))
    options, notices = resolve(command.model, command.engine)
    return Checked(options, command.server, command.notices + notices)
