import json
import multiprocessing
import signal
import sys
import threading

import pytest

from relight import LLM, EngineError, InvalidRequestError, SamplingParams, StructuredOutputsParams
from relight.front.supervise import starts
from tests.support.checkpoints import BOS, EOS, ids
from tests.support.processes import run, wait_until

HELLO = [{"role": "user", "content": "Hello"}]


def sample(llm, prompt="The sky is", **params):
    params = SamplingParams(**{"temperature": 0, "ignore_eos": True} | params)
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]


def test_every_form_of_prompt_gives_its_output_in_order(llm, tiny_oracle):
    tokens = llm.get_tokenizer().encode("The sky is")
    prompts = ["The sky is", {"prompt": "The sky is"}, {"prompt_token_ids": tokens}, tokens]
    params = [SamplingParams(temperature=0, max_tokens=count, logprobs=2, ignore_eos=True) for count in (9, 3, 7, 1)]
    outputs = llm.generate(prompts, params, use_tqdm=False)
    assert [output.prompt for output in outputs] == ["The sky is", "The sky is", None, None]
    assert [output.prompt_token_ids for output in outputs] == [tokens] * 4
    assert [len(output.outputs[0].token_ids) for output in outputs] == [9, 3, 7, 1]
    tiny_oracle.check_outputs(outputs)
    assert llm.generate([]) == []


def test_the_progress_bar_goes_to_standard_error(llm, capsys):
    llm.generate(["a", "b"])
    printed = capsys.readouterr()
    assert (printed.out, "2/2" in printed.err) == ("", True)


def test_logprobs_are_taken_before_temperature_and_ranked(llm, tiny_oracle):
    result = sample(llm, ids(9), temperature=3, seed=1, logprobs=2, repetition_penalty=1.5)
    expected = tiny_oracle.logprobs(ids(9), result.token_ids)
    for token, entries, row in zip(result.token_ids, result.logprobs, expected, strict=True):
        assert list(entries) == list(dict.fromkeys([token, *row.topk(2).indices.tolist()]))
        for other, entry in entries.items():
            assert (entry.logprob, entry.rank) == (
                pytest.approx(row[other].item(), abs=1e-3),
                (row >= row[other]).sum(),
            )
    total = expected[range(16), result.token_ids].sum().item()
    assert result.cumulative_logprob == pytest.approx(total, abs=1e-2)


def test_sample_i_uses_the_seed_plus_i_and_unseeded_requests_differ(llm):
    [output] = llm.generate("a", SamplingParams(n=3, seed=7, ignore_eos=True), use_tqdm=False)
    alone = [sample(llm, "a", temperature=1, seed=seed).token_ids for seed in (7, 8, 9, None, None)]
    assert [each.token_ids for each in output.outputs] == alone[:3]
    assert len(set(map(tuple, alone))) == 5


def test_a_stop_string_cuts_text_ids_and_logprobs(llm):
    letters = {"allowed_token_ids": [llm.get_tokenizer().convert_tokens_to_ids(c) for c in "abcdefgh"], "logprobs": 0}
    whole = sample(llm, **letters, temperature=2, seed=0)
    stop, end = whole.text[4:7], whole.text.find(whole.text[4:7]) + 3
    for include in False, True:
        cut = sample(llm, **letters, temperature=2, seed=0, stop=["zz", stop], include_stop_str_in_output=include)
        assert (cut.text, cut.finish_reason, cut.stop_reason) == (whole.text[: end - 3 * (not include)], "stop", stop)
        assert (cut.token_ids, len(cut.logprobs)) == (whole.token_ids[:end], end)


def test_stop_ids_end_of_text_and_min_tokens(llm):
    stopped = sample(llm, logit_bias={70: 99}, stop_token_ids=[70])
    assert (stopped.token_ids, stopped.text, stopped.finish_reason, stopped.stop_reason) == ([70], "", "stop", 70)
    late = sample(llm, logit_bias={EOS: 99}, ignore_eos=False, min_tokens=5)
    assert (late.token_ids.index(EOS), late.finish_reason, late.stop_reason) == (5, "stop", None)
    assert sample(llm, logit_bias={EOS: 99}, max_tokens=2, skip_special_tokens=False).text == "</s></s>"


def test_a_bad_word_never_comes(llm):
    letters = {"allowed_token_ids": [llm.get_tokenizer().convert_tokens_to_ids(c) for c in "qz"], "max_tokens": 40}
    assert "qz" in sample(llm, **letters, temperature=50, seed=0).text
    assert "qz" not in sample(llm, **letters, temperature=50, seed=0, bad_words=["qz"]).text
    with pytest.raises(InvalidRequestError, match="allowed_token_ids must include"):
        sample(llm, **letters, bad_words=["q", "z"])


def test_an_output_that_does_not_fit_runs_to_the_limit(llm):
    result = sample(llm, ids(1020), max_tokens=10**6, detokenize=False)
    assert (len(result.token_ids), result.finish_reason, result.text) == (4, "length", "")


def test_chat_adds_one_bos_and_takes_several_conversations(llm):
    expected = llm.get_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert expected.count(BOS) == 1
    assert [output.prompt_token_ids for output in llm.chat([HELLO, HELLO], use_tqdm=False)] == [expected] * 2
    assert llm.chat(HELLO, use_tqdm=False, chat_template="{{ x }}", chat_template_kwargs={"x": "y"})[0].prompt == "y"


