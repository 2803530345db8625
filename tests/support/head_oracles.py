"""The heads' own implementations, as judges of draft logits. None keeps a cache, so none can share our mistakes.

`speculators` and `dflash` are installed without their dependencies, which their layers do not need.
"""

import copy
import importlib
import importlib.util
import json
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GenerationConfig

from tests.support.oracle import Oracle

# speculators' names for the tensors of an MTP head, as its converter gives them.
MTP_NAMES = {
    "mtp.fc.": "input_proj.",
    "mtp.norm.": "final_layernorm.",
    "mtp.pre_fc_norm_hidden.": "hidden_layernorm.",
    "mtp.pre_fc_norm_embedding.": "token_layernorm.",
    "mtp.layers.0.": "",
}


def speculators_mtp(model_type):
    """Return speculators' classes for an MTP head, without running the packages' `__init__`, which load its trainer."""
    if not (found := importlib.util.find_spec("speculators")):
        pytest.skip("speculators is not installed")
    packages = {}
    for name in "speculators", "speculators.models", "speculators.models.mtp":
        packages[name] = types.ModuleType(name)
        packages[name].__path__ = [str(Path(found.origin).parents[1].joinpath(*name.split(".")))]
    sys.modules.update(packages)
    try:
        return importlib.import_module("speculators.models.mtp.model_definitions").mtp_model_classes[model_type]
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "speculators"]:
            del sys.modules[name]


class HeadOracle:
    """`draft(tokens, count)` gives the logits, [count, vocab], of the greedy drafts that follow a sequence's tokens."""

    def __init__(self, target):
        self.target = Oracle(target).model

    def run_target(self, tokens, **options):
        """Run all tokens but the newest."""
        return self.target(torch.tensor([tokens[:-1]]), output_hidden_states=True, use_cache=False, **options)


class MTPOracle(HeadOracle):
    def __init__(self, target):
        super().__init__(target)
        self.layer, self.rotary = self.make_layer(self.target.config.get_text_config())
        tensors = {
            name.replace(ours, theirs, 1): tensor
            for name, tensor in load_file(target / "model.safetensors").items()
            for ours, theirs in MTP_NAMES.items()
            if name.startswith(ours)
        }
        if "mlp.experts.0.up_proj.weight" in tensors:
            experts = range(self.layer.mlp.experts.num_experts)
            gates, ups, downs = (
                torch.stack([tensors.pop(f"mlp.experts.{expert}.{name}_proj.weight") for expert in experts])
                for name in ("gate", "up", "down")
            )
            tensors |= {"mlp.experts.gate_up_proj": torch.cat([gates, ups], 1), "mlp.experts.down_proj": downs}
        self.layer.load_state_dict(tensors)

    @staticmethod
    def make_layer(config):
        classes = speculators_mtp(config.model_type)
        return classes.first_layer_class(copy.deepcopy(config)), classes.rotary_emb_class(config)

    @staticmethod
    def predict(layer, rotary, hidden, embedded):
        """Run the head over each hidden state with the embedding of the token after it."""
        positions = torch.arange(hidden.shape[1]).expand(len(hidden), -1)
        causal = torch.ones(hidden.shape[1], hidden.shape[1], dtype=torch.bool).tril()
        sections = positions if "Next" in type(rotary).__name__ else positions.expand(3, -1, -1)
        return layer(hidden, embedded, causal[None, None], positions, rotary(hidden, sections))

    @torch.no_grad()
    def draft(self, tokens, count):
        hidden, following, logits = self.run_target(tokens).hidden_states[-1], tokens[1:], []
        for _ in range(count):
            embedded = self.target.get_input_embeddings()(torch.tensor([following]))
            last = self.predict(self.layer, self.rotary, hidden, embedded)[:, -1:]
            logits.append(self.target.lm_head(last)[0, 0])
            hidden, following = torch.cat([hidden, last], 1), [*following, int(logits[-1].argmax())]
        return torch.stack(logits)


class AssistantOracle(HeadOracle):
    def __init__(self, target, head):
        super().__init__(target)
        self.head = AutoModelForCausalLM.from_pretrained(head, dtype=torch.float32).eval()

    @torch.no_grad()
    def draft(self, tokens, count):
        from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

        self.head.generation_config.num_assistant_tokens = count
        generator = SinglePositionMultiTokenCandidateGenerator(
            input_ids=torch.tensor([tokens]),
            model_kwargs={},
            eos_token_id=[],
            assistant_model=self.head,
            target_model_input_embeddings=self.target.get_input_embeddings(),
            generation_config=GenerationConfig(max_length=2**20),
        )
        outputs, window = (
            self.run_target(tokens, return_shared_kv_states=True),
            self.head.config.text_config.sliding_window,
        )
        # As in the target's cache during decoding. Given more, the assistant's mask would show one key beyond that.
        shared = outputs.shared_kv_states
        shared["sliding_attention"] = tuple(part[:, :, -window:] for part in shared["sliding_attention"])
        last = len(tokens) - 2  # transformers 5.17 takes the hidden state at this index even after a prompt
        _, [logits] = generator.get_candidates(torch.tensor([tokens]), {}, outputs, False, last)
        if self.head.config.use_ordered_embeddings:  # it rules a token out with a logit below all others
            logits = logits.masked_fill(logits == logits.amin(1, keepdim=True), -torch.inf)
        return logits


class DFlashOracle(HeadOracle):
    def __init__(self, target, head):
        super().__init__(target)
        self.package = pytest.importorskip("dflash.model")
        [name] = json.loads((head / "config.json").read_text())["architectures"]
        self.head, report = getattr(self.package, name).from_pretrained(head, output_loading_info=True)
        assert not any(report.values()), report

    @torch.no_grad()
    def draft(self, tokens, count):
        """Draft a whole block. Gemma's embedding has its scale, as in the backend that `dflash` runs Gemma on."""
        head, scale = self.head, self.head.config.dflash_config.get("input_embedding_scale", 1.0)
        block = torch.tensor([[tokens[-1]] + [head.mask_token_id] * count])
        hidden = head(
            position_ids=torch.arange(len(tokens) + count)[None],
            noise_embedding=self.target.get_input_embeddings()(block) * scale,
            target_hidden=self.package.extract_context_feature(
                self.run_target(tokens).hidden_states, head.target_layer_ids
            ),
        )[:, 1:]
        if not hasattr(head, "propose"):
            return head.compute_logits(hidden, self.target.lm_head)[0]
        with mock.patch.object(torch, "argmax", wraps=torch.argmax) as choose:  # it keeps its scores to itself
            _, [candidates], _ = head.propose(hidden, block[:, 0], self.target.lm_head, 0.0)
        scores = torch.cat([call.args[0] for call in choose.call_args_list])
        return torch.full((count, head.config.vocab_size), -torch.inf).scatter_(1, candidates, scores)


def oracle_for(target, drafter):
    """Return the oracle of what `save_pair` has returned."""
    if drafter == "mtp":
        return MTPOracle(target)
    is_dflash = "dflash_config" in json.loads(Path(drafter, "config.json").read_text())
    return (DFlashOracle if is_dflash else AssistantOracle)(target, Path(drafter))
