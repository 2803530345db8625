"""A record while an engine works on it."""

from collections.abc import Sequence as Tokens

from relight.core.lora import NO_SLOT
from relight.core.messages import Finish
from relight.core.record import Record
from relight.core.rope import Rope
from relight.engine.kv.sequence_kv import SequenceKV, root_key
from relight.engine.scheduler.frequencies import choose_frequencies
from relight.engine.step import Chunk, Step, needs_history, on_device

IN_FLIGHT = on_device(0)


class Sequence:
    """Has tokens that are known and tokens that are computed. A step spends its budget on the difference.

    `kv.num_committed <= num_scheduled <= len(tokens) + num_pending`. The first counts finished steps, and the second
    counts the steps in flight too, as if all their drafts stood.
    """

    # Without slots, CPython reads the attributes of an object that has 30 or more by a slower path.
    __slots__ = (
        "__weakref__", "_block_size", "_max_fed", "_max_scheduled", "_rope", "_salt", "_spans", "adapter", "awaits_kv",
        "awaits_mask", "call", "done", "hands_over", "id", "is_split", "kv", "len_at_wait", "lora_slot", "max_len",
        "may_draft", "needs_history", "next_scored", "num_cached", "num_cached_on_host", "num_history_sent",
        "num_pending", "num_preemptions", "num_scheduled", "num_to_compute", "num_unverified", "offer", "placement",
        "priority", "prompt_len", "retunes_after", "rope_length", "sampling", "seed", "started", "tokens",
        "waiting_since", "was_raised",
    )  # fmt: skip

    def __init__(self, record: Record, block_size: int, rope: Rope | None = None) -> None:
        self.id = record.id
        self.sampling = record.sampling
        self.adapter = record.adapter
        self.seed = record.seed
        self.priority = record.priority
        self.call = record.call
        self.may_draft = record.drafted and not record.hands_over
        self.hands_over = record.hands_over
        self.offer = record.offer if record.offer and record.offer.blocks else None
        self.is_split = self.hands_over or self.offer is not None  # whether the KV connector has a part in it
        self.needs_history = needs_history(record.sampling)
        self.tokens = record.prompt + record.output
        self.prompt_len = len(record.prompt)
        self.max_len = self.prompt_len + record.sampling.max_tokens
        # The last token that this engine samples is never fed back.
        self._max_fed = min(self.max_len - 1, len(self.tokens)) if self.hands_over else self.max_len - 1
        # The first prompt position whose logprob the front still lacks.
        self.next_scored = self.prompt_len if self.sampling.prompt_logprobs is None else record.num_prompt_logprobs + 1

        self.placement = 0  # new each time that it gets a row and blocks, and 0 while it has none
        self.lora_slot = NO_SLOT  # of its adapter, in its latest placement
        self.num_scheduled = 0
        self.num_pending = 0  # tokens that steps in flight are sampling
        self.num_unverified = 0  # drafts in those steps
        self.num_history_sent = 0  # tokens that its row has been sent, if it `needs_history`
        self.num_cached: int | None = None  # prompt tokens that were found in the cache when it first ran
        self.num_cached_on_host = 0  # those of them that follow the first block which came from the host tier
        self.num_preemptions = 0  # that have not been reported yet
        self.started = 0.0  # when it first ran, in seconds since the epoch
        self.awaits_kv = False  # whether it sits steps out while another engine's KV is copied into its blocks
        self.awaits_mask = False  # whether it sits steps out until a costly grammar's next mask is made
        self.done = False

        self.num_to_compute = 0  # as of its last lookup in the cache while it waited, if there was one
        self.waiting_since = 0.0  # on the clock of `Aging`
        self.len_at_wait = 0  # how many tokens it had when it began to wait
        self.was_raised = False  # whether `Aging` has changed its priority

        self._block_size = block_size
        self._salt = record.cache_salt
        self._spans = record.images
        self._rope = rope
        self.retune()

    def retune(self) -> None:
        """Take the RoPE frequencies for the tokens known now, and with them new keys. It must hold no blocks."""
        self.rope_length, self.retunes_after = choose_frequencies(self._rope, self.prompt_len, len(self.tokens))
        root = root_key(self._salt, self.rope_length)
        self.kv = SequenceKV(self.tokens, self.prompt_len, self._block_size, root, self._spans)
        self._max_scheduled = max(self.prompt_len, min(self._max_fed, self.retunes_after))

    @property
    def num_unscheduled(self) -> int:
        if self.awaits_kv or self.awaits_mask:
            return 0
        end = len(self.tokens) + self.num_pending
        return (end if end < self._max_scheduled else self._max_scheduled) - self.num_scheduled  # `min` is far slower

    @property
    def num_reusable(self) -> int:
        """How many tokens may come from the cache: all before the first whose logits are needed."""
        return (self.next_scored if self.next_scored < self.prompt_len else len(self.tokens)) - 1

    @property
    def first_cut(self) -> int:
        """The first position at which its next chunk may end."""
        return self.num_scheduled + 1

    def last_cut(self, end: int) -> int:
        """Return the last position up to `end` at which its next chunk may end, or else that chunk's start."""
        return end

    def shares_adapter(self, other: "Sequence") -> bool:
        return bool(self.adapter and other.adapter and self.adapter.hash == other.adapter.hash)

    def closes_step(self, step: Step, max_tokens: int) -> bool:
        """Say whether `step`, which has just admitted it, should admit no more, even if it has budget left."""
        return False

    def make_chunk(self, start: int, end: int, samples: bool) -> Chunk:
        """Describe positions `start` up to `end` for the runner. A decode's token may still be in flight."""
        tokens = self.tokens[start:end] or [IN_FLIGHT]
        return Chunk(self.id, self.placement, self.kv.row, start, end, tokens, samples, self.rope_length)

    def add_drafts(self, chunk: Chunk, earlier: Tokens[int], drafts: Tokens[int]) -> None:
        """Lengthen its newest chunk, a decode, by drafts. They count as accepted until `note_verdict` is called."""
        chunk.earlier, chunk.drafts = earlier, drafts
        chunk.tokens += drafts
        chunk.end += len(drafts)
        self.num_scheduled += len(drafts)
        self.num_pending += len(drafts)
        self.num_unverified += len(drafts)

    def note_verdict(self, num_drafts: int, num_accepted: int) -> None:
        """Take the rejected drafts of its oldest chunk in flight out of what is scheduled."""
        self.num_scheduled -= num_drafts - num_accepted
        self.num_pending -= num_drafts - num_accepted
        self.num_unverified -= num_drafts

    def append(self, token: int) -> Finish | None:
        """Add a sampled token, and return why the sequence has finished, if it has."""
        self.tokens.append(token)
        self.num_pending -= 1
        if token in self.sampling.stop_ids:
            return "stop"
        return "length" if len(self.tokens) == self.max_len else None
