"""Llama, changed as a future architecture might be: each change is served right, or refused with its cause."""

import math

import pytest
import torch
import torch.nn.functional as F
from transformers import masking_utils
from transformers.models.llama import modeling_llama as llama

from relight import StartupError
from relight.fallback.judge import experts
from relight.front.checkpoint.config import describe_model
from tests.support.architectures import refusal, save_tiny, worst_error
from tests.support.checkpoints import edited_copy, save_llama
from tests.support.oracle import NEAR_TIE

MIXES, INDEX, DEPENDS = "mixes tokens outside", "index in the step", "depends on the number of tokens"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1)


def after(monkeypatch, kind, change):
    """Have `change(module, result)` follow each call of a module of this kind."""
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, *args, **kwargs: change(self, forward(self, *args, **kwargs)))


def shift_in_place(_, x):
    x[:, 1:] += x[:, :-1].clone()
    return x


def remember(module, x):
    earlier, module.earlier = getattr(module, "earlier", 0), x[..., :1].sum(-1).new_ones(())
    return x + earlier


def count_in_a_parameter(module, x):
    return x + module.down_proj.weight[0, 0].add_(1)


CHANGES = {
    "a mean over the step": (lambda _, x: x - x.mean(1, keepdim=True), f"{MIXES}.*`mean`"),
    "a running sum": (lambda _, x: x.cumsum(1), f"{MIXES}.*`cumsum`"),
    "a softmax over the tokens": (lambda _, x: x.softmax(-2), f"{MIXES}.*`_softmax`"),
    "a roll": (lambda _, x: x + x.roll(1, 1), f"{MIXES}.*`roll`"),
    "a shift by padding": (lambda _, x: F.pad(x, (0, 0, 1, -1)), f"{MIXES}.*`constant_pad_nd`"),
    "a shift in place": (shift_in_place, MIXES),
    "a reshape across tokens": (lambda _, x: x.view(1, x.shape[2], -1).mT, f"{MIXES}.*`view`"),
    "a lookup of other tokens": (lambda _, x: x[:, x[0, :, 0].long()], f"{MIXES}.*`index`"),
    "an embedding of other tokens": (lambda _, x: F.embedding(x[..., 0].long(), x[0]), f"{MIXES}.*`embedding`"),
    "one scale for the step": (lambda _, x: x / x.abs().max(), f"{MIXES}.*`max`"),
    "an unknown operation": (lambda _, x: torch.fft.fft(x.float(), dim=1).real.to(x.dtype), MIXES),
    "noise": (lambda _, x: x + torch.rand_like(x), f"{MIXES}.*`rand_like`"),
    "its own positions": (lambda _, x: x * torch.arange(x.shape[1], device=x.device)[:, None], INDEX),
    "a scale by the length": (lambda _, x: x * math.log(x.shape[1]), DEPENDS),
    "the length as a tensor": (lambda _, x: x * torch.tensor(x.shape[1], device=x.device), DEPENDS),
    "another way for long prompts": (lambda _, x: x * 2 if x.shape[1] > 100_000 else x, DEPENDS),
    "another way for decodes": (lambda _, x: x.tanh() if x.shape[1] == 1 else x, DEPENDS),
    "a state in an attribute": (remember, "earlier passes|neither a parameter nor a buffer"),
    "a state in a parameter": (count_in_a_parameter, "keeps a state"),
    "a branch on a weight": (lambda module, x: x if module.down_proj.weight[0, 0] > 0 else -x, "on the host"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_steps_would_get_wrong_is_refused(folder, monkeypatch, name):
    change, cause = CHANGES[name]
    after(monkeypatch, llama.LlamaMLP, change)
    with pytest.raises(StartupError, match=rf"'LlamaForCausalLM' .*({cause}).*model\.layers\.0\.mlp \(LlamaMLP\)"):
        describe_model(folder, impl="transformers")


def test_a_branch_on_the_tokens_is_refused(folder, monkeypatch):
    forward = llama.LlamaModel.forward
    monkeypatch.setattr(
        llama.LlamaModel,
        "forward",
        lambda self, input_ids, **rest: forward(self, input_ids * (2 if (input_ids == 300).any() else 1), **rest),
    )
    assert "on the host to choose what to run, in model (LlamaModel)" in refusal(folder)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rope_that_follows_the_longest_position_of_a_step_is_refused(folder, tmp_path, kind):
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "original_max_position_embeddings": 512}
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 2.0} | (factors if kind == "longrope" else {})
    assert "model.rotary_emb (LlamaRotaryEmbedding)" in refusal(edited_copy(folder, tmp_path, rope_parameters=rope))


def test_an_argument_of_attention_that_would_be_dropped_is_refused(folder, monkeypatch):
    forward = llama.LlamaAttention.forward
    monkeypatch.setattr(llama.LlamaAttention, "forward", lambda self, **rest: forward(self, **rest, decay=0.5))
    assert "passes `decay` to attention" in refusal(folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda q, mask: (q.tanh(), mask),
        lambda q, mask: (q.clamp(-1000, 1000), mask),
        lambda q, mask: (q, mask + torch.full_like(mask, -torch.inf).tril(-512)),
    ],
    ids=["a cap", "a wide clamp", "a window"],
)
def test_an_attention_function_that_does_more_than_its_arguments_say_is_refused(folder, monkeypatch, change):
    eager = llama.eager_attention_forward

    def changed(module, q, k, v, mask, **settings):
        q, mask = change(q, mask)
        return eager(module, q, k, v, mask, **settings)

    monkeypatch.setattr(llama, "eager_attention_forward", changed)
    assert "its own attention function computes something" in refusal(folder)


