"""Stored responses: through a server with two keys, and then the store's memory by itself."""

import random
import re
import tracemalloc

import openai
import pytest
from openai.types.responses import Response, ResponseInputMessageItem, ResponseItem
from starlette.exceptions import HTTPException

from relight import InvalidRequestError
from relight.server.openai.responses.body import ResponsesBody
from relight.server.openai.responses.history import MAX_HISTORY_ITEMS, whole_history
from relight.server.openai.responses.memory_store import MemoryStore, StoredResponse
from tests.support.sdk_types import R, post, validate

TOOLS = [{"type": "function", "name": "get_weather", "parameters": {"type": "object"}}]
QUESTION = {"role": "user", "content": "#weather"}
OTHER_KEY = {"authorization": "Bearer two"}


def result_of(reply):
    return {"type": "function_call_output", "call_id": reply["output"][-1]["call_id"], "output": "Mild."}


def refusal(response):
    return response.status_code, response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_previous_response_and_references_give_the_prompt_of_the_whole_history(agent_server, stream):
    first = post(agent_server, R, input=[QUESTION], tools=TOOLS, instructions="Dropped later.", stream=stream)
    first = first[-1]["response"] if stream else first
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    del references[0]["type"]
    forms = [
        {"input": [QUESTION, *first["output"], result_of(first)]},
        {"input": [result_of(first)], "previous_response_id": first["id"]},
        {"input": [QUESTION, *references, result_of(first)]},
    ]
    whole, *others = (post(agent_server, R, tools=TOOLS, cache_salt=str(stream), **form) for form in forms)
    for reply in others:
        assert reply["usage"]["input_tokens"] == whole["usage"]["input_tokens"]
        assert reply["usage"]["input_tokens_details"]["cached_tokens"] >= whole["usage"]["input_tokens"] - 16
    assert (first["store"], others[0]["previous_response_id"]) == (True, first["id"])
    assert validate([Response], agent_server.http.get(f"{R}/{first['id']}").json()) == first


def test_the_sdk_lists_and_deletes_and_a_later_response_keeps_its_history(agent_server):
    first = post(agent_server, R, input="#weather", tools=TOOLS)
    inputs = [result_of(first), {"role": "assistant", "content": "Mild."}, {"role": "user", "content": "Sure?"}]
    second = post(agent_server, R, input=inputs, tools=TOOLS, previous_response_id=first["id"])
    with openai.OpenAI(base_url=f"{agent_server.url}/v1", api_key="one") as client:
        client.responses.delete(first["id"])
        with pytest.raises(openai.NotFoundError, match="was deleted"):
            client.responses.retrieve(first["id"])
        with pytest.raises(openai.BadRequestError, match="logprobs, which are returned once"):
            client.responses.retrieve(second["id"], include=["message.output_text.logprobs"])
        ids = [item.id for item in client.responses.input_items.list(second["id"], limit=2)]
    listing = agent_server.http.get(f"{R}/{second['id']}/input_items?order=asc").json()
    assert [item["id"] for item in listing["data"]] == ids[::-1]
    assert ids[::-1][1:4] == [item["id"] for item in first["output"]]
    assert len(ids) == 7
    for item in listing["data"]:
        is_input = item["type"] == "message" and item["role"] != "assistant"
        validate([ResponseInputMessageItem if is_input else ResponseItem], item)
    assert post(agent_server, R, input="a", previous_response_id=second["id"])["status"] == "completed"
    for query in "after=nothing", "limit=101", "order=up":
        assert refusal(agent_server.http.get(f"{R}/{second['id']}/input_items?{query}"))[0] == 400


def test_another_key_can_neither_use_nor_delete_a_response(agent_server):
    reply, http = post(agent_server, R, input="a"), agent_server.http
    attempts = [
        http.get(f"{R}/{reply['id']}", headers=OTHER_KEY),
        http.get(f"{R}/{reply['id']}/input_items", headers=OTHER_KEY),
        http.delete(f"{R}/{reply['id']}", headers=OTHER_KEY),
        http.post(R, json={"input": "a", "previous_response_id": reply["id"]}, headers=OTHER_KEY),
        http.post(R, json={"input": [{"id": reply["output"][0]["id"]}]}, headers=OTHER_KEY),
    ]
    for status, message in map(refusal, attempts):
        assert (status, "was not found" in message) == (404, True)
    assert http.get(f"{R}/{reply['id']}").status_code == 200


