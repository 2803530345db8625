import pytest
from tokenizers import normalizers

from relight.server.openai.completion_logprobs import prompt_offsets
from relight.text.tokenizer import Tokenizer
from tests.support.checkpoints import BOS, ids, sentencepiece_tokenizer

FIXED = {"temperature": 0, "ignore_eos": True}


def test_the_reply_has_every_field_and_the_first_served_name(server):
    body = {"model": "alias", "prompt": "The sky", "max_tokens": None, "stop": None, "unknown_field": 1} | FIXED
    reply = server.http.post("/v1/completions", json=body, headers={"X-Request-Id": "abc"}).json()
    assert (reply["id"], reply["object"], reply["model"]) == ("cmpl-abc", "text_completion", "tiny")
    assert reply["choices"][0].keys() == {
        "index",
        "text",
        "logprobs",
        "finish_reason",
        "stop_reason",
        "prompt_logprobs",
    }
    usage = reply["usage"]
    assert (usage["completion_tokens"], usage["total_tokens"]) == (16, 16 + usage["prompt_tokens"])


def test_choices_are_numbered_by_prompt_then_sample_streamed_or_not(server):
    request = {"prompt": [ids(5), ids(9)], "n": 3, "seed": 4, "max_tokens": 8, "ignore_eos": True}
    plain = server.complete(**request)
    assert [choice["index"] for choice in plain["choices"]] == list(range(6))
    assert (plain["usage"]["prompt_tokens"], plain["usage"]["completion_tokens"]) == (14, 48)
    alone = server.complete(**request | {"prompt": ids(9), "n": 1, "seed": 6})
    assert alone["choices"][0]["text"] == plain["choices"][5]["text"]

    *chunks, last = server.complete(**request, stream=True, stream_options={"include_usage": "true"})
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
    for choice in plain["choices"]:
        own = [part for chunk in chunks for part in chunk["choices"] if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        assert [part["finish_reason"] for part in own if part["finish_reason"]] == ["length"]
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], 62)


def test_continuous_usage_counts_up(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.complete(**FIXED, max_tokens=40, stream=True, stream_options=options)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts)
    assert counts[-2:] == [40, 40]


def check_offsets(choice, skipped=("<s>", "</s>", "<unk>")):
    text, lists = choice["text"], choice["logprobs"]
    assert lists["text_offset"] == sorted(lists["text_offset"])
    assert lists["text_offset"][-1] <= len(text)
    for token, offset in zip(lists["tokens"], lists["text_offset"], strict=True):
        if token not in skipped and "\ufffd" not in token:
            assert token.startswith(text[offset : offset + len(token)]), (token, offset)


@pytest.mark.parametrize("prompt", ["The sky is", "<s>é € 😀 is</s> blue"])
def test_offsets_index_the_text_although_the_tokenizer_adds_bos(server, prompt):
    [choice] = server.complete(prompt, echo=True, logprobs=0, max_tokens=40, **FIXED)["choices"]
    check_offsets(choice)
    offsets = choice["logprobs"]["text_offset"]
    assert (offsets[:2], offsets[-40]) == ([0, 0], len(prompt))


def test_offsets_in_a_stop_string_are_the_end_of_the_text_in_a_stream_too(server):
    digits = [server.post("/tokenize", prompt=digit)["tokens"][-1] for digit in "0123456789"]
    request = {"logprobs": 0, "max_tokens": 30, "allowed_token_ids": digits, "seed": 1}
    request["stop"] = server.complete(**request)["choices"][0]["text"][10:16]
    [choice] = server.complete(**request)["choices"]
    assert choice["logprobs"]["text_offset"] == [*range(10), *[10] * 6]
    chunks = [chunk["choices"][0]["logprobs"] for chunk in server.complete(stream=True, **request)]
    assert {name: [each for chunk in chunks for each in chunk[name]] for name in chunks[0]} == choice["logprobs"]


def test_offsets_follow_a_text_that_the_tokenizer_has_respelled(tmp_path):
    respelling = sentencepiece_tokenizer()
    respelling.backend_tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFC(), respelling.backend_tokenizer.normalizer]
    )
    respelling.save_pretrained(tmp_path)
    tokenizer, text = Tokenizer(tmp_path), "The\u0301 is b"
    tokens = tokenizer.encode(text)
    assert list(map(tokenizer.token_name, tokens)) == ["<s>", "▁", "T", "h", "<0xC3>", "<0xA9>", "▁is", "▁b"]
    assert list(prompt_offsets(tokenizer, text, tokens)) == [0, 0, 0, 1, 2, 2, 4, 7]


def test_echo_with_logprobs_covers_the_prompt_and_then_the_output(server, tiny_oracle):
    prompt = [BOS, *ids(600, vocab=300)]  # more than one step
    request = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": 3} | FIXED
    [choice] = server.complete(**request)["choices"]
    lists = choice["logprobs"]
    assert {len(each) for each in lists.values()} == {604}
    assert (lists["tokens"][0], lists["token_logprobs"][0], lists["top_logprobs"][0]) == ("<s>", None, None)
    expected = tiny_oracle.logprobs(prompt[:1], prompt[1:])[range(600), prompt[1:]]
    assert lists["token_logprobs"][1:601] == pytest.approx(expected.tolist(), abs=1e-3)
    check_offsets(choice)
    # Evaluation harnesses tell whether a token is the greedy one by comparing these for equality.
    assert lists["token_logprobs"][601:] == [max(top.values()) for top in lists["top_logprobs"][601:]]

    chunks = [chunk["choices"][0]["logprobs"] for chunk in server.complete(**request, stream=True)]
    for name in "tokens", "text_offset":
        assert [item for chunk in chunks for item in chunk[name]] == lists[name]


@pytest.mark.parametrize("logprobs", [None, 1])
@pytest.mark.usefixtures("bystander")
def test_a_prompt_can_be_scored_with_nothing_generated(server, logprobs):
    reply = server.complete("The sky is", echo=True, logprobs=logprobs, max_tokens=0)
    [choice], usage = reply["choices"], reply["usage"]
    assert (choice["text"], choice["finish_reason"], usage["completion_tokens"]) == ("The sky is", "length", 0)
    if logprobs:
        assert len(choice["logprobs"]["token_logprobs"]) == usage["prompt_tokens"]


def test_only_the_same_salt_finds_cached_blocks(server):
    replies = [server.complete(ids(200), cache_salt=salt, max_tokens=1) for salt in "aba"]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 0, 199]


@pytest.mark.parametrize(
    "tiny_value", [{"temperature": 1e-4}, {"temperature": 1e-40}, {"top_p": 1e-9}, {"top_p": 0}, {"min_p": 1}]
)
@pytest.mark.usefixtures("bystander")
def test_a_vanishing_temperature_or_nucleus_is_greedy(server, tiny_value):
    assert server.complete(**tiny_value)["choices"] == server.complete(temperature=0)["choices"]


def test_models_health_and_status(server):
    cards = server.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [("tiny", 1024), ("alias", 1024)]
    assert server.http.get("/v1/models/alias").json() == cards[1]
    assert server.http.get("/health").status_code == 200
    status = server.status()
    assert (status["ready"], status["restarts"]) == (True, 0)
    assert status["kv"].items() > {"total_tokens": 4096, "held_tokens": 0, "host_tokens": 0}.items()
    assert [(each["role"], each["rank"], each["ready"]) for each in status["processes"]] == [
        ("engine", 0, True),
        ("keeper", 0, True),
        ("standby", 0, True),
    ]
    assert status["processes"][0]["pid"] in [process.pid for process in server.survivors()]
