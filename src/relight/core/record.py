"""The record: everything that an engine needs to continue a sequence. Whatever is on the device is only a cache."""

import msgspec

from relight.core.handover import Offer
from relight.core.images import ImageSpan
from relight.core.lora import Adapter

BATCH_PRIORITY = 2**63  # of a batch's lines: behind any that a request can name, and they yield to all of those


class ThinkingBudget(msgspec.Struct, frozen=True, kw_only=True):
    """A limit on a reply's reasoning, with the markers around that."""

    max_tokens: int  # of reasoning in the output; what the prompt holds has been taken off
    opener: bytes  # counts at the start of the reply, after any whitespace
    closer: bytes
    closer_ids: tuple[int, ...]  # the tokens to force, which spell the closer
    call_bounds: tuple[bytes, bytes] | None = None  # between these, a reply is in a tool call, which is not counted
    has_begun: bool = False  # whether the prompt ends within the reasoning
    reopener_id: int | None = None  # the opener's first token, if that is special; from it, an opener counts anywhere


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Checked `SamplingParams`: in range, resolved against the model, and in token ids alone."""

    max_tokens: int  # prompt plus this is within the length limit
    min_tokens: int = 0
    temperature: float = 0.0  # 0 is greedy, and then the three filters are off
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    allowed_ids: tuple[int, ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()
    stop_ids: frozenset[int] = frozenset()
    grammar: str = ""  # in llguidance's format
    thinking_budget: ThinkingBudget | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """One sequence as the front knows it. Any engine can continue the sequence from this alone."""

    id: int = 0  # new each time that it is submitted, so that a late report cannot be mistaken
    call: int = 0  # the `generate` or the HTTP request that it came with; calls share the batch fairly
    prompt: list[int]
    images: tuple[ImageSpan, ...] = ()  # in the order of the prompt
    adapter: Adapter | None = None
    pair_start: int = 0  # in a pair of texts for an encoder: where the tokens of the second type begin
    sampling: Sampling  # a pooled prompt has `max_tokens` 0
    seed: int = 0  # unsigned, 64 bits
    priority: int = 0  # lower runs first
    salt: bytes = b""  # only sequences with the same salt share blocks
    drafted: bool = True  # whether tokens may be drafted for it
    output: list[int] = []  # the tokens that the front has received
    num_prompt_logprobs: int = 0  # how many the front has received; the first is for position 1
    hands_over: bool = False  # whether the engine makes just one more token, and then offers the KV to another
    offer: Offer | None = None  # the KV that a prefill engine holds for this sequence

    @property
    def cache_salt(self) -> bytes:
        """What two sequences must agree on to share blocks. An adapter changes every key and value."""
        return self.salt + b"lora" + self.adapter.hash if self.adapter else self.salt
