"""Schemas as pydantic and Zod write them are served."""

import pytest

from relight import InvalidRequestError, SamplingParams, StructuredOutputsParams
from tests.support.checkpoints import EOS
from tests.support.schemas import closed
from tests.support.walks import ENDINGS
from tests.support.written_schemas import WRITTEN, check_reply

SOME = "pydantic_tags_with_defaults", "pydantic_set_with_sizes", "zod4_record_with_key_pattern", "zod4_older_email"


@pytest.fixture(scope="module")
def endings(llm):
    """A bias without which the replies of a random model hardly ever end."""
    encode = llm.get_tokenizer().encode
    return dict.fromkeys([EOS, *(encode(chr(byte), add_special_tokens=False)[0] for byte in ENDINGS)], 4.0)


def test_an_engine_serves_them(llm, endings):
    answers = [StructuredOutputsParams(json=WRITTEN[name]) for name in SOME]
    params = [
        SamplingParams(n=3, seed=0, max_tokens=80, logit_bias=endings, structured_outputs=each) for each in answers
    ]
    for name, output in zip(SOME, llm.generate(["Go"] * len(SOME), params, use_tqdm=False), strict=True):
        complete = [sample.text for sample in output.outputs if sample.finish_reason != "length"]
        assert complete, name
        for text in complete:
            check_reply(text, WRITTEN[name], name)


def test_a_refusal_names_the_keyword_and_its_path(llm):
    answer = StructuredOutputsParams(json=closed(twice={"type": "string", "pattern": r"(.)\1"}))
    with pytest.raises(InvalidRequestError, match="cannot be enforced: `pattern` at '#/properties/twice'"):
        llm.generate("Go", SamplingParams(structured_outputs=answer), use_tqdm=False)


@pytest.mark.slow
def test_a_server_serves_all_100(server, endings):
    num_complete = 0
    for name, schema in WRITTEN.items():
        shape = {"type": "json_schema", "json_schema": {"name": name, "schema": schema, "strict": True}}
        reply = server.chat(response_format=shape, n=4, seed=0, temperature=1, max_tokens=900, logit_bias=endings)
        complete = [choice for choice in reply["choices"] if choice["finish_reason"] != "length"]
        assert complete, name
        for choice in complete:
            check_reply(choice["message"]["content"], schema, name)
        num_complete += len(complete)
    print(f"{num_complete} of {4 * len(WRITTEN)} replies validate, and the others end with length")
