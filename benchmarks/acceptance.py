"""The chance that a drafted token is accepted, with the target's own noise and by rejection sampling.

python -m benchmarks.acceptance HuggingFaceTB/SmolLM2-360M-Instruct HuggingFaceTB/SmolLM2-135M-Instruct

Each figure is a mean over the positions of the target's replies. "Drawn" checks the formula for shared noise against
the sampler's own noise.
"""

import sys

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from benchmarks.prompts import PROMPTS
from relight import LLM, SamplingParams
from relight.engine.sampling.sampler import noise_keys
from relight.ops.reference import gumbel_noise

TEMPERATURES = 0.0, 0.6, 1.0
REPLY_TOKENS = 96
DRAWS = 8  # of noise, at each position


def shared_noise(p: Tensor, q: Tensor) -> Tensor:
    """For each row of two [rows, vocab] distributions, the chance that Gumbel-max picks the same token from both.

    Both pick i with chance 1 / sum_j max(p_j / p_i, q_j / q_i). The first term is the larger where p_j / q_j is above
    p_i / q_i, so in the order of that ratio the sum is two running ones.
    """
    order = (p / q).argsort()
    p, q = p.gather(1, order), q.gather(1, order)
    p_from, q_before = p.flip(1).cumsum(1).flip(1), (q.cumsum(1) - q).clamp(min=0)
    return (1 / (p_from / p + q_before / q)).sum(1)


def chances(target: Tensor, draft: Tensor, temperature: float, seed: int) -> Tensor:
    """[positions, 3] from two [positions, vocab] of logits: by shared noise, the same as drawn, and by rejection."""
    if not temperature:
        return (target.argmax(1) == draft.argmax(1)).double()[:, None].expand(-1, 3)
    target, draft = target / temperature, draft / temperature
    positions, agreed = np.arange(len(target)), torch.zeros(len(target), dtype=torch.float64)
    for draw in range(DRAWS):
        keys = noise_keys(np.full(len(target), seed * DRAWS + draw, np.uint64), positions)
        noise = gumbel_noise(torch.from_numpy(keys).view(-1, 2), target.shape[1])
        agreed += (target + noise).argmax(1) == (draft + noise).argmax(1)
    p, q = target.double().softmax(1), draft.double().softmax(1)
    return torch.stack([shared_noise(p, q), agreed / DRAWS, torch.minimum(p, q).sum(1)], 1)


def reply_logits(model: PreTrainedModel, prompt: list[int], reply: list[int], vocab_size: int) -> Tensor:
    logits: Tensor = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits
    return logits[0, :, :vocab_size]


@torch.inference_mode()
def main(target: str, draft: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(target)
    cases = [(kind, temperature, text) for kind in PROMPTS for temperature in TEMPERATURES for text in PROMPTS[kind]]
    chats = [[{"role": "user", "content": text}] for *_, text in cases]
    # These seeds are negative, so that no draw has the noise that chose the reply.
    params = [SamplingParams(temperature=t, max_tokens=REPLY_TOKENS, seed=-2 - n) for n, (_, t, _) in enumerate(cases)]
    with LLM(target, max_model_len=512) as llm:
        outputs = llm.chat(chats, params)
    models = [AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (target, draft)]
    found: dict[tuple[str, float], list[Tensor]] = {}
    for seed, ((kind, temperature, _), output) in enumerate(zip(cases, outputs, strict=True)):
        prompt, reply = list(output.prompt_token_ids), list(output.outputs[0].token_ids)
        ours, drafted = (reply_logits(model, prompt, reply, len(tokenizer)) for model in models)
        found.setdefault((kind, temperature), []).append(chances(ours, drafted, temperature, seed))
    print("| Prompts | Temperature | Tokens | Shared noise | Drawn | Rejection sampling |\n|---|---|---|---|---|---|")
    for (kind, temperature), replies in found.items():
        every = torch.cat(replies)
        print(f"| {kind} | {temperature} | {len(every)} | {' | '.join(f'{mean:.1%}' for mean in every.mean(0))} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
