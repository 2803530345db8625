"""Text, stop strings and logprobs are made outside the supervisor's thread, and cost no other request anything."""

import pickle
import threading
from collections import deque
from concurrent.futures import Future
from types import SimpleNamespace

import msgspec
import pytest

from relight import AsyncLLM, InvalidRequestError, RequestOutputKind, SamplingParams, StructuredOutputsParams
from relight.core.messages import Load, Progress, Report, TokenLogprobs
from relight.core.options import EngineOptions
from relight.front.dispatch.dispatcher import Dispatcher
from relight.front.inputs.processor import InputProcessor
from relight.front.inputs.tokenization import PromptTokenizer
from relight.front.outputs import processor
from relight.front.outputs.processor import OutputProcessor
from relight.front.request import Request
from relight.text.detokenizer import Detokenizer
from tests.support.checkpoints import VOCAB, ids
from tests.support.engines import made_up_ready, record
from tests.support.processes import wait_until

GREEDY = {"temperature": 0, "ignore_eos": True}
LOGPROBS = TokenLogprobs(-1.0, 3, list(range(20)), [-1.0] * 20)


def scripted(tokenizer=None):
    """A dispatcher and an output processor with no thread, and the sizes of the messages that their engine got."""
    dispatcher, sizes = Dispatcher(), []
    engine = SimpleNamespace(send=lambda command: sizes.append(len(msgspec.msgpack.encode(command))))
    dispatcher.attach(engine, made_up_ready(max_model_len=2**14, max_num_seqs=512, cache_tokens=2**16))
    return dispatcher, OutputProcessor(dispatcher, tokenizer, 2**17), sizes


def test_an_exception_in_making_text_fails_that_request_alone(llm, monkeypatch, caplog):
    params = [SamplingParams(max_tokens=30, allowed_token_ids=allowed, **GREEDY) for allowed in ([7, 8], [9], [7, 8])]
    expected, push = llm.generate([ids(5)] * 3, params, use_tqdm=False), Detokenizer.push
    monkeypatch.setattr(Detokenizer, "push", lambda self, token: 1 / 0 if token == 9 else push(self, token))
    for _ in range(2):
        first, failed, last = (each.outputs[0] for each in llm.generate([ids(5)] * 3, params, use_tqdm=False))
        assert (first.text, last.text) == (expected[0].outputs[0].text,) * 2
        assert (failed.finish_reason, "ZeroDivisionError" in failed.stop_reason) == ("error", True)
    assert '1 samples have the finish reason "error", and are incomplete; the first is of prompt 1' in caplog.text
    assert (llm.status()["restarts"], llm.status()["kv"]["held_tokens"]) == (0, 0)


def test_no_text_is_made_in_the_supervisors_thread(llm, monkeypatch):
    threads, push = set(), Detokenizer.push

    def noting(self, token):
        threads.add(threading.current_thread().name)
        return push(self, token)

    monkeypatch.setattr(Detokenizer, "push", noting)
    llm.generate("a", SamplingParams(stop="never", logprobs=1, **GREEDY), use_tqdm=False)
    assert threads == {"relight-outputs"}


def test_a_stop_string_frees_its_sequence_although_nobody_reads(llm):
    [digit] = llm.get_tokenizer().encode("7", add_special_tokens=False)
    before = llm.status()["computed_tokens"]
    llm.add_request("unread", [5], SamplingParams(max_tokens=1000, allowed_token_ids=[digit], stop="777"))
    wait_until(lambda: not llm.status()["running"] + llm.status()["waiting"])
    assert llm.status()["computed_tokens"] - before < 900
    [output] = llm.step()
    assert (output.outputs[0].token_ids, output.outputs[0].stop_reason) == ([digit] * 3, "777")


@pytest.mark.timeout(60)
@pytest.mark.parametrize("seed", range(3))
def test_a_beam_with_an_invalid_byte_stops_at_the_replacement_mark(llm, seed):
    params = SamplingParams(n=8, use_beam_search=True, max_tokens=12, stop="\ufffd", **GREEDY)
    beams = llm.generate([ids(6, seed)], params, use_tqdm=False)[0].outputs
    assert len(beams) == 8
    assert any(beam.stop_reason == "\ufffd" for beam in beams)
    assert not any("\ufffd" in beam.text for beam in beams if beam.finish_reason == "stop")


def test_a_scored_chunk_is_read_a_turn_at_a_time_and_never_under_the_dispatchers_lock():
    spelled = []
    tokenizer = SimpleNamespace(token_text=spelled.append, special_ids=(), token_bytes=lambda token: b"x")
    dispatcher, outputs, _ = scripted(tokenizer)
    scoring = Request("s", None, [record(ids(8193), 0, prompt_logprobs=20)], SamplingParams(prompt_logprobs=20))
    [scored] = outputs.submit([scoring], lambda _: None)
    [stream] = outputs.submit([Request("b", None, [record([5], 9)], SamplingParams())], lambda _: None)
    chunk = Progress(0, 1, finish="length", prompt_logprobs=[LOGPROBS] * 8192)
    dispatcher.apply([Report([chunk, Progress(1, 1, 7)], Load())])
    assert spelled == []
    outputs.process_updates()
    assert (stream.take_output().outputs[0].text, scored.take_output()) == ("x", None)
    assert len(spelled) == 21 * processor.TOKENS_PER_TURN
    while outputs.process_updates():
        pass
    assert len(scored.take_output().prompt_logprobs) == 8193


