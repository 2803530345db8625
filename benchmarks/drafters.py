"""Acceptance and speed on real prompts, one at a time: `python -m benchmarks.drafters TARGET ngram DRAFT`.

Acceptance is that of drafts held at their full length, and speed is given for those and for the adaptive length. The
engines take turns with each prompt, so that a machine whose speed drifts treats them alike.
"""

import contextlib
import sys
import time
from collections import Counter, defaultdict

from benchmarks.prompts import PROMPTS
from relight import LLM, SamplingParams

MAX_TOKENS = {"chat": 96, "code": 96, "copy-editing": 256}


def main(target: str, *drafters: str) -> None:
    with contextlib.ExitStack() as stack:
        engines = {"none": stack.enter_context(LLM(target, kv_cache_tokens=1024))}
        for drafter in drafters:
            for name, adaptive in ("held", False), ("adaptive", True):
                llm = LLM(target, kv_cache_tokens=1024, speculative_model=drafter, adaptive_drafting=adaptive)
                engines[f"{drafter}, {name}"] = stack.enter_context(llm)
        for kind, prompts in PROMPTS.items():
            params = SamplingParams(temperature=0, max_tokens=MAX_TOKENS[kind])
            totals: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
            for prompt in prompts:
                replies = {}
                for name, llm in engines.items():
                    before, began = Counter(llm.status()["speculation"]), time.perf_counter()
                    [reply] = llm.chat([{"role": "user", "content": prompt}], params, use_tqdm=False)[0].outputs
                    figures = {"seconds": time.perf_counter() - began, "tokens": len(reply.token_ids)}
                    replies[name] = list(reply.token_ids), reply.text, reply.finish_reason
                    figures["same"] = replies[name] == replies["none"]
                    figures.update(Counter(llm.status()["speculation"]) - before)
                    for key, value in figures.items():
                        totals[name][key] += value
            for name, total in totals.items():
                print(
                    f"{kind}, {name}: {total['tokens'] / total['seconds']:.1f} tokens/s, "
                    f"{totals['none']['seconds'] / total['seconds']:.2f} times as fast; "
                    f"{total['accepted_tokens']:.0f} of {total['draft_tokens']:.0f} tokens accepted in "
                    f"{total['drafts']:.0f} drafts; {total['same']:.0f} of {len(prompts)} replies the same",
                    flush=True,
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
