"""Moves KV from a prefill engine's ranks to a decode engine's, whatever their layouts."""

from relight.engine.step import Pull

FAILURES = OSError, RuntimeError, MemoryError, ValueError  # these cost a copy, and never the engine


class KVTransfer:
    """A rank's part in it, at three points of each step. An engine that does both jobs has none."""

    def drop(self, pull_ids: list[int]) -> None:
        """Before anything else."""

    def pull(self, pulls: list[Pull]) -> None:
        """Once the step's copies are queued."""

    def checksum(self, blocks: dict[int, bytes]) -> None:
        """Once its pass is queued."""
