"""From a user of DistServe: a CUDA launch failure in the decode worker, with 3 requests running and 7 waiting."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import byte_level_tokenizer, digits
from tests.support.families import save_variant
from tests.support.processes import wait_until
from tests.support.split import IN_DECODE

FLAGS = """--model {model} --tokenizer {model}
    --context-tensor-parallel-size 1 --context-pipeline-parallel-size 1
    --decoding-tensor-parallel-size 1 --decoding-pipeline-parallel-size 1
    --block-size 16 --max-num-blocks-per-req 128 --gpu-memory-utilization 0.95 --swap-space 16
    --context-sched-policy fcfs --context-max-batch-size 128 --context-max-tokens-per-batch 8192
    --decoding-sched-policy fcfs --decoding-max-batch-size 3 --decoding-max-tokens-per-batch 65536"""
BODY = {"n": 1, "best_of": 1, "use_beam_search": False, "temperature": 1.0, "top_p": 1.0, "ignore_eos": True}
FAILURE = "CUDA error: unspecified launch failure"
FAIL_UNDER_LOAD = f"""if engine.scheduler.load().waiting >= 7:
    disarm()
    raise RuntimeError({FAILURE!r})
time.sleep(0.01)"""


@pytest.mark.parametrize("more", [[], pytest.param(["--worker-use-ray"], marks=pytest.mark.slow)], ids=["local", "ray"])
def test_the_decode_engine_is_replaced_and_every_request_resumes(machine, tmp_path, more):
    byte_level_tokenizer().save_pretrained(model := save_variant(tmp_path / "opt", "opt"))
    rng = random.Random(0)
    bodies = [BODY | {"prompt": digits(rng.randint(4, 90)), "max_tokens": rng.randint(20, 80)} for _ in range(20)]
    with machine.serve(FLAGS.format(model=model), *more) as server, ThreadPoolExecutor(len(bodies)) as clients:
        machine.hook.arm(FAIL_UNDER_LOAD, when=IN_DECODE)
        replies = list(clients.map(lambda body: server.post("/generate", stream=False, **body), bodies))
        assert [len(reply["timestamps"]) for reply in replies] == [body["max_tokens"] for body in bodies]
        assert {reply["lifetime_events"][-1]["event_type"] for reply in replies} == {"decoding_end"}

        assert FAILURE in wait_until(lambda: server.status()["last_recovery"])["cause"]
        status = server.status()
        assert {each["role"]: each["restarts"] for each in status["replicas"]} == {"prefill": 0, "decode": 1}
        server.post("/generate", **bodies[0] | {"prompt": digits(200)})
        assert server.status()["hand_over"]["pulls"] == status["hand_over"]["pulls"] + 1
        assert server.idle()
