"""An `LLM` with prefill and decode engines, and what each stage has done."""

from collections import Counter

import pytest

from relight import LLM
from tests.support.parallel import LENGTH, PROMPTS, check_equals_one_process, generate

IN_PREFILL = "serving and type(runner.shard.kv_transfer).__name__ == 'KVSender'"
IN_DECODE = "serving and type(runner.shard.kv_transfer).__name__ == 'KVReceiver'"


def split_llm(folder, hook, **options):
    with pytest.MonkeyPatch.context() as patch:
        hook.install(patch)
        patch.setenv("OMP_NUM_THREADS", "1")
        return LLM(folder, **{"device": "cpu", "kv_cache_tokens": 2048} | options)


class Counts:
    """Of an `LLM` or a server: the tokens that each stage has computed, and the hand-overs."""

    def __init__(self, front):
        self._front = front
        self._before = self._now()

    def since(self):
        return {name: count - self._before[name] for name, count in self._now().items()}

    def _now(self):
        counts = Counter((status := self._front.status())["hand_over"])
        for replica in status["replicas"]:
            counts[replica["role"]] += replica["computed_tokens"]
        return counts


def check_handed_over(llm, folder, **options):
    llm.reset_prefix_cache()
    counts, prompt_tokens = Counts(llm), sum(map(len, PROMPTS))
    check_equals_one_process(generate(llm), folder, **options)
    assert counts.since() == {
        "prefill": prompt_tokens,
        "decode": len(PROMPTS) * (LENGTH - 1),  # all outputs but the last, and no prompt token
        "pulls": len(PROMPTS),
        "pulled_tokens": prompt_tokens,
        "failed_pulls": 0,
    }
    assert llm.status()["kv"]["held_tokens"] == 0
