import json
import re
import shutil

import pytest

from relight import LLM, GuidedDecodingParams, InvalidRequestError, SamplingParams, StructuredOutputsParams
from relight.text.chat import Conversation
from relight.text.formats.tool import Tool
from relight.text.reply.rules import ReplyRules
from tests.support.checkpoints import byte_level_tokenizer, ids
from tests.support.schemas import SCHEMAS, Home, check_json

TAG = json.dumps({"structures": [{"begin": "<f>", "schema": {"type": "object"}, "end": "</f>"}], "triggers": ["<f>"]})


def shaped(n=1, max_tokens=200, settings=None, **answer):
    answer = StructuredOutputsParams(**answer)
    return SamplingParams(n=n, seed=0, max_tokens=max_tokens, structured_outputs=answer, **settings or {})


def test_200_sampled_replies_under_varied_schemas_all_validate_or_end_with_length(llm):
    prompts = [ids(9, seed) for seed in range(len(SCHEMAS))]
    outputs = llm.generate(prompts, [shaped(10, 400, json=schema) for schema in SCHEMAS], use_tqdm=False)
    replies = [(sample, schema) for output, schema in zip(outputs, SCHEMAS, strict=True) for sample in output.outputs]
    complete = [(sample.text, schema) for sample, schema in replies if sample.finish_reason != "length"]
    for text, schema in complete:
        check_json(text, schema)
    print(f"{len(complete)} of {len(replies)} validate, and the others end with length")
    assert len(replies) == 200
    assert len({text for text, _ in complete}) > 100
    assert {json.dumps(schema) for _, schema in complete} >= set(map(json.dumps, SCHEMAS[:17]))


def test_a_free_request_beside_shaped_ones_is_unchanged(llm):
    free = SamplingParams(seed=3, max_tokens=40)
    [alone] = llm.generate(ids(9), free, use_tqdm=False)
    old_spelling = SamplingParams(guided_decoding=GuidedDecodingParams(json=Home), max_tokens=900, seed=1)
    outputs = llm.generate([ids(9)] * 3, [shaped(regex=r"\d{3}-[a-f]+!"), free, old_spelling], use_tqdm=False)
    assert re.fullmatch(r"\d{3}-[a-f]+!", outputs[0].outputs[0].text)
    assert outputs[1].outputs[0].token_ids == alone.outputs[0].token_ids
    assert Home.model_validate_json(outputs[2].outputs[0].text)


def ending_at_a_newline(tiny, folder, eos_token):
    """Start a model that ends at a newline too. Return it, and settings with which it writes one wherever it may."""
    tokenizer = byte_level_tokenizer()
    tokenizer.eos_token = eos_token
    [newline] = tokenizer.encode("\n", add_special_tokens=False)
    shutil.copytree(tiny, folder)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": newline}))
    return LLM(folder, device="cpu", kv_cache_tokens=1024), {"logit_bias": {newline: 100}}


def endings(llm, *params):
    samples = (each.outputs[0] for each in llm.generate([ids(9)] * len(params), params, use_tqdm=False))
    return [(sample.text, sample.finish_reason) for sample in samples]


def test_an_end_token_that_is_text_ends_free_text_but_no_shaped_answer(tiny, tmp_path):
    llm, eager = ending_at_a_newline(tiny, tmp_path / "model", "</s>")
    with llm:
        assert endings(llm, shaped(regex="1\n2", settings=eager)) == [("1\n2", "stop")]
        assert endings(llm, SamplingParams(**eager), shaped(structural_tag=TAG, settings=eager)) == [("", "stop")] * 2
        tool = Tool("f", {"type": "object", "properties": {}, "additionalProperties": False}, strict=True)
        rules = ReplyRules(tools=(tool,), must_call=True, parallel=False)
        chat = Conversation([{"role": "user", "content": "Hi"}], rules=rules)
        [call] = llm.generate(chat.as_prompt(), SamplingParams(max_tokens=200, seed=0, **eager))[0].outputs
        assert re.search(r"<tool_call>\n.*</tool_call>", call.text, re.DOTALL)


def test_a_shaped_answer_is_refused_if_every_end_token_is_text(tiny, tmp_path):
    llm, eager = ending_at_a_newline(tiny, tmp_path / "model", None)
    with llm:
        with pytest.raises(InvalidRequestError, match="structured_outputs needs an end-of-text token that is not"):
            endings(llm, shaped(regex="1\n2"))
        assert endings(llm, shaped(structural_tag=TAG, settings=eager)) == [("", "stop")]


def test_other_rules_hold_within_a_grammar_and_yield_where_they_leave_nothing(llm):
    params = [
        shaped(8, settings={"bad_words": ["a"], "top_k": 2}, choice=["a", "b"]),
        shaped(8, settings={"min_tokens": 5}, regex="q{1,5}"),
        shaped(8, settings={"min_tokens": 5, "bad_words": ["b"], "top_p": 0.5}, choice=["b"]),
    ]
    outputs = llm.generate([ids(9)] * 3, params, use_tqdm=False)
    found = [{(sample.text, sample.finish_reason) for sample in output.outputs} for output in outputs]
    assert found == [{("b", "stop")}, {("qqqqq", "stop")}, {("b", "stop")}]


def test_a_grammar_that_comes_to_a_dead_end_fails_its_request_alone(llm):
    params = [shaped(grammar='start: "ab" endless\nendless: endless "c"'), shaped(choice=["abc"])]
    failed, other = (output.outputs[0] for output in llm.generate([ids(9)] * 2, params, use_tqdm=False))
    assert (failed.finish_reason, other.text) == ("error", "abc")
    assert failed.stop_reason == "the grammar cannot be followed further: no token of this model can come next"
    assert llm.status()["restarts"] == 0


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: shaped(), "exactly one of"),
        (lambda: shaped(regex="a", json_object=True), "exactly one of"),
        (lambda: shaped(json={"const": float("nan")}), "not valid JSON"),
        (lambda: shaped(json=[]), "must be a JSON object"),
        (lambda: shaped(choice="ab"), "must be a list"),
        (lambda: shaped(regex="a", settings={"ignore_eos": True}), "ignore_eos cannot be used"),
        (lambda: shaped(regex="a", settings={"allowed_token_ids": [5]}), "allowed_token_ids cannot be used"),
        (lambda: SamplingParams(structured_outputs={"regex": "a"}), "must be a StructuredOutputsParams"),
    ],
)
def test_a_bad_shape_is_refused(llm, make, words):
    with pytest.raises(InvalidRequestError, match=words):
        llm.generate("a", make(), use_tqdm=False)
