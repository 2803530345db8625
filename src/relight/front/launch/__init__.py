"""Where the children run: on this machine, or on a Ray cluster."""

from typing import Protocol

from relight.core.options import EngineOptions
from relight.front.child import Child
from relight.front.launch.local import LocalLauncher


class Launcher(Protocol):
    """One serves all replicas, each from its own thread."""

    def launch(self, replica: int) -> list[Child] | None:
        """A process for each rank, in the place of that rank's earlier ones. None while there is no room yet."""

    def close(self) -> None:
        """Once all children are closed."""


def choose_launcher(options: EngineOptions, environment: dict[str, str]) -> Launcher:
    return LocalLauncher(options, environment)
