"""Shared prefixes on the CPU, whose own attention is told of none."""

import dataclasses
import threading
from types import SimpleNamespace

import numpy as np
import torch

from relight.engine.runner import prefix_finder
from relight.engine.startup import device
from relight.ops import reference
from tests.support.paging import list_members


def checking_ops(checked, launched=None):
    """Return the references with the kernels' kind of decode, and an attention that checks what it is told is shared.

    It compares that with its layer's block table, and with where the sequences lie once they have moved back.
    """
    planned = []

    def plan_attention(rows, counts, ends, heads, cache, tuned_tokens=1, prefixes=None):
        planned.append((prefixes, tuned_tokens))
        return np.append(reference.plan_attention(rows, counts, ends, heads, cache), np.int32(len(planned) - 1))

    def attention(q, cache, metadata, scoring):
        plan, prefixes, tuned_tokens = metadata.plan[:-1], None, metadata.tuned_tokens
        rows, counts, ends = plan.view(3, -1)
        if planned:  # Only the first rank plans, so only it can check.
            prefixes, tuned_tokens = planned[metadata.plan[-1]]
            assert (prefixes is None, tuned_tokens) == (metadata.prefix_states is None, metadata.tuned_tokens)
        if launched is not None and metadata.num_decodes:
            launched.add((prefixes is not None, tuned_tokens, scoring.window))
        if not len(rows):  # the warm-up's padding
            return torch.zeros_like(q)
        pending = [(prefix, 1) for prefix in prefixes or ()]
        for prefix, depth in pending:
            members = list_members(prefix)
            blocks = metadata.block_table[rows[members], : prefix.length // cache.keys.shape[2]]
            assert not any((scoring.window, scoring.hides_first_key, scoring.bidirectional_tokens))
            assert (blocks == blocks[0]).all()
            assert prefix.length <= (ends - counts)[members].min()
            checked.append((threading.get_ident(), depth))
            pending += [(child, depth + 1) for child in prefix.children]
        metadata = dataclasses.replace(metadata, plan=plan, num_decodes=int((counts == 1).sum()))
        return reference.attention(q, cache, metadata, scoring)

    changed = {"plan_attention": plan_attention, "attention": attention, "min_saved_keys": lambda *_: 16}
    changed["find_attention_lengths"] = lambda plan, cache: reference.find_attention_lengths(plan[:-1], cache)
    return SimpleNamespace(**vars(reference) | changed | {"DECODE_TOKENS": 16, "PREFIX_STATE_FLOATS": 1})


def share_in_this_process(sign):
    """Give an engine's process `checking_ops`, which touch the file `sign` for each prefix that they have checked."""
    ops, choose = checking_ops(SimpleNamespace(append=lambda _: sign.touch())), device.choose_platform
    device.choose_platform = lambda *given, **named: dataclasses.replace(choose(*given, **named), ops=ops)
    prefix_finder.MIN_SAVED_BY_PREFIX = 16
