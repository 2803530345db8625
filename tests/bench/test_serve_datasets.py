import json
import random
import re
from itertools import islice

import pytest

from relight.bench.serve.options import ServeOptions
from relight.bench.serve.recorded import custom_runs, sharegpt_runs
from relight.bench.serve.request import Request
from relight.bench.serve.synthetic import random_runs, workload_runs
from relight.bench.workloads import WORKLOADS
from relight.core.errors import StartupError
from relight.text.tokenizer import Tokenizer
from tests.support import checkpoints


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


@pytest.fixture
def load(tmp_path, tokenizer):
    """The requests of each run, from a file with this content."""

    def runs(name, content, count=1, **keywords):
        file = tmp_path / "data.json"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        options = ServeOptions(dataset_name=name, dataset_path=str(file), **{"num_prompts": 3} | keywords)
        return list(islice({"sharegpt": sharegpt_runs, "custom": custom_runs}[name](file, options, tokenizer), count))

    return runs


def conversation(*turns):
    return {"conversations": [{"from": "human", "value": turn} for turn in turns]}


def tokens(count):
    """For the tiny tokenizer, which adds one of its own."""
    return "#" * (count - 1)


CONVERSATIONS = [conversation(f"Question {number}, café\u2028?", tokens(5 + number)) for number in range(12)]
PROMPTS = [{"prompt": f"Question {number}, café\u2028?", "output_tokens": 5 + number} for number in range(12)]


def lines(entries):
    return "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries)


def test_sharegpt_is_shuffled_as_by_pythons_seeded_random_and_each_run_goes_on_through_the_file(load):
    shuffled = list(CONVERSATIONS)
    random.Random(7).shuffle(shuffled)
    turns = [[turn["value"] for turn in entry["conversations"]] for entry in shuffled]
    expected = [Request(question, len(answer) + 1) for question, answer in turns]
    content = json.dumps([conversation("alone"), *CONVERSATIONS])
    assert load("sharegpt", content, 2, seed=7) == [expected[:3], expected[3:6]]


@pytest.mark.parametrize(
    ("prompt", "output", "fixed", "kept"),
    [
        *[(4, 4, None, True), (3, 4, None, False), (4, 3, None, False), (1024, 1024, None, True)],
        *[(1025, 4, None, False), (1024, 1025, None, False), (4, 1, 2, True), (4, 4, 2045, False)],
    ],
)
def test_sharegpts_length_filter(load, prompt, output, fixed, kept):
    content = json.dumps([conversation(tokens(prompt), tokens(output))])
    if kept:
        assert load("sharegpt", content, sharegpt_output_len=fixed) == [[Request(tokens(prompt), fixed or output)] * 3]
    else:
        with pytest.raises(StartupError, match="has no conversation with a prompt of 4 to 1024 tokens"):
            load("sharegpt", content, sharegpt_output_len=fixed)


def test_a_file_that_is_too_short_is_used_in_full_and_then_repeated_with_a_warning(load, caplog):
    [run] = load("custom", lines(PROMPTS), num_prompts=20)
    assert (len(run), len(set(run[:12])), len(set(run))) == (20, 12, 12)
    assert "only 12 usable entries, so 8 requests are repeats" in caplog.text


SAVED_AS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \t\n\n"),
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_a_file_loads_the_same_however_it_was_saved(load, save):
    array = json.dumps(CONVERSATIONS, indent=1, ensure_ascii=False)
    assert load("sharegpt", save(array)) == load("sharegpt", save(lines(CONVERSATIONS))) == load("sharegpt", array)
    assert load("custom", save(lines(PROMPTS))) == load("custom", lines(PROMPTS))


def test_joined_files_may_each_have_a_byte_order_mark(load):
    joined = lines(PROMPTS[:5]).encode("utf-8-sig") + lines(PROMPTS[5:]).encode("utf-8-sig")
    assert load("custom", joined) == load("custom", lines(PROMPTS))


