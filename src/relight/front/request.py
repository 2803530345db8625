"""An accepted request as the dispatcher holds it: its records, and the ids that engines have reported for them."""

import time
from array import array
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from relight.core.logs import supervisor_logger
from relight.core.lora import LoRARequest
from relight.core.messages import Progress, TokenLogprobs
from relight.core.outputs import RequestMetrics
from relight.core.params import SamplingParams
from relight.core.record import Record
from relight.text.formats.reasoning import ReasoningSpan

logger = supervisor_logger(__name__)

TRACE_HEADERS = "traceparent", "tracestate"  # W3C's


def only_trace_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: headers[name] for name in TRACE_HEADERS if name in headers}


@dataclass(slots=True)
class Interruption:
    """The loss of an engine that had a request. The times are in seconds since the epoch."""

    cause: str
    replica: int
    began: float
    resumed: float | None = None  # when another engine was given the request


@dataclass(eq=False)
class Call:
    """The requests that were submitted together. Calls share the batch, and the output thread's time, equally."""

    id: int = 0
    later: "deque[Sample]" = field(default_factory=deque)  # samples that wait for room in the call's window
    num_open: int = 0
    open_tokens: int = 0
    users_of_rules: dict[Hashable, int] = field(default_factory=dict)  # how many open samples share each set of rules


class Request:
    """One prompt and its samples. While any of them is unfinished, it changes only under the dispatcher's lock."""

    def __init__(
        self,
        request_id: str,
        prompt: str | None,
        records: list[Record],
        params: SamplingParams,
        before_answer: ReasoningSpan | None = None,
        lora_request: LoRARequest | None = None,
    ) -> None:
        self.id = request_id
        self.prompt = prompt
        self.prompt_ids = records[0].prompt
        self.params = params
        self.before_answer = before_answer  # the part of a reply to which stop strings do not apply
        self.lora_request = lora_request
        self.metrics = RequestMetrics(time.time())
        self.num_cached_tokens = 0
        self.num_cached_on_host = 0  # those of them that came from the host tier
        self.num_generated = 0  # tokens in its outputs so far; the output thread counts them
        self.num_preemptions = 0
        self.interruptions: list[Interruption] = []
        self.has_failed = False
        self.trace_headers: Mapping[str, str] = {}  # they name the span that its trace belongs under
        self.pooled = b""  # in float32: a pooling model's vector, once it has come
        self.num_scored = 0  # prompt positions whose logprobs have been received
        self.prompt_logprobs: deque[TokenLogprobs] = deque()  # the output thread takes them from here
        self.call = Call()
        self.prefix_keys: Sequence[int] = ()  # the router's hashes of the prompt
        self.replica = 0  # where the router sent its latest sample
        self.aborted = False
        self.found_no_engine: str | None = None  # the cause, if it was ended because no request could be served
        self.follow: Callable[[Sample], None] | None = None  # a journal's, for each sample that is made later
        self.samples = [Sample(self, index, record) for index, record in enumerate(records)]

    @property
    def image_bytes(self) -> int:
        """The memory that the prompt's preprocessed images take."""
        return sum(len(span.image.pixels) for span in self.samples[0].record.images)

    @property
    def adapter_hash(self) -> bytes:
        adapter = self.samples[0].record.adapter
        return adapter.hash if adapter else b""

    def set_grammar(self, grammar: str) -> None:
        """Put a checked grammar into every record. Call it before the request is submitted."""
        for sample in self.samples:
            sample.record = replace(sample.record, sampling=replace(sample.record.sampling, grammar=grammar))

    def set_seed(self, seed: int) -> None:
        """Give the first sample this seed, and the others those after it. Call it before the request is submitted."""
        for sample in self.samples:
            sample.record = replace(sample.record, seed=(seed + sample.index) % 2**64)

    def set_priority(self, priority: int) -> None:
        """Put a priority into every record. Call it before the request is submitted."""
        for sample in self.samples:
            sample.record = replace(sample.record, priority=priority)

    def note_start(self, progress: Progress, now: float) -> None:
        """Take the times and the cache hits from a report on a sample that has no token yet."""
        metrics = self.metrics
        if metrics.first_scheduled_time is None:
            metrics.first_scheduled_time = min(max(progress.started, metrics.arrival_time), now)
            self.num_cached_tokens, self.num_cached_on_host = progress.num_cached, progress.num_cached_on_host
        if (progress.token is not None or progress.pooled) and metrics.first_token_time is None:
            metrics.first_token_time = now


class Sample:
    """One sequence of a request.

    Its tokens are only ever appended to, so the output thread reads them with no lock, as far as `received` says. They
    may run past a stop string, which only that thread can see.
    """

    def __init__(self, request: Request, index: int, record: Record) -> None:
        self.request = request
        self.index = index
        self.record = record
        self.tokens: list[int] = []
        self.times = array("d")  # when each token came
        self.logprobs = array("d")
        # One for each token, if the record asks for them. The output thread takes them from here.
        self.token_logprobs: deque[TokenLogprobs] = deque()
        self.finish_reason: str | None = None
        self.error: str | None = None
        # The number of tokens and the finish reason, in one value so that another thread sees them change together.
        self.received: tuple[int, str | None] = (0, None)
        self.num_restored = 0  # tokens that came from a journal, and not from an engine
        self.on_progress: Callable[[Progress], None] | None = None  # a journal's; it hears before the output thread

    def resume(self, record_id: int) -> Record:
        """Give the sample a new id, and return the record from which any engine continues it."""
        self.record = replace(self.record, id=record_id, call=self.request.call.id)
        if (interruptions := self.request.interruptions) and interruptions[-1].resumed is None:
            interruptions[-1].resumed = time.time()
        num_scored = self.request.num_scored if self.index == 0 else 0
        return replace(self.record, output=self.tokens, num_prompt_logprobs=num_scored)

    def advance(self, progress: Progress, now: float) -> None:
        """Store what one step did for this sample."""
        request = self.request
        if self.on_progress:
            self.on_progress(progress)
        if not self.tokens:
            request.note_start(progress, now)
        request.num_preemptions += progress.num_preemptions
        if progress.prompt_logprobs and self.index == 0:
            request.prompt_logprobs.extend(progress.prompt_logprobs)
            request.num_scored += len(progress.prompt_logprobs)
        if progress.token is not None:
            self.tokens.append(progress.token)
            self.times.append(now)
            self.logprobs.append(progress.logprob)
            if progress.token_logprobs:
                self.token_logprobs.append(progress.token_logprobs)
        elif progress.pooled:
            request.pooled = progress.pooled
        self.finish_reason, self.error = progress.finish, progress.error
        self.received = len(self.tokens), progress.finish

    def finish(self, reason: str, error: str | None = None) -> None:
        """End the sample for a reason of the front's own."""
        if self.on_progress and reason == "stop":
            # An engine's "stop" says that the last token is a stop token. Reading the text finds a stop string again.
            self.on_progress(Progress(self.record.id, 0, finish="length"))
        self.finish_reason, self.error = reason, error
        self.received = self.received[0], reason


def internal_error(request: Request, activity: str, error: Exception) -> str:
    """Log an exception that belongs to one request, and return what its client is told."""
    logger.error("request %r fails, because %s raised an exception", request.id, activity, exc_info=error)
    return f"internal error: {activity} raised {type(error).__name__}; the log has the traceback"
