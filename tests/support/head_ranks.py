"""A target and its head on ranks that are threads, which draft once without an engine."""

import dataclasses

import numpy as np
import torch

from relight.engine.startup.device import choose_platform
from relight.engine.startup.rank_memory import blank_models
from tests.support.checkpoints import ids
from tests.support.engines import describe
from tests.support.ranks import LENGTHS, Ranks, allocator

RULED_OUT = -100.0  # stands for a logit of minus infinity
PROMPTS = [
    ids(length + 1) for length in LENGTHS
]  # the last token of each is the newest, which the target has yet to take


class HeadRanks(Ranks):
    """`logits()` gives [sequences, drafts, vocab] for the greedy drafts after each of `PROMPTS`."""

    @torch.inference_mode()
    def __init__(self, folder, drafter, tensor=1, *, platform=None, **options):
        self._lay_out([length + 16 for length in LENGTHS])
        options, spec = describe(folder, {"speculative_model": drafter, "tensor_parallel_size": tensor} | options)
        self.num_drafts = options.max_drafts
        self.platform = dataclasses.replace(choose_platform(options, spec, []), **platform or {})
        self.models, self.heads = [], {}
        for rank in range(tensor):
            self.blanks = target, head = blank_models(options, spec, self.platform, rank=rank)
            for blank in self.blanks:
                blank.load(allocator(self.platform.device))
            head.model.bind(target.model)
            self.models.append(target.model)
            self.heads[target.model] = head.model

    @torch.inference_mode()
    def steps(self, model):
        head, ends = self.heads[model], np.array(LENGTHS)
        kind, caches, own_caches = head.spec.as_head, self.caches(model), self.caches(head)
        if kind.method == "assistant":
            own_caches = {number: caches[layer.kv_source] for number, layer in enumerate(head.spec.layers)}

        def inputs(runner, starts, stops, tokens, **fields):
            made = self.model_input(runner, caches if runner is model else own_caches, starts, stops)
            if runner is head and kind.method == "assistant":
                fields["attention"] = {
                    head.spec.layers[number].kv_source: each for number, each in made.attention.items()
                }
            return dataclasses.replace(made, tokens=tokens.to(made.tokens), **fields)

        computed = torch.tensor([token for prompt in PROMPTS for token in prompt[:-1]])
        newest = torch.tensor([prompt[-1] for prompt in PROMPTS], device=self.platform.device)
        output = model(inputs(model, 0 * ends, ends, computed, inner_layers=kind.inner_layers))
        context = output.hidden_states.roll(1, 0)
        context[[0, LENGTHS[0]]] = 0
        if kind.inner_layers:
            context = torch.cat([output.inner_states[number] for number in kind.inner_layers], 1)
        head.store_context(inputs(head, 0 * ends, ends, computed, hidden_states=context))

        logits, carried = [], output.hidden_states[ends.cumsum() - 1]
        if kind.method == "dflash":
            block = torch.full((len(ends), kind.block_size), kind.mask_token)
            block[:, 0] = newest
            blocks = head(inputs(head, ends, ends + kind.block_size, block.flatten())).hidden_states
        for step in range(self.num_drafts):
            if kind.method == "dflash":
                hidden = blocks[1 + step :: kind.block_size].contiguous()
            else:
                starts = ends + step if kind.method == "mtp" else ends - 1
                drafted = head(inputs(head, starts, starts + 1, newest, hidden_states=carried))
                hidden, carried = drafted.hidden_states, drafted.carried_states
            logits.append(head.rescore(head.logits(hidden), hidden, newest))
            newest = logits[-1].argmax(1)
        return torch.stack(logits, 1).float().cpu().clamp(min=RULED_OUT)
