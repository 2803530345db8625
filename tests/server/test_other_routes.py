"""`/generate`, the tokenizer's routes, and the errors of Anthropic's."""

import json
import time

import pytest

import relight
from tests.support.checkpoints import VOCAB
from tests.support.processes import Server

pytestmark = pytest.mark.usefixtures("bystander")

ASK = [{"role": "user", "content": "Hello"}]
OLD_BENCHMARK = {"prompt": "The sky", "n": 1, "best_of": 1, "use_beam_search": False, "temperature": 1.0, "top_p": 1.0}
OLD_BENCHMARK |= {"max_tokens": 9, "ignore_eos": True, "stream": False, "seed": 4}


def generate(server, **body):
    return server.http.post("/generate", content=json.dumps(OLD_BENCHMARK | body))


def test_generate_gives_the_prompt_with_its_outputs_and_distserves_timings(server):
    began, reply, ended = time.perf_counter(), generate(server).json(), time.perf_counter()
    assert reply["text"] == ["The sky" + server.complete(**OLD_BENCHMARK)["choices"][0]["text"]]
    events = {event["event_type"]: event["timestamp"] for event in reply["lifetime_events"]}
    assert (
        " ".join(events) == "issued context_begin context_end migration_begin migration_end decoding_begin decoding_end"
    )
    assert (len(reply["timestamps"]), reply["timestamps"][0]) == (9, events["context_end"])
    for times in list(events.values()), reply["timestamps"]:
        assert [began, *times, ended] == sorted([began, *times, ended])


def test_generate_streams_the_whole_text_so_far_between_nuls(server):
    *chunks, rest = generate(server, n=2, best_of=None, stream=True, max_tokens=200).content.split(b"\0")
    *earlier, last = map(json.loads, chunks)
    assert (rest, last["text"]) == (b"", generate(server, n=2, best_of=None, max_tokens=200).json()["text"])
    assert earlier
    assert all(chunk.keys() == {"text"} and last["text"][1].startswith(chunk["text"][1]) for chunk in earlier)


@pytest.mark.parametrize(
    "body", [{"colour": 1}, {"top_p": 2}, {"prompt": "a " * 2000}, {"prompt": None}, {"logprobs": 99}]
)
def test_generate_refuses_without_an_error_key(server, body):
    response = generate(server, **body)
    assert (response.status_code, response.json().keys()) == (400, {"detail"})
    assert next(iter(body)) in response.json()["detail"]


def test_generate_takes_the_other_sampling_parameters(server):
    reply = generate(server, prompt="a " * 500, max_tokens=None, logprobs=1, detokenize=True).json()
    assert (
        len(reply["logprobs"][0])
        == len(reply["timestamps"])
        == 1024 - server.post("/tokenize", prompt="a " * 500)["count"]
    )


def test_a_truncated_prompt_is_echoed_as_it_ran(server):
    [choice] = server.complete(echo=True, max_tokens=0, logprobs=2, truncate_prompt_tokens=3)["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == (" sky is", ["<s>", " sky", " is"])


@pytest.mark.parametrize("settings", [{"use_beam_search": True}, {"best_of": 5, "seed": 1}], ids=str)
def test_a_selection_is_streamed_once_it_is_made(server, llm, settings):
    [expected] = llm.generate("The sky is", relight.SamplingParams(n=2, **settings), use_tqdm=False)
    chunks = server.complete(n=2, stream=True, return_token_ids=True, **settings)
    for choices in (
        server.complete(n=2, return_token_ids=True, **settings)["choices"],
        [c["choices"][0] for c in chunks],
    ):
        found = [(choice["index"], choice["text"], choice["token_ids"]) for choice in choices]
        assert found == [(sample.index, sample.text, sample.token_ids) for sample in expected.outputs]
        assert choices[1]["prompt_token_ids"] == expected.prompt_token_ids


def test_tokens_may_be_named_by_their_ids(server):
    [choice] = server.complete(logprobs=0, return_token_ids=True, return_tokens_as_token_ids=True)["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]


def test_tokenize_and_detokenize(server):
    text = "The 雪 " * 400  # longer than the context
    reply = server.post("/tokenize", prompt=text, add_special_tokens=False, return_token_strs=True)
    assert reply["count"] == len(reply["tokens"]) == len(reply["token_strs"]) > reply["max_model_len"] == 1024
    assert server.post("/detokenize", tokens=reply["tokens"]) == {"prompt": text}
    assert server.post("/tokenize", prompt=text)["tokens"] == [1, *reply["tokens"]]
    assert server.http.post("/detokenize", json={"tokens": [VOCAB]}).json()["param"] == "tokens"


def test_every_count_of_a_conversation_is_what_chat_bills(server):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    billed = server.chat(max_tokens=1, tools=tools)["usage"]["prompt_tokens"]
    assert server.post("/tokenize", messages=ASK, tools=tools)["count"] == billed
    counted = server.post("/v1/messages/count_tokens", messages=ASK, tools=[{"name": "f", "input_schema": {}}])
    assert counted == {"input_tokens": billed}


def test_the_small_routes(server, scripted):
    assert server.http.get("/version").json() == {"version": relight.__version__}
    assert scripted.http.get("/load").json() == {"server_load": 0}
    assert scripted.http.get("/tokenizer_info").json()["eos_token"] == "</s>"
    assert server.http.get("/tokenizer_info").status_code == 404


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("max_tokens", None),
        ("max_tokens", 0),
        ("stop_sequences", [""]),
        ("stop", [""]),
        ("messages", []),
        ("messages", [{"role": "user", "content": [{"type": "image"}]}]),
        ("tool_choice", {"type": "any"}),
        ("tools", [{"type": "computer_20250124", "name": "computer"}]),
        ("output_config", {"format": {"type": "json_schema", "schema": {"type": 7}}}),
    ],
)
def test_messages_refuses_in_anthropics_words(server, field, value):
    response = server.http.post("/v1/messages", json={"messages": ASK, "max_tokens": 1, field: value})
    refusal = response.json()
    assert (response.status_code, refusal["type"], refusal["error"]["type"]) == (400, "error", "invalid_request_error")
    assert refusal["error"]["message"].startswith(field)


def test_a_response_with_two_limits_is_refused_by_both_names(server):
    response = server.http.post("/v1/responses", json={"input": "a", "max_output_tokens": 1, "max_tokens": 2})
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith("max_tokens is another name for max_output_tokens")


def test_truncation_side_chooses_the_end_that_is_cut(server):
    body = {"prompt": "123456", "echo": True, "max_tokens": 0, "truncate_prompt_tokens": 4}
    texts = [server.complete(truncation_side=side, **body)["choices"][0]["text"] for side in (None, "left", "right")]
    assert texts == ["456", "456", "123"]


@pytest.mark.slow
def test_two_servers_do_not_repeat_each_others_unseeded_samples(tiny):
    def first_sample(*flags):
        with Server(tiny, "--no-standby", *flags) as server:
            return server.complete(temperature=2, ignore_eos=True)["choices"][0]["text"]

    assert first_sample() != first_sample("--seed=0")  # 0 is the engine's default
