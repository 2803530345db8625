"""Chats with a hybrid model find their earlier turns in the cache, whatever the real template rewrites."""

import itertools
import os
from pathlib import Path

import pytest

from relight import LLM, SamplingParams
from tests.support.checkpoints import digits
from tests.support.families import save_variant

REAL = os.environ.get("RELIGHT_TEST_REAL")
pytestmark = pytest.mark.skipif(not REAL, reason="RELIGHT_TEST_REAL names no folder of published files")

BLOCK = 64  # as on a GPU
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Looks up.", "parameters": PARAMETERS}}]
CALL = {"type": "function", "function": {"name": "look_up", "arguments": {"key": "a b"}}}


@pytest.fixture(scope="module")
def llm(tiny, tmp_path_factory):
    template = Path(REAL, "templates/trl-qwen3_8_v2.jinja").read_text()
    folder = save_variant(tmp_path_factory.mktemp("chat"), "qwen3.5", max_position_embeddings=8192)
    sizes = {"block_size": BLOCK, "kv_cache_tokens": 65536, "max_num_batched_tokens": 2048}
    with LLM(folder, tokenizer=tiny, chat_template=template, device="cpu", **sizes) as llm:
        yield llm


@pytest.mark.parametrize("preserve_thinking", [True, False])
def test_each_turn_computes_little_more_than_what_is_new(llm, preserve_thinking):
    """The model reasons in digits, which are tokenized again as they were sampled, and the client cuts the last few."""
    spelled = llm.get_tokenizer().encode("0123456789", add_special_tokens=False)
    params = SamplingParams(max_tokens=140, allowed_token_ids=spelled, seed=0)
    messages, known = [{"role": "system", "content": str(preserve_thinking)}], []
    for turn in range(10):
        messages.append({"role": "tool" if turn % 3 else "user", "content": digits(20 + 7 * turn)})
        keywords = {"preserve_thinking": preserve_thinking}
        [output] = llm.chat(messages, params, tools=TOOLS, chat_template_kwargs=keywords, use_tqdm=False)
        prompt, [reply] = list(output.prompt_token_ids), output.outputs
        unchanged = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(known, prompt, strict=False))))
        assert output.num_cached_tokens >= unchanged - 128
        assert turn == 0 or unchanged > 1000
        known = prompt + list(reply.token_ids)
        answer = {"content": "Done."} if turn % 3 == 2 else {"content": "", "tool_calls": [CALL]}
        messages.append({"role": "assistant", "reasoning_content": reply.text[: -1 - 3 * turn], **answer})


def test_200_chats_with_one_system_prompt_share_it(llm):
    system = {"role": "system", "content": digits(300)}
    chats = [[system, {"role": "user", "content": f"{number} {digits(40)}"}] for number in range(200)]
    outputs = llm.chat(
        chats, SamplingParams(max_tokens=1), chat_template_kwargs={"enable_thinking": False}, use_tqdm=False
    )
    assert sum(output.num_cached_tokens < 256 for output in outputs) <= 2
