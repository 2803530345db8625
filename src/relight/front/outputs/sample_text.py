"""Makes one sample's text, and is the only place where its stop strings are matched."""

import copy
import functools
from typing import NamedTuple, Self

from relight.core.params import SamplingParams
from relight.core.record import Record
from relight.front.request import Request
from relight.text.detokenizer import Detokenizer
from relight.text.stops import AnswerStart, StopFilter
from relight.text.tokenizer import Tokenizer

SURROGATES = range(0xD800, 0xE000)


class StandIns(NamedTuple):
    tokens: dict[int, str]  # the character for each special token
    stops: dict[str, str]  # the stop strings with those characters, and each as it was given


NO_STAND_INS = StandIns({}, {})


def make_detokenizer(tokenizer: Tokenizer, params: SamplingParams, prompt: list[int], *, grammar: bool) -> Detokenizer:
    """Make the detokenizer for what follows `prompt`. A grammar starts afresh, never inside a character."""
    return Detokenizer(
        tokenizer,
        [] if grammar else prompt,
        skip_special_tokens=params.skip_special_tokens,
        space_special_tokens=params.spaces_between_special_tokens,
    )


class SampleText:
    """A stop string may name a special token that the text leaves out. A stand-in then takes its place."""

    def __init__(self, tokenizer: Tokenizer, request: Request, record: Record) -> None:
        params, stops = request.params, list(request.params.stop or ())
        self._detokenizer = make_detokenizer(tokenizer, params, record.prompt, grammar=bool(record.sampling.grammar))
        self._stand_ins = _stand_ins(tokenizer, tuple(stops)) if stops and params.skip_special_tokens else NO_STAND_INS
        self._stops = StopFilter([*stops, *self._stand_ins.stops], include_stop=params.include_stop_str_in_output)
        self._unarmed = params.min_tokens  # tokens still to come in which a stop string is ordinary text
        self._answer_start = None
        if stops and (span := request.before_answer):
            names_a_marker = any(span.opener in stop or span.closer in stop for stop in stops)  # and so is meant for it
            self._answer_start = None if names_a_marker else AnswerStart(span)

    @property
    def stop_string(self) -> str | None:
        """The stop string that has ended the text, if one has."""
        matched = self._stops.matched
        return matched and self._stand_ins.stops.get(matched, matched)

    def push(self, token: int) -> str:
        """Take the next token, and return the text that is now safe to show."""
        self._unarmed -= 1
        before, text = "", self._detokenizer.push(token) + self._stand_ins.tokens.get(token, "")
        if self._answer_start:
            before, text = self._answer_start.split(text)
        return self._without_stand_ins(before + self._stops.push(text, armed=self._unarmed < 0))

    def flush(self) -> str:
        """Return what was held back, once no token is to come."""
        if self._stops.matched:
            return ""
        undecided = self._answer_start.flush() if self._answer_start else ""
        return self._without_stand_ins(undecided + self._stops.flush()) + self._detokenizer.flush()

    def fork(self) -> Self:
        """Return a copy that goes on by itself, as a beam does."""
        twin = copy.copy(self)
        twin._detokenizer, twin._stops = self._detokenizer.fork(), copy.copy(self._stops)
        twin._answer_start = copy.copy(self._answer_start)
        return twin

    def _without_stand_ins(self, text: str) -> str:
        return text.encode(errors="ignore").decode() if self._stand_ins.tokens else text


@functools.lru_cache(maxsize=64)
def _stand_ins(tokenizer: Tokenizer, stops: tuple[str, ...]) -> StandIns:
    """Give each special token that a stop string names a lone surrogate, which no token's text can hold."""
    special = ((name, token) for name, token in tokenizer.added_ids.items() if token in tokenizer.special_ids)
    named = [(name, token) for name, token in special if any(name in stop for stop in stops)]
    tokens, rewritten = {}, list(stops)
    for (name, token), code in zip(named, SURROGATES, strict=False):
        tokens[token] = chr(code)
        rewritten = [stop.replace(name, chr(code)) for stop in rewritten]
    return StandIns(tokens, {new: stop for new, stop in zip(rewritten, stops, strict=True) if new != stop})
