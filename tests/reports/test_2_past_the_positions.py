"""From a user of vLLM: an illegal memory access past the model's positions. Lengths are scaled by 1/16.

The access was most likely past the end of the rotary table. A second user met it with Falcon-7B and dynamic scaling.
"""

import json
import re
import sys

import pytest
import torch

from tests.support.checkpoints import byte_level_tokenizer, digits, edited_copy, save_llama
from tests.support.families import save_variant
from tests.support.oracle import GeneratingOracle
from tests.support.processes import run

PROGRAM = sys.executable, "-m", "relight.entrypoints.api_server"
FLAGS = """--model={model}/ --tokenizer={tokenizer} --tensor-parallel-size=2 --swap-space=64 --engine-use-ray
    --worker-use-ray --max-num-batched-tokens=60000 --max-model-len=3750"""


def check_against_transformers(server, folder, prompt):
    reply = server.complete(prompt, max_tokens=8, temperature=0, ignore_eos=True, logprobs=0, return_token_ids=True)
    [choice] = reply["choices"]
    found = choice["prompt_token_ids"], choice["token_ids"], choice["logprobs"]["token_logprobs"]
    GeneratingOracle(folder).check_greedy(*found)


@pytest.mark.slow
def test_llama_2_is_refused_with_a_remedy_and_served_with_it(machine, tmp_path):
    model = save_llama(tmp_path / "llama", dtype=torch.float16, num_key_value_heads=6, max_position_embeddings=256)
    byte_level_tokenizer().save_pretrained(tokenizer := tmp_path / "tokenizer")
    flags = FLAGS.format(model=model, tokenizer=tokenizer)

    status, _, log = run([*PROGRAM, *flags.split(), "--port=0"], env=machine.env)
    refusal = r"max_model_len 3750 exceeds this model's 256 positions; lower it, or extend them with (\S+) '(.*)'\n"
    remedy = re.search(f"relight: error: {refusal}", log)
    assert (status, bool(remedy)) == (1, True), log

    with machine.serve(flags, *remedy.groups(), program=PROGRAM) as server:
        reply = server.post("/generate", prompt=digits(406), max_tokens=1312, ignore_eos=True)
        assert len(reply["timestamps"]) == 1312
        scaled = edited_copy(model, tmp_path / "scaled", rope_parameters={"rope_theta": 1e4} | json.loads(remedy[2]))
        check_against_transformers(server, scaled, digits(1700))
        assert server.status()["restarts"] == 0


def test_falcon_with_dynamic_scaling_streams_past_its_native_length(machine, tmp_path):
    plain = save_variant(tmp_path / "plain", "falcon-7b", max_position_embeddings=128)
    scaling = {"rope_parameters": None, "rope_theta": 1e4, "rope_scaling": {"type": "dynamic", "factor": 4.0}}
    byte_level_tokenizer().save_pretrained(model := edited_copy(plain, tmp_path / "falcon", **scaling))
    with machine.serve(f"--model={model}", program=PROGRAM) as server:
        body = {"prompt": digits(250), "max_tokens": 30, "ignore_eos": True, "stream": True}
        *chunks, rest = server.http.post("/generate", json=body).content.split(b"\0")
        assert (len(json.loads(chunks[-1])["timestamps"]), rest) == (30, b"")
        check_against_transformers(server, model, digits(250))
        assert server.status()["restarts"] == 0
