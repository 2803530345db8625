"""transformers, as the judge of whole models."""

import copy

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from relight.engine.sampling.sampler import noise_keys
from relight.ops.reference import gumbel_noise

NEAR_TIE = 1e-3


class Oracle:
    def __init__(self, model, device="cpu", dtype=torch.float32):
        config = AutoConfig.from_pretrained(model)
        # Only the eager attention has Gemma 2's soft cap, gpt-oss's sinks and Gemma 4's audio tower, and only the other
        # has Falcon's ALiBi right in all releases.
        how = {"attn_implementation": "eager" if config.model_type in ("gemma2", "gemma4", "gpt_oss") else "sdpa"}
        if hasattr(config, "num_experts_per_tok") or getattr(config, "enable_moe_block", False):
            how["experts_implementation"] = "eager"
        kind = AutoModelForImageTextToText if config.model_type == "mistral3" else AutoModelForCausalLM
        self.model = kind.from_pretrained(model, dtype=dtype, **how).to(device).eval()

    @torch.no_grad()
    def logits(self, prompt, output):
        """[len(output), vocab]: what each output token was chosen from."""
        tokens = torch.tensor([prompt + output[:-1]], device=self.model.device)
        return self.model(tokens, logits_to_keep=len(output)).logits[0].float().cpu()

    def logprobs(self, prompt, output):
        return self.logits(prompt, output).log_softmax(-1)

    def chosen(self, prompt, output):
        """The logprob of each output token."""
        return self.logprobs(prompt, output)[range(len(output)), output]

    def check_greedy(self, prompt, tokens, logprobs, tolerance=NEAR_TIE):
        """Each token is transformers' choice after those before it, or nearly tied with it, and has its logprob."""
        expected = self.logprobs(prompt, tokens)
        chosen = expected[range(len(tokens)), tokens]
        assert (expected.amax(-1) - chosen).max() <= tolerance
        assert logprobs == pytest.approx(chosen.tolist(), abs=tolerance)

    def check_same_sample(self, prompt, one, other, temperature, seed):
        """Two sampled outputs are equal, or part where their tokens' scores, noise included, are nearly tied."""
        if one != other:
            place = next(index for index, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
            logits = self.logits(prompt, one[: place + 1])[-1]
            key = noise_keys(np.array([seed], np.uint64), np.array([len(prompt) + place]))
            noise = gumbel_noise(torch.tensor(key)[None], len(logits))[0]
            scores = logits / temperature + noise if temperature else logits
            assert abs(scores[one[place]] - scores[other[place]]) < NEAR_TIE

    def check_outputs(self, outputs, tolerance=NEAR_TIE):
        """`check_greedy` for outputs of `LLM.generate` that have logprobs."""
        for output in outputs:
            for sample in output.outputs:
                pairs = zip(sample.token_ids, sample.logprobs, strict=True)
                logprobs = [entries[token].logprob for token, entries in pairs]
                self.check_greedy(output.prompt_token_ids, sample.token_ids, logprobs, tolerance)


class GeneratingOracle(Oracle):
    """For RoPE that depends on the length: `generate` on a fresh model, since a model keeps state between calls.

    With LongRoPE it uses no cache, so a sequence past the native length is computed whole with the long factors.
    """

    def logits(self, prompt, output):
        tokens = torch.tensor([prompt], device=self.model.device)
        generated = copy.deepcopy(self.model).generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=len(output),
            do_sample=False,
            eos_token_id=None,
            prefix_allowed_tokens_fn=lambda _, so_far: [output[len(so_far) - len(prompt)]],
            use_cache=self.model.config.rope_parameters["rope_type"] != "longrope",
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert generated.sequences[0].tolist() == prompt + output
        return torch.cat(generated.logits).float().cpu()
