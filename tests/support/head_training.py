"""Trains a tiny hybrid model and its MTP head on synthetic text, so that most drafts are right and some are not."""

import random

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.checkpoints import ids
from tests.support.families import hybrid
from tests.support.head_oracles import MTP_NAMES, MTPOracle
from tests.support.heads import add_tensors

STEPS, BATCH, LENGTH = 600, 16, 64
WORDS = [ids(2 + number % 4, seed=number, vocab=48) for number in range(24)]  # which share their few letters


def synthetic_text(rng, length):
    """Return tokens that spell words, each of which mostly follows from the two before it."""
    words, tokens = [rng.randrange(len(WORDS)) for _ in range(2)], []
    while len(tokens) < length:
        follows = (5 * words[-1] + 7 * (words[-2] % 3) + 1) % len(WORDS)
        words.append(follows if rng.random() < 0.8 else rng.randrange(len(WORDS)))
        tokens += WORDS[words[-1]]
    return tokens[:length]


def train_with_mtp(folder):
    """Train transformers' model and speculators' head together, and save them as Qwen does."""
    torch.manual_seed(0)
    config, rng = AutoConfig.for_model("qwen3_5_text", **hybrid("LF"), mtp_num_hidden_layers=1), random.Random(0)
    model = AutoModelForCausalLM.from_config(config)
    head, rotary = MTPOracle.make_layer(model.config)
    optimizer = torch.optim.AdamW([*model.parameters(), *head.parameters()], lr=3e-3)
    for _ in range(STEPS):
        tokens = torch.tensor([synthetic_text(rng, LENGTH) for _ in range(BATCH)])
        hidden = model.model(tokens, use_cache=False).last_hidden_state
        ahead = MTPOracle.predict(head, rotary, hidden[:, :-1], model.model.embed_tokens(tokens[:, 1:]))
        loss = F.cross_entropy(model.lm_head(hidden[:, :-1]).mT, tokens[:, 1:])
        loss += F.cross_entropy(model.lm_head(ahead[:, :-1]).mT, tokens[:, 2:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tensors = {}
    for name, tensor in head.state_dict().items():
        ours, theirs = next(names for names in MTP_NAMES.items() if name.startswith(names[1]))
        tensors[ours + name.removeprefix(theirs)] = tensor
    add_tensors(folder, tensors)
    return folder
