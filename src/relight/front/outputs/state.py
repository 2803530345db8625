"""What has been made of a request's tokens so far, and how much of that its reader has taken."""

import dataclasses
import operator
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from relight.core.outputs import CompletionOutput, RequestMetrics, RequestOutput
from relight.core.params import RequestOutputKind
from relight.front.dispatch.stats import Outcome
from relight.front.outputs.logprobs import LogprobsCollector
from relight.front.outputs.sample_text import SampleText
from relight.front.request import Request, Sample
from relight.text.tokenizer import Tokenizer

# Every chunk of every stream copies the metrics, and `copy.copy` takes ten times as long as this.
_metric_values = operator.attrgetter(*(each.name for each in dataclasses.fields(RequestMetrics)))


@dataclass
class Effects:
    """What follows from one pass of the output thread, for it to act on when the pass ends."""

    num_tokens: int = 0  # generated tokens that belong to an output
    stopped: list[Sample] = field(default_factory=list)  # met a stop string, of which the engine knows nothing
    successors: list[list[Sample]] = field(default_factory=list)  # each beam search's next step
    unread: list[Sample] = field(default_factory=list)  # have tokens that a later pass has to read


class SampleState:
    """A cursor into one sample's tokens, with the text and the logprobs of those before it."""

    def __init__(self, sample: Sample, tokenizer: Tokenizer | None) -> None:
        self.sample = sample
        self.num_tokens = 0
        self.cumulative_logprob = 0.0
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self._params = params = sample.request.params
        self._tokenizer = tokenizer
        self._maker: SampleText | None = None  # made with the first token, since most samples of a large call wait
        self._text = bytearray()  # as UTF-8: a string for each token would take ten times the memory
        self._logprobs = None if params.logprobs is None else LogprobsCollector(tokenizer, flat=params.flat_logprobs)
        self._num_taken = 0

    def read(self, num_received: int, finish_reason: str | None, max_tokens: int) -> bool:
        """Move the cursor on by at most `max_tokens`, and say whether some of the received tokens are left."""
        sample = self.sample
        if self._tokenizer and not self._maker:
            self._maker = SampleText(self._tokenizer, sample.request, sample.record)
        maker = self._maker
        hides_last = finish_reason == "stop" and not self._params.include_stop_str_in_output
        for position in range(self.num_tokens, min(num_received, self.num_tokens + max_tokens)):
            token = sample.tokens[position]
            piece = maker.push(token) if maker and not (hides_last and position == num_received - 1) else ""
            if self._logprobs:
                self._logprobs.add(token, sample.token_logprobs.popleft())
            self._text += piece.encode()
            self.cumulative_logprob += sample.logprobs[position]
            self.num_tokens = position + 1
            if maker and maker.stop_string:
                self.finish_reason, self.stop_reason = "stop", maker.stop_string
                return False
        if self.num_tokens < num_received:
            return True
        if finish_reason:
            self._text += maker.flush().encode() if maker else b""
            self.finish_reason, self.stop_reason = finish_reason, sample.error
            if finish_reason == "stop" and sample.tokens and sample.tokens[-1] in (self._params.stop_token_ids or ()):
                self.stop_reason = sample.tokens[-1]
        return False

    def take_output(self, index: int, *, delta: bool) -> CompletionOutput:
        """Return the sample so far, or with `delta` what is new since the last call."""
        text, tokens = self._text.decode(), self.sample.tokens[self._num_taken : self.num_tokens]
        logprobs = None
        if self._logprobs and delta:
            logprobs = self._logprobs.take()
        elif self._logprobs:  # those of an unfinished sample will grow
            logprobs = self._logprobs.positions if self.finish_reason else self._logprobs.positions.copy()
        if delta:
            self._text.clear()
            self._num_taken = self.num_tokens
        return CompletionOutput(
            index, text, tokens, self.cumulative_logprob, logprobs, self.finish_reason, self.stop_reason
        )


