"""From a user of vLLM: out of memory under load, with GPTQ, a draft, tensor parallelism and prefix caching.

The memory plan had probably left out the draft. The user had also patched a kernel that refused a shard's width.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

from tests.support.checkpoints import byte_level_tokenizer, digits
from tests.support.engines import LocalEngine, record
from tests.support.families import save_variant
from tests.support.oracle import Oracle
from tests.support.quantized import Gptq, quantized_copy

PROGRAM = sys.executable, "-m", "relight.entrypoints.openai.api_server"
FLAGS = """--model {model} --served-model-name qwen --disable-log-requests --tensor-parallel-size 2
    --kv-cache-dtype auto --gpu-memory-utilization 0.95 --enable-prefix-caching --use-v2-block-manager
    --speculative-model {draft} --num-speculative-tokens 5 --max-model-len 625"""
# As in Qwen2-72B, a rank's half of the MLP is no multiple of 128.
SHAPE = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 384}
CHATS, LENGTH = 24, 30


def test_concurrent_chats_get_the_plain_outputs_also_through_an_overrun(machine, tmp_path):
    dense = save_variant(tmp_path / "dense", "qwen2", tie_word_embeddings=False, **SHAPE)
    model, twin, _ = quantized_copy(dense, tmp_path / "int4", Gptq(bits=4, group=128))
    draft, _, _ = quantized_copy(dense, tmp_path / "int8", Gptq(bits=8, group=128))
    for folder in model, draft:
        byte_level_tokenizer().save_pretrained(folder)

    def chat(seed):
        messages = [{"role": "system", "content": digits(100)}, {"role": "user", "content": digits(10 + seed)}]
        settings = {"temperature": 0.7, "seed": seed, "max_tokens": LENGTH, "ignore_eos": True}
        return server.chat(model="qwen", messages=messages, return_token_ids=True, **settings)

    with machine.serve(FLAGS.format(model=model, draft=draft), program=PROGRAM) as server:
        with ThreadPoolExecutor(CHATS) as clients:
            replies, status = list(clients.map(chat, range(CHATS))), server.status()
            machine.hook.arm("disarm(); runner.forward.run = lambda _: torch.empty(2**50)", when="step.size > 20")
            replies += clients.map(chat, range(CHATS, 2 * CHATS))
        after = server.status()
    assert (status["restarts"], status["preemptions"] > 0) == (0, True)
    assert status["speculation"]["accepted_tokens"] > 0
    assert sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 96 for reply in replies[:CHATS]) > CHATS / 2
    assert (after["restarts"], after["quarantined"], after["kv"]["held_tokens"]) == (1, 0, 0)
    assert "ran out of memory" in after["last_recovery"]["cause"]

    prompts, oracle = [reply["prompt_token_ids"] for reply in replies], Oracle(twin)
    plain = LocalEngine(twin).run([record(each, LENGTH, temperature=0.7, seed=n) for n, each in enumerate(prompts)])
    for seed, (prompt, reply, alone) in enumerate(zip(prompts, replies, plain, strict=True)):
        oracle.check_same_sample(prompt, reply["choices"][0]["token_ids"], alone.tokens, 0.7, seed)
