"""What a forward pass gives besides the last hidden states, and what it leaves out."""

import dataclasses
import functools

import numpy as np
import pytest
import torch

from relight.models.layers.linear import Linear
from relight.models.layers.norm import Norm
from tests.support.families import save_variant
from tests.support.oracle import Oracle
from tests.support.ranks import LENGTHS, Ranks

# One of each arrangement of norms and residuals.
LAYOUTS = ["qwen3-moe-mixed", "gemma3", "falcon-11b", "falcon-40b", "opt-350m", "gpt2"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: save_variant(tmp_path_factory.mktemp(name), name))


@pytest.fixture(autouse=True)
def _inference():
    with torch.inference_mode():
        yield


def prompts(ranks, *, only_ends=False, **changes):
    """Return the input of rank 0 for both whole prompts, with an empty cache."""
    model, ends = ranks.models[0], np.array(LENGTHS)
    inputs = ranks.model_input(model, ranks.caches(model), 0 * ends, ends, only_ends=only_ends)
    return dataclasses.replace(inputs, **changes)


@pytest.mark.parametrize("name", LAYOUTS)
def test_inner_states_equal_those_of_transformers(saved, name):
    ranks = Ranks(saved(name))
    [model], last = ranks.models, ranks.models[0].spec.num_layers - 1
    inputs = prompts(ranks, inner_layers=range(last + 1))
    output, oracle = model(inputs), Oracle(saved(name)).model
    theirs = [oracle(each[None].long(), output_hidden_states=True) for each in inputs.tokens.split(LENGTHS)]
    assert list(output.inner_states) == list(range(last + 1))
    for number in range(last):  # transformers has the embedding first, and the last layer's only after the final norm
        expected = torch.cat([each.hidden_states[1 + number][0] for each in theirs])
        torch.testing.assert_close(output.inner_states[number], expected, atol=1e-3, rtol=1e-4)
    assert torch.equal(model.finalize(output.inner_states[last], None), output.hidden_states)

    plain = model(prompts(ranks))
    assert torch.equal(plain.hidden_states, output.hidden_states)
    assert not plain.inner_states
    early = model(prompts(ranks, only_ends=True, inner_layers=[0])).inner_states
    assert torch.equal(early[0], output.inner_states[0])


@pytest.mark.parametrize(
    ("stages", "number", "only_ends", "message"),
    [
        (1, 2, False, "inner_layers has 2, but this rank computes layers 0 to 1 of the model's 2"),
        (1, -1, False, "inner_layers has -1"),
        (2, 0, False, "computes layers 1 to 1 .* ask each pipeline stage for its own"),
        (1, 1, True, "the last layer, 1, which computes only the wanted_rows"),
    ],
)
def test_inner_states_that_a_rank_cannot_give_are_refused(tiny, stages, number, only_ends, message):
    ranks = Ranks(tiny, 1, stages)
    with pytest.raises(ValueError, match=message):
        ranks.models[0](prompts(ranks, only_ends=only_ends, inner_layers=[number]))


@pytest.mark.parametrize("name", LAYOUTS)
def test_after_its_keys_and_values_the_last_layer_computes_only_the_wanted_rows(saved, name):
    ranks, rows = Ranks(saved(name)), []
    [model], inputs = ranks.models, prompts(ranks, only_ends=True)
    for module in model.layers[-1].modules():
        if isinstance(module, Linear):
            module.register_forward_hook(lambda _, __, out: rows.append(len(out)))
    wanted = model(inputs).hidden_states
    assert rows == [sum(LENGTHS), *[len(LENGTHS)] * 3]
    every = model(prompts(ranks)).hidden_states
    assert rows[4:] == [sum(LENGTHS)] * 4
    torch.testing.assert_close(wanted, every[inputs.wanted_rows], atol=1e-4, rtol=0)


def test_a_step_that_fails_in_the_last_layer_leaves_the_next_one_all_its_rows(tiny):
    def fail(*_):
        raise torch.OutOfMemoryError

    ranks = Ranks(tiny)
    [model] = ranks.models
    with model.layers[-1].mlp.register_forward_hook(fail), pytest.raises(torch.OutOfMemoryError):
        model(prompts(ranks, only_ends=True))
    assert len(model(prompts(ranks)).hidden_states) == sum(LENGTHS)


@pytest.mark.parametrize("k_norm", [None, ("layer", 1e-6), ("rms_offset", 1e-6), ("rms", 1e-5)])
def test_head_norms_that_one_kernel_cannot_apply_are_refused(tiny, k_norm):
    ranks = Ranks(tiny)
    [model] = ranks.models
    attention, size = model.layers[0].self_attn, model.spec.layers[0].head_dim
    attention.q_norm = Norm(size, 1e-6, model.ops)
    attention.k_norm = k_norm and Norm(size, k_norm[1], model.ops, k_norm[0])
    with pytest.raises(ValueError, match="q_norm and k_norm must both be RMS norms"):
        model(prompts(ranks))