def test_one_bad_prompt_is_named_and_none_runs(llm):
    with pytest.raises(ValueError, match=r"^prompt 1: prompt must have at least one token"):
        llm.generate(["a", ""])
    with pytest.raises(ValueError, match="2 entries for 1 prompts"):
        llm.generate("a", [SamplingParams()] * 2)
    changed = SamplingParams()
    changed.top_p = float("nan")
    with pytest.raises(ValueError, match="top_p"):
        llm.generate("a", changed)
    assert llm.status()["kv"]["held_tokens"] == 0


def test_an_unknown_option_is_a_type_error(tiny):
    with pytest.raises(TypeError, match="no option 'colour'"):
        LLM(tiny, colour=[])


def test_a_bare_config_runs_on_token_ids_with_its_generation_defaults(tiny, tmp_path):
    (tmp_path / "config.json").write_text((tiny / "config.json").read_text())
    (tmp_path / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3, "eos_token_id": [], "top_k": 1}))
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "enable_prefix_caching": False}
    with LLM(tmp_path, device="cpu", **options) as llm:
        first, second = (llm.generate(ids(40), use_tqdm=False)[0] for _ in range(2))
        assert first.outputs[0].token_ids == second.outputs[0].token_ids
        assert (len(first.outputs[0].token_ids), second.num_cached_tokens) == (3, 0)
        with pytest.raises(InvalidRequestError, match="skip_tokenizer_init"):
            llm.generate("text")
    assert (llm.status()["ready"], llm.status()["processes"]) == (False, [])
    with pytest.raises(EngineError, match="closed"):
        llm.generate(ids(4))


def test_a_script_needs_no_main_guard_and_no_close(tiny, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "from relight import LLM, SamplingParams\n"
        "print('started')\n"
        f"[output] = LLM({str(tiny)!r}).generate('a', SamplingParams(ignore_eos=True))\n"
        "print(len(output.outputs[0].token_ids))\n"
    )
    assert run([sys.executable, script])[:2] == (0, "started\n16\n")


@pytest.mark.slow
def test_the_garbage_collector_ends_the_engines_even_in_a_supervisors_thread(tiny):
    code = f"""if True:
        import gc, time, psutil
        from relight import LLM
        from relight.front.supervise import supervisor

        llm = LLM({str(tiny)!r}, device="cpu", data_parallel_size=2)
        engines = [psutil.Process(each["pid"]) for each in llm.status()["processes"]]
        gc.disable()
        llm.cycle = llm
        del llm
        supervisor.wait_for_children = lambda *_: gc.collect()
        while any(engine.is_running() for engine in engines):
            time.sleep(0.05)
        print(len(engines))
    """
    status, output, log = run([sys.executable, "-c", code], timeout=90)
    assert (status, output, "Traceback" in log) == (0, "2\n", False)


def test_ctrl_c_ends_a_call_promptly_and_leaves_the_engine_usable(llm):
    def interrupt():
        wait_until(lambda: llm.status()["kv"]["held_tokens"] > 1000)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        sample(llm, n=1000, max_tokens=1000)
    status = llm.status()
    assert (status["running"], status["waiting"], status["kv"]["held_tokens"]) == (0, 0, 0)
    assert len(sample(llm).token_ids) == 16


def short_then_endless(num_short, num_endless):
    params = [SamplingParams(max_tokens=2, ignore_eos=True)] * num_short
    params += [SamplingParams(max_tokens=1000, n=64, ignore_eos=True)] * num_endless
    return {"prompts": [ids(5, number) for number in range(len(params))], "sampling_params": params}


def once_finished(llm, count, action):
    """Run `action` in a thread, when `count` more outputs have finished."""
    before = llm.stats()[0].finishes["length"]

    def wait_and_act():
        wait_until(lambda: llm.stats()[0].finishes["length"] >= before + count)
        action()

    threading.Thread(target=wait_and_act, daemon=True).start()


def test_ctrl_c_keeps_the_finished_outputs(llm):
    call = short_then_endless(30, 3)
    once_finished(llm, 30, lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as caught:
        llm.generate(**call, use_tqdm=False)
    assert [output.prompt_token_ids for output in caught.value.outputs] == call["prompts"][:30]
    assert {len(output.outputs[0].token_ids) for output in caught.value.outputs} == {2}
    assert caught.value.unfinished == [30, 31, 32]


def test_finished_outputs_are_on_the_error_when_no_engine_can_start(tiny, hook, monkeypatch):
    hook.install(monkeypatch)
    monkeypatch.setattr(starts, "MAX_REFUSED_STARTS", 1)
    call = short_then_endless(571, 29)
    with LLM(tiny, device="cpu") as llm:
        once_finished(llm, 571, lambda: hook.arm("raise RuntimeError('the device is gone')", when="True"))
        with pytest.raises(EngineError, match="no engine can start") as caught:
            llm.generate(**call, use_tqdm=False)
    assert [output.prompt_token_ids for output in caught.value.outputs] == call["prompts"][:571]
    assert caught.value.unfinished == list(range(571, 600))
    with pytest.raises(EngineError, match="closed") as caught:  # before any prompt has been submitted
        llm.generate(["a", "b"], SamplingParams(structured_outputs=StructuredOutputsParams(regex="a")))
    assert (caught.value.outputs, caught.value.unfinished) == ([], [0, 1])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_its_parent_goes_on(llm):
    def try_each(results):
        calls = [lambda: llm.generate("a"), lambda: llm.add_request("r", "a"), llm.step, llm.status]
        for call in calls:
            with pytest.raises(EngineError) as caught:
                call()
            results.put(str(caught.value))

    context = multiprocessing.get_context("fork")
    child = context.Process(target=try_each, args=(results := context.Queue(),))
    child.start()
    try:
        assert all("a forked child cannot use it" in results.get(timeout=20) for _ in range(4))
    finally:
        child.kill()
        child.join()
    assert len(sample(llm).token_ids) == 16
