"""Structured output: which tokens each sequence's grammar allows next.

A mask depends on the token before, which the step before may still be sampling. So the masks are made last, once this
step's forward pass is queued: the host waits for that token and computes them while the device works. A costly
grammar's masks are ready before the step is scheduled; see `manager.py`. When a grammar proves costly within a step,
its remaining rows are left out, and their sequences compute that token again.
"""

import math
import time
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from torch import Tensor

from relight.core.grammar import DEAD_END, problem
from relight.engine.copies import upload
from relight.engine.sampling.grammar.manager import MAX_EXCESS, GrammarManager
from relight.engine.sampling.grammar.matchers import Cursor, Grammar
from relight.engine.sampling.logits_processor import LARGEST_SCORE
from relight.engine.sampling.rows import RowState
from relight.engine.step import MASK_DEFERRED, Chunk

MASK_ALLOWANCE, BATCH_ALLOWANCE = 0.0005, 0.025  # CPU seconds that a grammar gets for each mask, and at most in a batch
MAX_TIMED_SECONDS = 0.1  # in one batch, after which any excess makes a grammar costly
WAVE_MASKS = 8  # of each grammar, in one parallel call
USUAL_BATCH_SECONDS, USUAL_MASK_SECONDS = 0.002, 0.0001  # that parallel calls may take in all, and more for each mask
# Each millisecond of a slower batch has one more batch timed, so a grammar that is seldom slow is found too.
TIMED_BATCHES_PER_SECOND, MAX_TIMED_BATCHES = 1000, 1000


@dataclass(slots=True)
class _Task:
    """A mask to make, for the token that follows once the matcher has consumed `tokens`."""

    row: int
    cursor: Cursor
    matcher: LLMatcher
    tokens: list[int]
    done: bool = False

    def consume(self) -> None:
        if not self.tokens:
            return
        self.matcher.consume_tokens(self.tokens)
        if self.matcher is self.cursor.matcher:
            self.cursor.length += len(self.tokens)
            self.cursor.mask = None


