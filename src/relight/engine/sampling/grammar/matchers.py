"""A grammar's matchers, and the work on them that is too slow for a step.

llguidance releases the GIL while it compiles a grammar or computes a mask, but not while one matcher consumes tokens.
"""

import time
from dataclasses import dataclass, field

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask

from relight.core.grammar import compile_grammar
from relight.engine.scheduler.sequence import Sequence

GIL_SECONDS = 0.005  # for which a sequence's output is consumed the quick way; most need far less
REPLAY_SLICE = 16  # tokens
JOB_SECONDS = 0.25  # after which a job gives its thread to another grammar


@dataclass(eq=False)
class Grammar:
    """A grammar that sequences share. Their matchers have one lexer, behind one lock, so they cannot run at once."""

    text: str
    start: LLMatcher | None = None  # once it is compiled
    cursors: dict["Cursor", None] = field(default_factory=dict)
    backlog: dict["Cursor", None] = field(default_factory=dict)  # those that need a job, oldest first
    excess: float = 0.0  # CPU seconds that its masks have taken within steps, beyond their allowance
    costly_for: set["Cursor"] = field(default_factory=set)  # those left of the cursors that it had when it proved slow

    @property
    def costly(self) -> bool:
        """Whether its masks are made between steps."""
        return bool(self.costly_for)


@dataclass(slots=True, eq=False)
class Cursor:
    """Where one sequence stands in its grammar. It lasts through preemptions."""

    sequence: Sequence
    grammar: Grammar
    length: int  # of the sequence, as far as the matcher has consumed it
    end_ids: np.ndarray  # its special stop tokens that are not among the model's end-of-text tokens
    matcher: LLMatcher | None = None
    mask: np.ndarray | None = None  # for the token at `length`, if a job has made it
    failure: str | None = None  # of a job; the sequence ends with it, and nothing touches the matcher again
    is_queued: bool = False  # whether the scheduler has been told that the sequence may start
    is_away: bool = False  # whether it is in its grammar's backlog or in a job


class JobTools:
    """What a thread needs to run jobs. Its executor has a thread of its own."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self.tokenizer = tokenizer
        self._executor = LLExecutor(1)
        self._failed = compile_grammar(tokenizer, "{")

    def consume_without_gil(self, matcher: LLMatcher, token: int) -> None:
        # An executor releases the GIL only for two matchers or more, so it gets a second that does nothing.
        self._executor.consume_token_par([(matcher, token), (self._failed, token)])


class Job:
    """Compiles a grammar if need be, and brings cursors up to their sequences' ends, on a thread beside the steps.

    The job owns its cursors until it ends. Their sequences do not sample meanwhile, so their tokens do not change.
    """

    def __init__(self, grammar: Grammar, now: float) -> None:
        self.grammar = grammar
        self.cursors = list(grammar.backlog)
        self.started_at = now  # when the engine last saw it wait for a thread
        self.num_done = 0  # of the cursors
        self.slowest_mask = 0.0  # CPU seconds
        self._until = 0.0

    def run(self, tools: JobTools) -> None:
        if self.grammar.start is None:
            self.grammar.start = self._compile(tools.tokenizer)
        self._until = time.monotonic() + JOB_SECONDS
        for cursor in self.cursors:
            if cursor.matcher is None:
                cursor.matcher = self.grammar.start.deep_copy()
            if not self._consume(cursor, cursor.matcher, tools):
                return
            if cursor.is_queued:
                cursor.mask = self._mask(cursor.matcher, tools.tokenizer)
            self.num_done += 1
            if time.monotonic() > self._until:
                return

    def _compile(self, tokenizer: LLTokenizer) -> LLMatcher:
        """Compile the grammar and make its first mask twice: to build that part of the lexer, and then to time it."""
        start = compile_grammar(tokenizer, self.grammar.text)
        start.deep_copy().compute_bitmask()
        self._mask(start.deep_copy(), tokenizer)
        return start

    def _mask(self, matcher: LLMatcher, tokenizer: LLTokenizer) -> np.ndarray:
        mask = allocate_token_bitmask(1, tokenizer.vocab_size)
        began = time.thread_time()
        fill_next_token_bitmask(matcher, mask)
        self.slowest_mask = max(self.slowest_mask, time.thread_time() - began)
        return mask

    def _consume(self, cursor: Cursor, matcher: LLMatcher, tools: JobTools) -> bool:
        """Feed a matcher the tokens that it lacks. Return False if the job's time ran out first."""
        tokens = cursor.sequence.tokens
        gil_until = time.thread_time() + GIL_SECONDS
        while cursor.length < len(tokens) and not self.grammar.costly and time.thread_time() < gil_until:
            part = tokens[cursor.length : cursor.length + REPLAY_SLICE]
            matcher.consume_tokens(part)
            cursor.length += len(part)
        while cursor.length < len(tokens):
            tools.consume_without_gil(matcher, tokens[cursor.length])
            cursor.length += 1
            if time.monotonic() > self._until:
                break
        return cursor.length == len(tokens)
