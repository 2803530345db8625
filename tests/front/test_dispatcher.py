"""Reports that bring several tokens for a sequence, from a scripted engine."""

from types import SimpleNamespace

import pytest

from relight import SamplingParams
from relight.core.messages import Abort, Load, Progress, Report, TokenLogprobs
from relight.core.params import RequestOutputKind
from relight.core.record import Record, Sampling
from relight.front.dispatch import dispatcher as dispatcher_module
from relight.front.dispatch.dispatcher import Dispatcher
from relight.front.outputs.processor import OutputProcessor
from relight.front.request import Request
from relight.text.tokenizer import Tokenizer
from tests.support.engines import made_up_ready
from tests.support.metrics import observed

READY = made_up_ready(max_model_len=64, max_num_seqs=4, cache_tokens=64)


def serving(params, tokenizer=None):
    """A dispatcher with one request, whose record has the id 0; a function for its next output; and what was sent."""
    dispatcher, sent = Dispatcher(), []
    dispatcher.attach(SimpleNamespace(send=sent.append), READY)
    record = Record(id=0, call=0, priority=0, prompt=[5], sampling=Sampling(max_tokens=20), seed=0, salt=b"")
    outputs = OutputProcessor(dispatcher, tokenizer, 512)
    [state] = outputs.submit([Request("r", None, [record], params)], lambda _: None)

    def take_output():
        outputs.process_updates()
        return state.take_output()

    return dispatcher, take_output, sent


def report(tokens, **load):
    return [
        Report([Progress(0, 0, t, -1.0, token_logprobs=TokenLogprobs(-1.0, 1, [], [])) for t in tokens], Load(**load))
    ]


def test_a_stop_string_in_the_middle_of_a_run_drops_the_rest(tiny):
    tokenizer = Tokenizer(tiny)
    tokens = tokenizer.hf.convert_tokens_to_ids(list("abcdef"))
    params = SamplingParams(stop="cd", logprobs=0, output_kind=RequestOutputKind.DELTA)
    dispatcher, take_output, sent = serving(params, tokenizer)
    dispatcher.apply(report(tokens[:1]))
    take_output()
    dispatcher.apply(report(tokens[1:]))
    output = take_output()
    [sample] = output.outputs
    assert (sample.text, sample.token_ids, sample.stop_reason) == ("b", tokens[1:4], "cd")
    assert [list(entry) for entry in sample.logprobs] == [[token] for token in tokens[1:4]]
    assert (len(output.metrics.token_times), dispatcher.stats().counts["generation_tokens"]) == (4, 4)
    assert sent[-1] == Abort([0])


@pytest.mark.parametrize(("first", "count"), [([7], 5), ([7, 7, 7], 7)])
def test_the_tokens_of_a_step_share_its_wait(monkeypatch, first, count):
    monkeypatch.setattr(dispatcher_module, "time", SimpleNamespace(time=iter([100.0, 102.0, 103.0]).__next__))
    dispatcher, _, _ = serving(SamplingParams())
    for tokens in first, [7] * 4, [7]:
        dispatcher.apply(report(tokens))
    gaps = observed(dispatcher.stats(), "inter_token_latency_seconds")
    assert (gaps["sum"], gaps["count"], gaps["0.5"] - gaps["0.4"]) == (3, count, 4)


def test_the_counts_of_drafts_outlive_an_engine():
    dispatcher, _, sent = serving(SamplingParams())
    dispatcher.apply(report([], drafts=1, draft_tokens=4, accepted_tokens=1))
    dispatcher.apply(report([], drafts=2, draft_tokens=8, accepted_tokens=5))
    dispatcher.detach(None)
    dispatcher.attach(SimpleNamespace(send=sent.append), READY)
    dispatcher.apply(report([], drafts=1, draft_tokens=3, accepted_tokens=2))
    assert dispatcher.status()["speculation"] == {"drafts": 3, "draft_tokens": 11, "accepted_tokens": 7}


def test_a_sample_that_waits_for_an_engine_or_a_grammar_is_deferred():
    def deferred():
        return dispatcher.status(0)["deferred"]

    dispatcher, _, _ = serving(SamplingParams())
    assert (dispatcher.status(0)["waiting"], deferred()) == (1, 0)
    dispatcher.apply(report([], waiting=1, deferred=1))
    assert deferred() == 1
    dispatcher.detach(None)
    assert deferred() == 1
    dispatcher.attach(SimpleNamespace(send=lambda _: None), READY)
    assert deferred() == 0
