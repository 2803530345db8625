"""A record while an engine works on it."""

from relight.core.handover import Arrival
from relight.core.messages import Finish
from relight.core.record import Record
from relight.core.rope import Rope
from relight.engine.kv.pool import block_key, root_key
from relight.engine.scheduler.frequencies import choose_frequencies


class Sequence:
    """Tokens known and tokens computed; a step spends its budget on the difference.

    `num_computed <= num_scheduled <= len(tokens) + num_pending`. The first counts finished steps, the second steps
    in flight too.
    """

    # Without slots, CPython reads the attributes of an object that has 30 or more by a slower path.
    __slots__ = (
        "__weakref__", "_block_size", "_keys", "_max_fed", "_max_scheduled", "_rope", "_salt", "arrival",
        "awaits_mask", "blocks", "done", "draft_blocks", "drafted", "epoch", "group", "hands_over", "id", "len_at_wait",
        "max_len", "next_scored", "num_cached", "num_computed", "num_pending", "num_scheduled", "num_to_compute",
        "offer", "priority", "prompt_len", "pull", "retunes_after", "rope_length", "row", "sampling", "seed", "started",
        "tokens", "waiting_since", "was_raised",
    )  # fmt: skip

    def __init__(self, record: Record, block_size: int, rope: Rope | None = None) -> None:
        self.id = record.id
        self.sampling = record.sampling
        self.seed = record.seed
        self.priority = record.priority
        self.group = record.group
        self.drafted = record.drafted and not record.hands_over
        self.hands_over = record.hands_over
        self.offer = record.offer if record.offer and record.offer.blocks else None
        self.tokens = record.prompt + record.output
        self.prompt_len = len(record.prompt)
        self.max_len = self.prompt_len + record.sampling.max_tokens
        # The last token that this engine samples is never fed back.
        self._max_fed = min(self.max_len - 1, len(self.tokens)) if self.hands_over else self.max_len - 1
        # The first prompt position whose logprob the front still lacks.
        self.next_scored = self.prompt_len if self.sampling.prompt_logprobs is None else record.num_prompt_logprobs + 1

        self.row = -1  # in the device's per-sequence tables, while it runs
        self.blocks: list[int] = []
        self.num_computed = 0
        self.num_scheduled = 0
        self.num_pending = 0  # tokens that steps in flight are sampling
        self.draft_blocks = 0  # how many of its first blocks are known to be full in the draft model's cache
        self.num_cached: int | None = None  # found in the cache when it first ran
        self.started = 0.0  # when that was
        self.epoch = 0  # rises whenever it loses its blocks, which voids its part in the steps in flight
        self.pull = 0  # the one that is filling its blocks, if any
        self.arrival: Arrival | None = None  # what came of that, until the front has been told
        self.awaits_mask = False  # whether it sits steps out until a costly grammar's next mask is made
        self.done = False

        self.num_to_compute = 0  # as of its last lookup in the cache while it waited, if there was one
        self.waiting_since = 0.0  # on the clock of `Aging`
        self.len_at_wait = 0  # how many tokens it had then
        self.was_raised = False  # whether `Aging` has changed its priority

        self._block_size = block_size
        self._salt = record.salt
        self._rope = rope
        self.retune()

    def retune(self) -> None:
        """Take the RoPE frequencies for the tokens known now. It must hold no blocks."""
        self.rope_length, self.retunes_after = choose_frequencies(self._rope, self.prompt_len, len(self.tokens))
        self._keys = [root_key(self._salt, self.rope_length)]
        self._max_scheduled = max(self.prompt_len, min(self._max_fed, self.retunes_after))

    @property
    def num_unscheduled(self) -> int:
        if self.pull or self.awaits_mask:
            return 0
        return min(len(self.tokens) + self.num_pending, self._max_scheduled) - self.num_scheduled

    @property
    def num_reusable(self) -> int:
        """How many tokens may come from the cache: all before the first whose logits are needed."""
        return (self.next_scored if self.next_scored < self.prompt_len else len(self.tokens)) - 1

    def key(self, end: int) -> bytes:
        """The key of the block, full or not, whose last token is `tokens[end - 1]`."""
        size = self._block_size
        num_full, rest = divmod(end, size)
        for index in range(len(self._keys) - 1, num_full):
            self._keys.append(block_key(self._keys[-1], self.tokens[index * size : (index + 1) * size]))
        return block_key(self._keys[num_full], self.tokens[end - rest : end]) if rest else self._keys[num_full]

    def keys(self, end: int) -> list[bytes]:
        """One for each block of `tokens[:end]`."""
        size = self._block_size
        return [self.key(min(start + size, end)) for start in range(0, end, size)]

    def append(self, token: int) -> Finish | None:
        self.tokens.append(token)
        self.num_pending -= 1
        if token in self.sampling.stop_ids:
            return "stop"
        return "length" if len(self.tokens) == self.max_len else None
