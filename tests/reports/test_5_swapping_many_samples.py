"""From a user of vLLM: swapping back in asserted, which only memory pressure with many samples reached."""

import itertools
import json
import random
import sys

import pytest
import torch
from transformers import LlamaForCausalLM

from tests.support.checkpoints import save_llama, sentencepiece_tokenizer
from tests.support.processes import run

STOPS = ["\nclass", "\ndef", "\n#", "\n@", "\nprint", "\nif", "\n```", "<file_sep>"]
SCRIPT = """
import json
from relight import LLM, SamplingParams

llm = LLM(model={model!r}, tensor_parallel_size=1, dtype="bfloat16", trust_remote_code=True,
          gpu_memory_utilization=0.95, swap_space=32)
params = SamplingParams(n=200, top_p=0.95, temperature=0.8, max_tokens=32, stop={stops!r})
outputs = llm.generate({prompts!r}, params)
samples = [(each.token_ids, each.text, each.stop_reason) for output in outputs for each in output.outputs]
print(json.dumps({{"samples": samples, "status": llm.status()}}))
llm.close()
"""


def problem(number):
    return f'def f{number}(a, b):\n    """{"Take a and b. " * (1 + number % 3)}"""\n'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It is trained for a moment, so that it ends a function and runs into the stop strings."""
    folder = save_llama(tmp_path_factory.mktemp("code"), max_position_embeddings=512, initializer_range=0.02)
    (tokenizer := sentencepiece_tokenizer()).save_pretrained(folder)
    llama, rng = LlamaForCausalLM.from_pretrained(folder), random.Random(0)
    optimizer = torch.optim.Adam(llama.parameters(), 5e-3)
    for _ in range(60):
        bodies = ("    return " + "+".join(rng.choices("ab", k=rng.randint(1, 9))) for _ in itertools.count())
        texts = [problem(rng.randrange(164)) + next(bodies) + rng.choice(STOPS) * 20 for _ in range(4)]
        tokens = torch.tensor([each[:100] for each in tokenizer(texts).input_ids if len(each) >= 100])
        llama(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    llama.to(torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("num_prompts", [3, pytest.param(164, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])])
def test_every_sample_comes_back_as_with_a_large_cache(machine, model, tmp_path, num_prompts):
    prompts = list(map(problem, range(num_prompts)))
    (script := tmp_path / "evaluate.py").write_text(SCRIPT.format(model=str(model), stops=STOPS, prompts=prompts))

    def result(**env):
        status, output, log = run([sys.executable, script], 1500, env=machine.env | env)
        assert status == 0, log
        return json.loads(output)

    small, large = result(), result(RELIGHT_TEST_SMALL_MACHINE="")
    assert (small["status"]["preemptions"] > 0, small["status"]["restored_tokens"] > 0) == (True, True)
    assert (large["status"]["preemptions"], small["status"]["restarts"]) == (0, 0)
    assert len(small["samples"]) == 200 * num_prompts
    assert len({reason for *_, reason in small["samples"]} & set(STOPS)) >= 3
    changed = sum(one != other for one, other in zip(small["samples"], large["samples"], strict=True))
    print(f"{changed} of {len(small['samples'])} samples differ")
    assert changed <= 0.02 * len(small["samples"])  # on a CPU, rounding to bfloat16 may depend on the batch