def test_a_client_chooses_only_the_id_of_a_response_that_is_not_stored(agent_server):
    stored, plain = (post(agent_server, R, {"x-request-id": "mine"}, input="a", store=store) for store in (True, False))
    assert re.fullmatch("resp_[0-9a-f]{48}", stored["id"])
    assert (plain["id"], plain["store"]) == ("resp_mine", False)
    assert refusal(agent_server.http.get(f"{R}/resp_mine"))[0] == 404


def test_a_full_store_expires_its_own_keys_oldest_and_says_so(agent_server):
    def store_padded(size, headers=None):
        padding = {"type": "reasoning", "encrypted_content": random.randbytes(size // 2).hex()}
        return post(agent_server, R, headers, input=[padding, {"role": "user", "content": "a"}], max_output_tokens=1)

    others = store_padded(0)
    oldest, *_, newest = (store_padded(100_000, OTHER_KEY) for _ in range(3))
    too_large = store_padded(300_000, OTHER_KEY)
    status, message = refusal(agent_server.http.get(f"{R}/{oldest['id']}", headers=OTHER_KEY))
    assert (status, "has expired" in message, "--response-store-bytes" in message) == (404, True, True)
    assert (newest["store"], too_large["store"]) == (True, False)
    assert agent_server.http.get(f"{R}/{newest['id']}", headers=OTHER_KEY).status_code == 200
    assert agent_server.http.get(f"{R}/{others['id']}").status_code == 200


def put(store, inputs, output=b'{"role":"assistant"}'):
    response_id, item_id = store.new_id("resp"), store.new_id("msg")
    assert store.put(response_id, StoredResponse(b"{}" * 200, b"tools" * 2000, inputs, [output]), [item_id])
    return response_id, item_id


def test_a_long_conversation_takes_linear_memory_which_is_counted():
    store, history, ids = MemoryStore(2**30), [], []
    tracemalloc.start()
    for turn in range(200):
        question, answer = (f"{role} {turn}".ljust(500) for role in ("question", "answer"))
        # The client sends all of it again, so each request has its own copy of each item.
        ids.append(put(store, [text.encode() for text in [*history, question]], answer.encode())[0])
        history += question, answer
    del history
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < store.num_bytes < 200 * 3000
    assert store.get(ids[2]).inputs[-2:] == [b"answer 1".ljust(500), b"question 2".ljust(500)]


def test_random_use_keeps_the_bound_and_every_history_and_frees_everything():
    rng, store, expected = random.Random(0), MemoryStore(60_000), {}
    for step in range(600):
        alive = [each for each in expected if each in store._responses]
        history = expected[rng.choice(alive)][: rng.randrange(12)] if alive else []
        inputs, output = [*history, rng.choice([b"same", b"%d" % step * 200])], b"output %d" % step
        expected[put(store, inputs, output)[0]] = [*inputs, output]
        assert store.num_bytes <= store.max_bytes
        chosen = rng.choice(list(store._responses))
        assert store.get(chosen).inputs + store.get(chosen).outputs == expected[chosen]
        if rng.random() < 0.2:
            store.delete(chosen)
    for response_id in list(store._responses):
        store.delete(response_id)
    assert (store.num_bytes, store._links, store._output_items) == (0, {}, {})


def test_a_reference_keeps_its_response_from_expiring():
    store = MemoryStore(20_000)
    (_, used), (_, unused) = put(store, [b"a"]), put(store, [b"b"])
    for step in range(20):
        store.output_item(used)
        put(store, [b"%d" % step])
    with pytest.raises(HTTPException, match=r"item 'msg_\w+' has expired"):
        store.output_item(unused)


def test_a_small_request_cannot_name_a_huge_history():
    store = MemoryStore(2**26)
    _, item_id = put(store, [], b" " * 1000)
    with pytest.raises(InvalidRequestError, match="input names 11000 bytes of stored items, and the limit is 10000"):
        whole_history(ResponsesBody(input=[{"id": item_id}] * 11), store, 10_000)
    response_id, _ = put(store, [b"{}"] * MAX_HISTORY_ITEMS)
    with pytest.raises(InvalidRequestError, match=f"the limit is {MAX_HISTORY_ITEMS}"):
        whole_history(ResponsesBody(input="a", previous_response_id=response_id), store, 2**24)


def test_a_store_of_no_size_says_that_it_is_off():
    with pytest.raises(HTTPException, match="--response-store-bytes is 0"):
        MemoryStore(0).get("resp_\ud800")