class RequestState:
    """The output thread writes it and the request's reader takes from it, under a lock that only they share."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None, on_output: Callable[[], object]) -> None:
        params = request.params
        self.request = request
        self.lock = threading.Lock()
        self.samples = [SampleState(sample, tokenizer) for sample in request.samples]
        self.num_unfinished = len(self.samples)
        self._tokenizer = tokenizer
        self._on_output: Callable[[], object] | None = on_output  # None once the last output has been announced
        self._unread: dict[int, SampleState] = {}  # samples that have changed since the last output
        self._selects = params.use_beam_search or params.width > params.n  # which are returned is known only at the end
        self._streams = not self._selects and params.output_kind is not RequestOutputKind.FINAL_ONLY
        self._prompt_logprobs = None
        if params.prompt_logprobs is not None:
            self._prompt_logprobs = LogprobsCollector(tokenizer, flat=params.flat_logprobs)
            self._prompt_logprobs.add(request.prompt_ids[0], None)

    # For the output thread.

    def read(self, sample: Sample, max_tokens: int, effects: Effects) -> int:
        """Work on at most `max_tokens` of what a sample has received, and return how many. The lock must be held."""
        # This is read first: all logprobs that came before a token or an ending are then in their queue.
        received = sample.received
        if sample.index == 0 and self.request.prompt_logprobs:
            effects.unread.append(sample)
            return self._read_prompt(max_tokens)
        state = self.samples[sample.index]
        if state.finish_reason:
            return 0
        before = state.num_tokens
        if state.read(*received, max_tokens):
            effects.unread.append(sample)
        if state.finish_reason:
            self.num_unfinished -= 1
            if not sample.finish_reason:
                effects.stopped.append(sample)
        if state.finish_reason or state.num_tokens > before:
            self._unread[sample.index] = state
        effects.num_tokens += max(state.num_tokens - max(before, sample.num_restored), 0)
        self.request.num_generated += state.num_tokens - before
        return state.num_tokens - before

    def fail(self, error: str) -> None:
        """End the unfinished samples where they stand. It runs none of the code that may have failed."""
        with self.lock:
            for index, state in enumerate(self.samples):
                if not state.finish_reason:
                    state.finish_reason, state.stop_reason = "error", error
                    self._unread[index] = state
            self.num_unfinished = 0

    def conclude(self) -> Outcome:
        """Stamp the finished request's metrics, and describe it for the statistics."""
        returned, metrics = self._returned(), self.request.metrics
        metrics.finished_time = time.time()
        metrics.token_times = returned[0].sample.times[: returned[0].num_tokens]
        reasons = [str(state.finish_reason) for state in returned]
        lengths = [state.num_tokens for state in returned]
        self.request.num_generated, self.request.has_failed = sum(lengths), "error" in reasons
        return Outcome(self.request, reasons, lengths, returned[0].sample.record.sampling.max_tokens)

    def announce(self) -> None:
        """Tell the reader if an output is due. The last one cannot be taken until it has been announced."""
        on_output = self._on_output
        if not self.num_unfinished:
            self._on_output = None
        if on_output and self._has_output():
            on_output()

    def _read_prompt(self, max_tokens: int) -> int:
        assert self._prompt_logprobs
        received, first = self.request.prompt_logprobs, len(self._prompt_logprobs.positions)
        count = min(len(received), max_tokens)
        for token in self.request.prompt_ids[first : first + count]:
            self._prompt_logprobs.add(token, received.popleft())
        return count

    # For the reader.

    @property
    def is_complete(self) -> bool:
        """Whether every sample has run to its end, with no abort and no error."""
        with self.lock:
            return not self.num_unfinished and all(each.finish_reason in ("stop", "length") for each in self.samples)

    def take_output(self) -> RequestOutput | None:
        """Return one output with all that has happened since the last, so that a slow reader costs no buffer."""
        with self.lock:
            if not self._has_output():
                return None
            delta = self.request.params.output_kind is RequestOutputKind.DELTA
            chosen = sorted(self._unread.items()) if delta and not self._selects else enumerate(self._returned())
            self._unread = {}
            return self._output([state.take_output(index, delta=delta) for index, state in chosen])

    def final_output(self) -> RequestOutput:
        """Return the whole output of a finished request that does not stream. It can be asked for again."""
        return self._output([state.take_output(index, delta=False) for index, state in enumerate(self._returned())])

    def _output(self, outputs: list[CompletionOutput]) -> RequestOutput:
        request = self.request
        return RequestOutput(
            request_id=request.id,
            prompt=request.prompt,
            prompt_token_ids=request.prompt_ids,
            prompt_logprobs=self._prompt_logprobs.positions if self._prompt_logprobs else None,
            outputs=outputs,
            finished=not self.num_unfinished,
            metrics=RequestMetrics(*_metric_values(request.metrics)),
            num_cached_tokens=request.num_cached_tokens,
            lora_request=request.lora_request,
        )

    def _has_output(self) -> bool:
        if not self._unread:
            return False
        if not self.num_unfinished:
            return self._on_output is None
        # Every output carries all of the prompt's logprobs, so the first waits for them.
        scores = self._prompt_logprobs
        return self._streams and (not scores or len(scores.positions) == len(self.request.prompt_ids))

    def _returned(self) -> list[SampleState]:
        """Choose the samples that outputs hold: of `best_of`, the likeliest `n`. One that failed is never left out."""
        params = self.request.params
        ranks = params.width > params.n or (params.best_of and params.output_kind is RequestOutputKind.FINAL_ONLY)
        if params.use_beam_search or not ranks:
            return self.samples
        ranked = sorted(self.samples, key=lambda state: (state.finish_reason != "error", -state.cumulative_logprob))
        return ranked[: params.n]