def test_an_attention_function_that_cannot_be_found_is_not_trusted(folder, monkeypatch):
    monkeypatch.setattr(llama.LlamaAttention, "__module__", __name__)
    assert "it has no `eager_attention_forward`" in refusal(folder)


def test_a_mask_that_hides_some_token_ids_is_refused(folder, monkeypatch):
    forward = llama.LlamaModel.forward
    monkeypatch.setattr(
        llama.LlamaModel,
        "forward",
        lambda self, input_ids, **rest: forward(self, input_ids, **rest | {"attention_mask": input_ids != 300}),
    )
    assert "a mask of its own making" in refusal(folder)


def test_a_mask_that_is_changed_in_place_is_refused(folder, monkeypatch):
    create = llama.create_causal_mask

    def with_first_token(**settings):
        mask = create(**settings)
        mask[..., 0] = 0
        return mask

    monkeypatch.setattr(llama, "create_causal_mask", with_first_token)
    assert "a mask of its own making" in refusal(folder)


def test_a_buffer_of_flags_that_nothing_fills_is_refused(folder, monkeypatch):
    init = llama.LlamaMLP.__init__

    def init_with_flags(self, config):
        init(self, config)
        self.register_buffer("kept", torch.arange(config.hidden_size) % 2 == 0, persistent=False)

    monkeypatch.setattr(llama.LlamaMLP, "__init__", init_with_flags)
    after(monkeypatch, llama.LlamaMLP, lambda module, x: x * module.kept)
    assert "leaves a buffer of model.layers.0.mlp (LlamaMLP) uninitialized" in refusal(folder)


@pytest.mark.parametrize(
    "sees", [lambda q, k: q // 512 == k // 512, lambda q, k: (q - k < 600) | (k < 4)], ids=["chunks", "first tokens"]
)
def test_a_mask_that_differs_only_far_into_a_sequence_is_refused(folder, monkeypatch, sees):
    monkeypatch.setattr(masking_utils, "causal_mask_function", lambda _, __, q, k: (k <= q) & sees(q, k))
    assert "neither causal nor a sliding window" in refusal(folder)


def test_experts_that_do_more_than_the_interface_says_are_refused(tmp_path, monkeypatch):
    theirs = experts.batched_mm_experts_forward
    monkeypatch.setattr(experts, "batched_mm_experts_forward", lambda *args: theirs(*args).tanh())
    assert "its experts compute something" in refusal(save_tiny(tmp_path, "olmoe"))


def test_logits_that_are_changed_in_an_unknown_way_are_refused(folder, monkeypatch):
    after(monkeypatch, llama.LlamaForCausalLM, lambda _, output: type(output)(logits=output.logits.relu()))
    assert "its logits come from `relu`" in refusal(folder)


@pytest.mark.parametrize("write", ["fill", "mul"])
def test_logits_that_are_changed_through_a_view_are_refused(folder, monkeypatch, write):
    def change(_, output):
        getattr(output.logits[..., :8], f"{write}_")(2)
        return output

    after(monkeypatch, llama.LlamaForCausalLM, change)
    assert f"its logits come from `{write}`" in refusal(folder)


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("lfm2", r"`convolution` in model\.layers\.0\.conv"),
        ("mpt", MIXES),
        ("bart", INDEX),
        ("roberta", "numbers its positions"),
    ],
)
def test_an_architecture_of_transformers_is_refused_with_its_cause(tmp_path, model_type, cause):
    with pytest.raises(StartupError, match=cause):
        describe_model(save_tiny(tmp_path, model_type))


def test_what_only_looks_like_a_known_layer_is_not_replaced(folder, monkeypatch):
    plan = describe_model(folder, impl="transformers").fallback
    assert (len(plan.norms), len(plan.mlps), plan.attention[0].fuses_rope) == (3, 1, True)
    after(monkeypatch, llama.LlamaRMSNorm, lambda _, x: x.clamp(max=2))
    after(
        monkeypatch, llama.LlamaMLP, lambda module, x: x + module.up_proj.weight[0] * torch.tensor(2, device=x.device)
    )
    monkeypatch.setattr(llama, "rotate_half", lambda x: x.flip(-1))
    plan = describe_model(folder, impl="transformers").fallback
    assert (plan.norms, plan.mlps, plan.attention[0].fuses_rope) == ({}, {}, False)
    assert worst_error(folder) < NEAR_TIE


def test_a_clamp_that_no_probe_reaches_is_not_fused_away(folder, monkeypatch):
    rotate = llama.apply_rotary_pos_emb
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", lambda *args: tuple(x.clamp(-8, 8) for x in rotate(*args)))
    after(monkeypatch, llama.LlamaRMSNorm, lambda _, x: x.clamp(-20, 20))
    plan = describe_model(folder, impl="transformers").fallback
    assert (plan.norms, plan.attention[0].fuses_rope) == ({}, False)


def test_a_linear_layer_with_a_hook_keeps_it(folder, monkeypatch):
    init = llama.LlamaAttention.__init__

    def init_with_hook(self, *args, **kwargs):
        init(self, *args, **kwargs)
        self.k_proj.register_forward_hook(lambda _, __, keys: keys.tanh())

    monkeypatch.setattr(llama.LlamaAttention, "__init__", init_with_hook)
    assert worst_error(folder) < NEAR_TIE
