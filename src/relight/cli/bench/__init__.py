"""`relight bench`."""

from relight.cli.bench import chaos, offline, profile, serve, soak
from relight.cli.flags import Commands


def register(commands: Commands) -> None:
    parser = commands.add_parser("bench", help="Measure speed and reliability.")
    kinds = parser.add_subparsers(metavar="KIND", required=True)
    for kind in offline, serve, profile, chaos, soak:
        kind.register(kinds)