class Masks:
    """Computes the token bitmasks of a batch, and applies them to its logits."""

    def __init__(self, grammars: GrammarManager, states: dict[int, RowState]) -> None:
        self._grammars, self._states = grammars, states
        self._executor = LLExecutor() if grammars.mask_words else None  # its threads start now, while there are some
        self._batches_to_time = 0
        self._timed_seconds = 0.0  # in this batch

    def apply(self, scores: Tensor, chunks: list[Chunk], constrained: list[int]) -> dict[int, str]:
        """Mask these rows of `scores`, in place. Return the rows whose mask failed or was deferred, and why."""
        words, problems = self._allowed([chunks[index] for index in constrained])
        indices, sent, bits = upload(scores.device, np.array(constrained), words.ravel(), 1 << np.arange(8))
        banned = (sent.view(torch.uint8)[:, None] & bits.to(torch.uint8) == 0).view(len(words), -1)
        # A token that another rule has banned is still a last resort, for that may be all that the grammar allows.
        kept = scores[indices].clamp_(min=-LARGEST_SCORE)
        scores[indices] = kept.masked_fill_(banned[:, : scores.shape[1]], -torch.inf)
        return {constrained[row]: why for row, why in problems.items()}

    def _allowed(self, chunks: list[Chunk]) -> tuple[np.ndarray, dict[int, str]]:
        """Make a row of bits for each chunk. Where no sample will stand, as past a drafted stop, all are set."""
        words = np.full((len(chunks), self._grammars.mask_words), -1, np.int32)
        problems: dict[int, str] = {}
        tasks: list[_Task] = []
        num_masks: dict[Grammar, int] = defaultdict(int)
        for row, chunk in enumerate(chunks):
            if not (cursor := self._grammars.find_cursor(chunk)):
                continue
            num_masks[cursor.grammar] += 1
            if chunk.drafts:
                continue
            if cursor.failure:
                problems[row] = f"{DEAD_END}: {cursor.failure}"
                continue
            assert cursor.matcher, "a sequence is queued once it has a matcher"
            task = _Task(row, cursor, cursor.matcher, _new_tokens(cursor, chunk, self._states[chunk.row]))
            if not cursor.sequence.sampling.stop_ids.isdisjoint(task.tokens):  # The step before has ended it.
                continue
            if cursor.mask is not None and not task.tokens:
                words[row], task.done = cursor.mask, True
            tasks.append(task)
        self._begin_batch(num_masks)
        while tasks:  # for all sequences at once, one draft further each time
            self._fill(words, tasks)
            tried, tasks = tasks, []
            for task in tried:
                row, cursor, matcher = task.row, task.cursor, task.matcher
                if len(cursor.end_ids):
                    self._allow_own_ends(words[row], cursor.end_ids)
                drafts = chunks[row + 1].drafts if row + 1 < len(chunks) else []
                if not task.done:
                    problems[row] = MASK_DEFERRED
                elif why := problem(matcher):
                    problems[row] = f"{DEAD_END}: {why}"
                    self._grammars.discard(cursor.grammar)  # the shared lexer may be what has failed
                elif drafts and _may_go_on(cursor, words[row], drafts[-1]):
                    # Drafts go to a copy, since some grammars cannot be rolled back.
                    ahead = matcher.deep_copy() if matcher is cursor.matcher else matcher
                    tasks.append(_Task(row + 1, cursor, ahead, [drafts[-1]]))
        return words, problems

    def _allow_own_ends(self, mask: np.ndarray, end_ids: np.ndarray) -> None:
        """Allow a sequence's own end tokens if the mask allows the model's, which it does once a reply is complete."""
        assert self._grammars.tokenizer, "the checker lets no grammar in without a tokenizer"
        if _allows(mask, self._grammars.tokenizer.eos_token):
            np.bitwise_or.at(mask, end_ids // 32, 1 << end_ids % 32)

    def _begin_batch(self, num_masks: dict[Grammar, int]) -> None:
        """Give each grammar its allowance. What it has left of the last one lapses."""
        for grammar, count in num_masks.items():
            grammar.excess = max(grammar.excess, 0) - min(count * MASK_ALLOWANCE, BATCH_ALLOWANCE)
        self._batches_to_time = max(self._batches_to_time - 1, 0)
        self._timed_seconds = 0.0

    def _fill(self, words: np.ndarray, tasks: list[_Task]) -> None:
        """Do the tasks that are not done, except those of costly grammars.

        Different grammars work in parallel, where none can be timed. So that goes in waves, and once they have been
        slow, the masks are made one by one. So are those of a lone grammar, whose matchers share a lock anyway.
        """
        by_grammar: dict[Grammar, list[_Task]] = defaultdict(list)
        for task in tasks:
            if not task.done:
                by_grammar[task.cursor.grammar].append(task)
        groups = [group for grammar, group in by_grammar.items() if not grammar.costly]
        began = time.perf_counter()
        while len(groups) > 1 and not self._batches_to_time:
            self._fill_in_parallel(words, [task for group in groups for task in group[:WAVE_MASKS]])
            groups = [group[WAVE_MASKS:] for group in groups if len(group) > WAVE_MASKS]
            seconds = time.perf_counter() - began
            if seconds > USUAL_BATCH_SECONDS + USUAL_MASK_SECONDS * len(tasks):
                self._batches_to_time = min(math.ceil(seconds * TIMED_BATCHES_PER_SECOND), MAX_TIMED_BATCHES)
        for group in groups:
            self._fill_timed(words, group)

    def _fill_in_parallel(self, words: np.ndarray, tasks: list[_Task]) -> None:
        assert self._executor, "the checker lets no grammar in without a vocabulary"
        for task in tasks:
            task.consume()
            task.done = True
        fill_next_token_bitmask_par(self._executor, [(task.matcher, task.row) for task in tasks], words)

    def _fill_timed(self, words: np.ndarray, tasks: list[_Task]) -> None:
        """Do one grammar's tasks and charge it for them, until it proves costly."""
        grammar = tasks[0].cursor.grammar
        limit = (MAX_EXCESS if self._timed_seconds < MAX_TIMED_SECONDS else 0) - grammar.excess
        began, deadline = time.thread_time(), time.perf_counter() + limit  # the wall clock is far quicker to read
        address, row_bytes = words.ctypes.data, words[0].nbytes
        for task in tasks:
            task.consume()
            task.matcher.unsafe_compute_mask_ptr(address + task.row * row_bytes, row_bytes)  # it checks the size
            task.done = True
            if time.perf_counter() > deadline and time.thread_time() - began > limit:
                self._grammars.mark_costly(grammar)
                break
        seconds = time.thread_time() - began
        self._timed_seconds += seconds
        if not grammar.costly:
            grammar.excess += seconds


def _allows(mask: np.ndarray, token: int) -> bool:
    return bool(mask[token // 32] >> token % 32 & 1)


def _may_go_on(cursor: Cursor, mask: np.ndarray, draft: int) -> bool:
    """Say whether a token that is sampled after `draft` could stand."""
    return _allows(mask, draft) and draft not in cursor.sequence.sampling.stop_ids


def _new_tokens(cursor: Cursor, chunk: Chunk, state: RowState) -> list[int]:
    """Return the tokens that a sequence has gained since its last mask, and wait for the newest if need be."""
    if cursor.length >= chunk.end:
        return []
    tokens = state.history[cursor.length :]
    if state.newest and chunk.end > len(state.history):
        tokens.append(state.newest.wait())
    return tokens
