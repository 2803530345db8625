"""Beam search, as transformers does it.

The engine knows nothing of it. Each step of each beam is a *probe*: a sample that asks for one token and its
alternatives, and finds the beam's KV in the cache.
"""

import heapq
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from relight.core.messages import Progress, TokenLogprobs
from relight.core.record import Sampling
from relight.front.outputs.sample_text import SampleText
from relight.front.outputs.state import Effects, RequestState, SampleState
from relight.front.request import Request, Sample
from relight.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Link:
    """A beam's last token. The tokens before it are a linked list, which beams with a common start share."""

    before: "Link | None"
    token: int
    token_logprobs: TokenLogprobs
    time: float


class Beam(NamedTuple):
    last: Link | None = None
    logprob: float = 0.0  # of all its tokens
    length: int = 0
    text: SampleText | None = None  # only where there are stop strings
    finish_reason: str | None = None
    tokens_before: list[int] = []  # all but the last; the list is shared with the beam's siblings  # noqa: RUF012

    def links(self) -> list[Link]:
        links, link = [], self.last
        while link:
            links.append(link)
            link = link.before
        return links[::-1]


class BeamSearchState(RequestState):
    """The request's samples are one step's probes. In the end the best beams are read like ordinary samples."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer | None, on_output: Callable[[], object], vocab_size: int
    ) -> None:
        super().__init__(request, tokenizer, on_output)
        self._params = params = request.params
        self._record = request.samples[0].record
        self._asked = asked = self._record.sampling
        # Even if every stop token is among them, a beam's alternatives hold enough that go on.
        count = min(max(2 * params.width + len(asked.stop_ids), asked.logprobs or 0), vocab_size)
        self._probing = Sampling(max_tokens=1, logprobs=count)
        self._ended: list[Beam] = []  # the best so far, best first
        self._probes: dict[Sample, Beam] = {}
        self._awaited: set[Sample] = set()
        self._extending: Iterator[None] | None = None  # the step in hand, once all of its probes are back
        self._going: list[Beam] = []  # the beams that this step has found to go on
        self._unplayed: dict[Sample, Beam] = {}
        text = SampleText(tokenizer, request, self._record) if tokenizer and params.stop else None
        request.samples = self._make_probes([Beam(text=text)])

    def read(self, sample: Sample, max_tokens: int, effects: Effects) -> int:
        if not self._probes:
            if sample is not self.samples[min(sample.index, len(self.samples) - 1)].sample:
                return 0  # a probe of the last step
            if beam := self._unplayed.pop(sample, None):
                effects.unread.append(sample)
                _play(beam, sample)
                return beam.length
            count = super().read(sample, max_tokens, effects)
            effects.num_tokens -= count  # they were counted as the probes' tokens
            return count
        if self._extending:
            return self._continue_step(self._extending, sample, max_tokens, effects)
        if sample not in self._awaited or not sample.received[1]:
            return 0
        self._awaited.remove(sample)
        effects.num_tokens += len(sample.token_logprobs) - sample.num_restored
        if self._awaited:
            return 1
        for probe, beam in self._probes.items():  # the token that the engine chose is no part of a beam
            probe.tokens = probe.tokens[: beam.length]
        if broken := next((probe for probe in self._probes if probe.finish_reason != "length"), None):
            beams = [beam._replace(finish_reason=broken.finish_reason) for beam in self._probes.values()]
            effects.unread += self._return(beams, broken.error)
        else:
            self._going, self._extending = [], self._extend_beams()
            effects.unread.append(sample)
        return len(self._probes)

    def _continue_step(self, extending: Iterator[None], sample: Sample, max_tokens: int, effects: Effects) -> int:
        """Try at most `max_tokens` more tokens. Where stop strings end most beams, a step tries many thousands."""
        count = len(list(itertools.islice(extending, max_tokens)))
        if count == max_tokens:
            effects.unread.append(sample)
            return count
        self._extending = None
        if self._is_over():
            effects.unread += self._return(self._ended)
        else:
            effects.successors.append(self._make_probes(self._going))
        return count

    def _make_probes(self, beams: list[Beam]) -> list[Sample]:
        self._probes = {}
        for index, beam in enumerate(beams):
            sampling = replace(self._probing, max_tokens=beam.length + 1)
            probe = Sample(self.request, index, replace(self._record, sampling=sampling))
            if beam.last:
                probe.tokens = [*beam.tokens_before, beam.last.token]
                probe.times.append(beam.last.time)
            if self.request.follow:
                self.request.follow(probe)
            self._probes[probe] = beam
        self._awaited = set(self._probes)
        return list(self._probes)

    def _extend_beams(self) -> Iterator[None]:
        """Extend the beams by a token, until enough go on. It yields after each token that it tries."""
        width = self._params.width
        for place, beam in enumerate(self._extensions()):
            if not beam.finish_reason:
                self._going.append(beam)
            elif place < width:
                self._ended.append(beam)
            elif beam.length == self._asked.max_tokens:  # none goes on, and the best have been seen
                break
            if len(self._going) == width:
                break
            yield
        self._ended = sorted(self._ended, key=lambda beam: -self._score(beam.logprob, beam.length))[:width]

    def _is_over(self) -> bool:
        """Say whether the search has no beam left that could displace one of those that have ended."""
        params, going = self._params, self._going
        if not going or len(self._ended) < params.width:
            return not going
        if params.early_stopping is True:
            return True
        longer_is_better = params.early_stopping == "never" and params.length_penalty > 0
        best = self._score(going[0].logprob, self._asked.max_tokens if longer_is_better else going[0].length)
        return best <= self._score(self._ended[-1].logprob, self._ended[-1].length)

    def _score(self, logprob: float, length: int) -> float:
        return float(logprob / length**self._params.length_penalty)

    def _extensions(self) -> Iterator[Beam]:
        """Yield every beam with every next token, likeliest first."""
        for _, probe, rank in heapq.merge(*map(self._candidates, self._probes), key=lambda each: -each[0]):
            yield self._extend(probe, rank)

    def _candidates(self, probe: Sample) -> Iterator[tuple[float, Sample, int]]:
        """Yield the logprob and the rank of each next token that may matter, likeliest first.

        A beam that ends counts only among the best `width`, so a stop token of a later rank is passed over.
        """
        beam, found, width = self._probes[probe], probe.token_logprobs[0], self._params.width
        stop_ranks = width if beam.length >= self._asked.min_tokens else 0
        for rank, token in enumerate(found.top_ids):
            if rank < stop_ranks or token not in self._asked.stop_ids:
                yield beam.logprob + found.top_logprobs[rank], probe, rank

    def _extend(self, probe: Sample, rank: int) -> Beam:
        """Add the token of this rank to a probe's beam."""
        beam, found, asked = self._probes[probe], probe.token_logprobs[0], self._asked
        token, logprob, text = found.top_ids[rank], found.top_logprobs[rank], beam.text
        stops = token in asked.stop_ids
        if text and not stops:
            text = text.fork()
            text.push(token)
            stops = text.stop_string is not None
        finish_reason = "length" if beam.length + 1 == asked.max_tokens else None
        shown = slice(asked.logprobs or 0)
        token_logprobs = TokenLogprobs(logprob, rank + 1, found.top_ids[shown], found.top_logprobs[shown])
        link = Link(beam.last, token, token_logprobs, probe.times[-1])
        return Beam(
            link, beam.logprob + logprob, beam.length + 1, text, "stop" if stops else finish_reason, probe.tokens
        )

    def _return(self, beams: list[Beam], error: str | None = None) -> list[Sample]:
        """Make an ordinary sample for each of the best beams, and return those. Each is played when its turn comes."""
        for index, beam in enumerate(beams[: self._params.n]):
            sample = Sample(self.request, index, self._record)
            sample.error = error
            self._unplayed[sample] = beam
        samples = list(self._unplayed)
        self.samples = [SampleState(sample, self._tokenizer) for sample in samples]
        self.num_unfinished = len(samples)
        self._probes, self._ended = {}, []
        return samples


def _play(beam: Beam, sample: Sample) -> None:
    """Give a sample a beam's tokens and its ending, as if an engine had reported them."""
    error = sample.error
    for link in beam.links():
        sample.advance(
            Progress(0, 0, link.token, link.token_logprobs.logprob, token_logprobs=link.token_logprobs), link.time
        )
    # A sample's own "stop" is for a stop token. Reading its text finds a stop string again, at its last token.
    by_string = beam.text and beam.text.stop_string
    sample.finish("length" if by_string else str(beam.finish_reason), error)
