"""What the runner knows of the hand-over."""

from relight.engine.step import KeyedBlock, Pull

FAILURES = OSError, RuntimeError, MemoryError, ValueError  # these cost a copy, and never the engine


class KVTransfer:
    """A rank's part in the hand-over, at three points of each step. An engine that does both jobs has none."""

    def drop_pulls(self, pull_ids: list[int]) -> None:
        """Let these pulls write nothing more. It is called before anything else of a step is queued."""

    def start_pulls(self, pulls: list[Pull]) -> None:
        """Start to copy blocks from other engines. It is called once the step's own copies are queued."""

    def prepare_offer(self, blocks: list[KeyedBlock]) -> None:
        """Make the checksums of blocks that will be offered. It is called once the forward pass is queued."""
