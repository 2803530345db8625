"""An encoder keeps nothing between steps, so its sequences take rows and no blocks."""

from relight.core.messages import GroupLoad
from relight.engine.kv.manager import Hit, KVCacheManager
from relight.engine.kv.sequence_kv import SequenceKV

NO_HIT = Hit(position=0, num_cached=0, num_seen=0, groups=[], keys=[], num_on_device=0)


class NoCache(KVCacheManager):
    """Finds nothing, and has room for every sequence. It hashes no tokens either."""

    def find(self, kv: SequenceKV, max_position: int, *, can_pull: bool = False) -> Hit:
        return NO_HIT

    def pages_to_place(self, hit: Hit) -> int:
        return 0

    def place(self, kv: SequenceKV, hit: Hit, row: int) -> bool:
        kv.row = row
        kv.blocks_end = kv.capacity = len(kv.tokens)
        return True

    def publish_tail(self, kv: SequenceKV, end: int) -> None:
        """Publish nothing."""

    def group_loads(self) -> tuple[GroupLoad, ...]:
        return ()

    def release(self, kv: SequenceKV) -> None:
        kv.row = -1
        kv.blocks_end = kv.capacity = kv.num_committed = 0