def test_odd_conversations_are_skipped_and_the_first_is_named(load, caplog):
    odd = [conversation(), conversation("one"), None, {}, {"conversations": None}, {"conversations": [None, None]}]
    odd += [conversation("question", None), conversation(5, "answer"), {"conversations": "text"}]
    assert load("sharegpt", json.dumps(odd + CONVERSATIONS)) == load("sharegpt", json.dumps(CONVERSATIONS))
    assert re.search(r"data.json, entry 3: .* skipped 7 such entries", caplog.text)


def test_half_of_a_surrogate_pair_is_replaced(load):
    assert load("sharegpt", json.dumps([conversation("cut \ud83d", "cut \ud83d")]))[0][0].prompt == "cut \ufffd"
    assert load("custom", json.dumps({"prompt": "cut \ud83d"}), skip_chat_template=True)[0][0].prompt == "cut \ufffd"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("sharegpt", "", " has no entries"),
        ("sharegpt", "[]", " has no entries"),
        ("sharegpt", '[\r\n{"conversations": [\r\n', ", line 3, column 1: not JSON"),
        ("sharegpt", '[{"messages": []}]', ', entry 1: expected "conversations"'),
        ("sharegpt", '[{"conversations": []}]', " has no conversation of two turns"),
        pytest.param("sharegpt", "[" * 100_000, ", line 1: maximum recursion", id="nesting"),
        ("custom", '{"prompt": "a"}\n\n{"prompt": "é"}'.encode("cp1252"), ", line 3: not UTF-8 text"),
        ("custom", '{"prompt": "a"}\n\n{prompt: "b"}', ", line 3, column 2: not JSON"),
        ("custom", '\n{"prompt": null}', ', line 2: expected an object whose "prompt"'),
        ("custom", '"text"', ', line 1: expected an object whose "prompt"'),
        ("custom", '{"prompt": "a"}', ", line 1: output_tokens must be an integer"),
        ("custom", '{"prompt": "a", "output_tokens": 1.5}', ", line 1: output_tokens must be an integer"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_the_place(load, name, content, message):
    with pytest.raises(StartupError, match=re.escape("data.json" + message)) as caught:
        load(name, content, custom_output_len=-1)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, Request("<s>[user] Hi\n[assistant] ", 256)),
        ({"skip_chat_template": True, "custom_output_len": -1}, Request("Hi", 9)),
        ({"backend": "openai-chat", "custom_output_len": 4}, Request("Hi", 4)),
    ],
)
def test_a_custom_prompt_goes_through_the_chat_template_once(load, keywords, expected):
    assert load("custom", '{"prompt": "Hi", "output_tokens": 9.0}', **keywords)[0][0] == expected


@pytest.mark.parametrize("make", [checkpoints.byte_level_tokenizer, checkpoints.sentencepiece_tokenizer])
def test_random_text_has_exactly_the_length_asked_for(make, tmp_path):
    make().save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    run = next(random_runs(ServeOptions(num_prompts=9, random_input_len=50, random_prefix_len=7), tokenizer))
    encoded = [tokenizer.encode(request.prompt) for request in run]
    assert ({len(ids) for ids in encoded}, len({tuple(ids[:8]) for ids in encoded}), len(set(run))) == ({57}, 1, 9)


def test_random_runs_have_the_same_lengths_and_new_tokens():
    options = ServeOptions(num_prompts=300, random_input_len=20, random_output_len=10, random_range_ratio=0.25)
    first, second = islice(random_runs(options, None), 2)
    assert [(len(r.prompt), r.max_tokens) for r in first] == [(len(r.prompt), r.max_tokens) for r in second]
    assert ({len(r.prompt) for r in first}, {r.max_tokens for r in first}) == (set(range(15, 26)), set(range(7, 14)))
    assert len({tuple(request.prompt[:4]) for request in first + second}) == 600
    assert next(random_runs(options, None)) == first


def test_a_workload_has_the_ids_of_the_offline_benchmarks_timed_runs():
    workload = WORKLOADS["cpu-batch"]
    for number, run in enumerate(islice(workload_runs("cpu-batch", ServeOptions()), 2), 1):
        assert [request.prompt for request in run] == workload.prompts(number, 128256)
        assert [(len(request.prompt), request.max_tokens) for request in run] == workload.lengths()
