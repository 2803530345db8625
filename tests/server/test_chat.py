from tests.support.checkpoints import EOS

FIXED = {"temperature": 0, "ignore_eos": True}


def test_a_stream_opens_every_choice_in_order_and_ends_each_once(server):
    request = {"n": 3, "seed": 1, "max_tokens": 12, "ignore_eos": True}
    plain, chunks = server.chat(**request), server.chat(**request, stream=True)
    assert (plain["object"], chunks[0]["object"]) == ("chat.completion", "chat.completion.chunk")
    parts = [chunk["choices"][0] for chunk in chunks]
    assert [(part["index"], part["delta"]["role"]) for part in parts[:3]] == [(i, "assistant") for i in range(3)]
    assert not any("role" in part["delta"] for part in parts[3:])
    for choice in plain["choices"]:
        own = [part for part in parts if part["index"] == choice["index"]]
        assert "".join(part["delta"]["content"] for part in own) == choice["message"]["content"]
        assert [part["finish_reason"] for part in own if part["finish_reason"]] == ["length"]


def test_the_output_limit_has_two_spellings_and_defaults_to_the_rest_of_the_context(server):
    assert server.chat(**FIXED, max_tokens=9, max_completion_tokens=5)["usage"]["completion_tokens"] == 5
    reply = server.chat("x" * 950, **FIXED)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (1024, "length")


def test_the_end_of_text_token_stops_and_is_counted_but_not_shown(server):
    reply = server.chat(logit_bias={str(EOS): 100})
    [choice] = reply["choices"]
    assert (choice["message"]["content"], choice["finish_reason"], choice["stop_reason"]) == ("", "stop", None)
    assert reply["usage"]["completion_tokens"] == 1


def test_text_parts_are_joined_with_a_newline(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert server.chat(parts, **FIXED, max_tokens=8)["choices"] == server.chat("a\nb", **FIXED, max_tokens=8)["choices"]


def test_logprobs_have_the_bytes_of_the_reply(server):
    [choice] = server.chat(**FIXED, max_tokens=30, logprobs=True, top_logprobs=3, skip_special_tokens=False)["choices"]
    content = choice["logprobs"]["content"]
    assert [len(entry["top_logprobs"]) for entry in content] == [3] * 30
    assert all(entry["top_logprobs"][0]["logprob"] == entry["logprob"] for entry in content)
    assert (
        bytes(b for entry in content for b in entry["bytes"]).decode(errors="replace") == choice["message"]["content"]
    )


def test_a_stream_ends_in_done_at_both_ends_of_top_p(server):
    for top_p in 0, 1:
        assert server.chat(stream=True, top_p=top_p, max_tokens=1)[-1]["choices"][0]["finish_reason"] == "length"
