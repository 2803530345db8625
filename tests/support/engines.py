"""An engine inside the test's process: quick to start, and open to inspection."""

import dataclasses
import itertools
from collections import defaultdict
from pathlib import Path

import torch

from relight.core.messages import Ready
from relight.core.options import EngineOptions
from relight.core.record import Record, Sampling
from relight.engine.startup.device import choose_platform
from relight.engine.startup.startup import start_engine
from relight.front.checkpoint.config import describe_served
from relight.front.checkpoint.heads import read_head, with_draft
from relight.front.checkpoint.mtp import asks_for_mtp, with_mtp
from relight.front.checkpoint.pooling import describe_pooling

MODES = {
    "cpu": {},
    "overlapped": {"platform": {"steps_in_flight": 2}},
    "gpu": {"device": "cuda", "dtype": "float32", "block_size": 16, "max_num_seqs": 8, "max_num_batched_tokens": 256},
}
_ids = itertools.count()


def record(prompt, max_tokens=12, *, seed=0, salt=b"", priority=0, call=0, output=(), adapter=None, **sampling):
    settings = Sampling(max_tokens=max_tokens, **sampling)
    place = {"id": next(_ids), "call": call, "priority": priority, "adapter": adapter}
    return Record(prompt=prompt, sampling=settings, seed=seed, salt=salt, output=list(output), **place)


@dataclasses.dataclass
class Outcome:
    progress: list = dataclasses.field(default_factory=list)

    @property
    def tokens(self):
        return [item.token for item in self.progress if item.token is not None]

    @property
    def logprobs(self):
        return [item.logprob for item in self.progress if item.token is not None]

    @property
    def prompt_logprobs(self):
        return [ranking.logprob for item in self.progress for ranking in item.prompt_logprobs or ()]


def made_up_ready(**sizes):
    return Ready(**dict.fromkeys(Ready.__struct_fields__, 0) | sizes)


def describe(folder, options):
    """Resolve the options and the spec as the front does, except that only a drafter that is asked for drafts."""
    options = EngineOptions(str(folder), **{"device": "cpu", "kv_cache_tokens": 2048} | options)
    spec = describe_pooling(folder, options) or describe_served(folder, options)
    if asks_for_mtp(options):
        return with_mtp(options, spec)
    if draft := options.for_draft():
        folder = Path(draft.model)
        return with_draft(options, spec, read_head(folder, spec, options) or describe_served(folder, draft))
    return options, spec


class LocalEngine:
    @torch.inference_mode()
    def __init__(self, folder, *, platform=None, vocabulary=None, rendezvous=None, kept=None, **options):
        options, spec = describe(folder, options)
        chosen = dataclasses.replace(choose_platform(options, spec, [], rendezvous), **platform or {})
        self.engine, self.ready = start_engine(options, spec, chosen, [], kept, vocabulary)
        self.scheduler = self.engine.scheduler
        self.store = self.engine.runner.shard.store
        if not kept:
            self.store.buffer.fill_(torch.nan)  # nothing may depend on a slot that was not written

    @torch.inference_mode()
    def run(self, records):
        for each in records:
            self.scheduler.submit(each)
        outcomes = defaultdict(Outcome)
        while self.engine.busy:
            for progress in self.engine.advance():
                outcomes[progress.id].progress.append(progress)
        assert self.scheduler.cache.pool.num_held == 0
        return [outcomes[each.id] for each in records]

    def check_greedy(self, oracle, prompts, max_tokens=12, **check):
        outcomes = self.run([record(prompt, max_tokens) for prompt in prompts])
        for prompt, outcome in zip(prompts, outcomes, strict=True):
            assert len(outcome.tokens) == max_tokens
            oracle.check_greedy(prompt, outcome.tokens, outcome.logprobs, **check)
        return outcomes
