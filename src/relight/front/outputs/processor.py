"""The output thread: it reads what samples have received, whether or not anybody is waiting for their outputs."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from relight.front.dispatch.dispatcher import Dispatcher
from relight.front.dispatch.stats import Outcome
from relight.front.outputs.beams import BeamSearchState
from relight.front.outputs.state import Effects, RequestState
from relight.front.request import Call, Request, Sample, internal_error
from relight.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

TOKENS_PER_TURN = 512  # that one call may have read in a pass: a few milliseconds' worth, with 20 alternatives each


class OutputProcessor:
    """Works in passes, in which the calls take turns, so that none waits long for another's text or logprobs.

    An exception in the work for one request fails that request alone.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        trace: Callable[[Outcome], None] | None = None,  # gets each finished request
    ) -> None:
        self._trace = trace
        self._dispatcher = dispatcher
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._states: dict[Request, RequestState] = {}  # of the unfinished requests
        self._turns: dict[Call, deque[Sample]] = {}  # the samples that have something to be read
        self._queued: set[Sample] = set()

    def start(self) -> None:
        """Start the thread. It ends by itself once the dispatcher is closed and every request has finished."""
        threading.Thread(target=self._run, name="relight-outputs", daemon=True).start()

    def submit(self, requests: list[Request], on_output: Callable[[int], object]) -> list[RequestState]:
        """Submit all of the requests or none. `on_output` gets a request's index, in the output thread."""
        states = [self._make_state(request, partial(on_output, index)) for index, request in enumerate(requests)]
        self._states.update(zip(requests, states, strict=True))
        try:
            self._dispatcher.submit(requests)
        except BaseException:
            for request in requests:
                self._states.pop(request, None)
            self._dispatcher.abort(requests)
            self._dispatcher.updates.put([])  # the thread may have been waiting for these alone
            raise
        return states

    def abort(self, requests: Iterable[Request]) -> None:
        """End requests. Their last outputs have the finish reason "abort"."""
        self._dispatcher.abort(requests)

    def process_updates(self, *, wait: bool = False) -> bool:
        """Make one pass, and say whether work is left. With `wait`, first wait until there is some."""
        updates = self._dispatcher.updates
        if wait and not self._turns:
            self._enqueue(updates.get())
        for _ in range(updates.qsize()):
            self._enqueue(updates.get())
        effects = Effects()
        touched: dict[RequestState, None] = {}
        for call, samples in list(self._turns.items()):
            self._take_turn(samples, effects, touched)
            if not samples:
                del self._turns[call]
        self._enqueue(effects.unread)
        self._publish(effects, touched)
        return bool(self._turns) or not updates.empty()

    def _make_state(self, request: Request, on_output: Callable[[], object]) -> RequestState:
        tokenizer = self._tokenizer if request.params.detokenize else None
        if request.params.use_beam_search:
            return BeamSearchState(request, tokenizer, on_output, self._vocab_size)
        return RequestState(request, tokenizer, on_output)

    def _run(self) -> None:
        try:
            while self._states or not self._dispatcher.closed:
                self.process_updates(wait=True)
        except BaseException as error:  # no request is to blame, and nobody may be left waiting for this thread
            logger.exception("the thread that makes outputs failed")
            reason = f"the thread that makes outputs failed with {type(error).__name__}"
            try:
                self._dispatcher.fail_fatally(reason)
            finally:
                for state in list(self._states.values()):
                    state.request.found_no_engine = reason
                    state.fail(reason)
                    state.announce()

    def _enqueue(self, samples: Iterable[Sample]) -> None:
        turns, queued = self._turns, self._queued
        for sample in samples:
            if sample not in queued:
                queued.add(sample)
                if (call := sample.request.call) in turns:
                    turns[call].append(sample)
                else:
                    turns[call] = deque([sample])

    def _take_turn(self, samples: deque[Sample], effects: Effects, touched: dict[RequestState, None]) -> None:
        allowance = TOKENS_PER_TURN
        while samples and allowance > 0:
            sample = samples.popleft()
            self._queued.remove(sample)
            state = self._states.get(sample.request)
            if state and state.num_unfinished:
                touched[state] = None
                try:
                    with state.lock:
                        allowance -= state.read(sample, allowance, effects) or 1
                except Exception as error:
                    self._fail(state, error)

    def _fail(self, state: RequestState, error: Exception) -> None:
        state.fail(internal_error(state.request, "making its output", error))
        self._dispatcher.abort([state.request])

    def _publish(self, effects: Effects, touched: Iterable[RequestState]) -> None:
        """Tell the dispatcher and then the readers, so that the status and the metrics never lag behind a reply."""
        outcomes = []
        finished = [state for state in touched if not state.num_unfinished]
        for state in finished:
            try:
                outcomes.append(state.conclude())
                if self._trace:
                    self._trace(outcomes[-1])
            except Exception:
                logger.exception("request %r is left out of the statistics or the traces", state.request.id)
        self._dispatcher.continue_with(effects.successors)
        self._dispatcher.note_outputs(effects.stopped, effects.num_tokens, outcomes)
        for state in finished:
            self._states.pop(state.request, None)
            state.request.samples = []  # they refer back to it, so its memory would wait for the garbage collector
        for state in touched:
            try:
                state.announce()
            except Exception:
                logger.exception("the reader of request %r could not be woken", state.request.id)