@pytest.mark.parametrize(("num_prompts", "n"), [(1, 2048), (2048, 1)])
def test_allowed_ids_are_sent_once_and_count_toward_the_window(num_prompts, n):
    dispatcher, outputs, sizes = scripted()
    inputs = InputProcessor(EngineOptions("m"), PromptTokenizer(None, None, 2**17, 64), None, frozenset())
    checked = inputs.check_params(SamplingParams(n=n, allowed_token_ids=list(range(100_000))))
    outputs.submit([inputs.process([5], checked, "r", 0, None).result() for _ in range(num_prompts)], lambda _: None)
    assert sum(sizes) < 2**20
    assert len(dispatcher._backlog.open) == 2048


def test_requests_with_large_rules_of_their_own_are_sent_a_window_at_a_time():
    dispatcher, outputs, _ = scripted()
    records = [record([5], 1, allowed_ids=(number,) * 2**18) for number in range(40)]
    outputs.submit([Request("r", None, [each], SamplingParams()) for each in records], lambda _: None)
    assert len(dispatcher._backlog.open) == 16


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_flat_logprobs_read_like_the_lists(llm, kind):
    def collect(flat):
        settings = {"logprobs": 3, "prompt_logprobs": 2, "flat_logprobs": flat, "output_kind": kind}
        llm.add_request("r", ids(9), SamplingParams(seed=1, temperature=2, ignore_eos=True, **settings))
        outputs = []
        while llm.has_unfinished_requests():
            outputs += llm.step()
        parts = outputs if kind is RequestOutputKind.DELTA else outputs[-1:]
        assert all(len(each.outputs[0].logprobs) == len(each.outputs[0].token_ids) for each in outputs)
        return outputs[-1].prompt_logprobs, [entry for each in parts for entry in each.outputs[0].logprobs]

    (prompt, generated), (flat_prompt, flat_generated) = collect(False), collect(True)
    assert (type(prompt), isinstance(flat_prompt, list)) == (list, False)
    assert (flat_prompt, flat_generated) == (prompt, generated)
    assert (flat_prompt[0], flat_prompt[-1], flat_prompt[2:5]) == (None, prompt[-1], prompt[2:5])
    assert pickle.loads(pickle.dumps(flat_prompt)) == prompt


def test_an_output_thread_beyond_repair_ends_every_request_and_says_so(monkeypatch):
    dispatcher, outputs, _ = scripted()
    woken = threading.Event()
    [state] = outputs.submit([Request("r", None, [record([5], 9)], SamplingParams())], lambda _: woken.set())
    monkeypatch.setattr(outputs, "_enqueue", lambda samples: 1 / 0)
    outputs.start()
    dispatcher.apply([Report([Progress(0, 1, 7)], Load())])
    assert woken.wait(30)
    assert state.take_output().outputs[0].stop_reason == dispatcher.fatal_error
    assert "ZeroDivisionError" in dispatcher.fatal_error


def test_a_last_chunk_that_comes_in_the_middle_of_a_read_loses_no_prompt_logprobs():
    dispatcher, outputs, _ = scripted()
    request = Request("s", None, [record(ids(21), 0, prompt_logprobs=20)], SamplingParams(prompt_logprobs=20))

    class Interrupted(deque):
        def __bool__(self):
            if len(self) == 0 and request.num_scored == 10:
                dispatcher.apply([Report([Progress(0, 11, finish="length", prompt_logprobs=[LOGPROBS] * 10)], Load())])
                return False  # as it was when the look began
            return len(self) > 0

    request.prompt_logprobs = Interrupted()
    [state] = outputs.submit([request], lambda _: None)
    dispatcher.apply([Report([Progress(0, 1, prompt_logprobs=[LOGPROBS] * 10)], Load())])
    while outputs.process_updates():
        pass
    assert len(state.take_output().prompt_logprobs) == 21


def test_a_search_with_no_token_to_choose_is_refused(llm):
    params = SamplingParams(n=2, use_beam_search=True, min_tokens=2, stop_token_ids=list(range(VOCAB)), temperature=0)
    with pytest.raises(InvalidRequestError, match="stop_token_ids would ban every token"):
        llm.generate("a", params)


def test_the_prompts_of_a_call_share_one_grammar_check_which_a_refusal_withdraws():
    checks = []
    checker = SimpleNamespace(submit=lambda source, param: checks.append(Future()) or checks[-1])
    llm = SimpleNamespace(
        _inputs=InputProcessor(EngineOptions("m"), PromptTokenizer(None, None, 9, 9), checker, frozenset()),
        spec=SimpleNamespace(pooler=None),
    )
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="a+"))
    with pytest.raises(InvalidRequestError, match="token ids from 0 to 8"):
        AsyncLLM.prepare(llm, [[1], [2], [3], [99]], params, "r", 0, None)
    assert [check.cancelled() for check in checks] == [True]
